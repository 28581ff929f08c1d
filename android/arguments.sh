# shellcheck shell=bash
# shellcheck disable=SC2034 # The scripts that source this file use its variables.
# Turns pudu's arguments on the host into its arguments on the device, and sends the files that they name.

# shellcheck source=android/device.sh
source "$(dirname "${BASH_SOURCE[0]}")/device.sh"

# The arguments, quoted for the device's shell.
words=
# Where the file that -o names belongs on the host.
output=
has_prompt=false

add_words() {
    local word
    for word; do words+=" $(quote "$word")"; done
}

# A path that the host lacks is taken to be the device's, if it is absolute.
is_on_host() {
    [[ -e $1 ]] && return
    [[ $1 == /* ]] || fail "there is no file $1."
    return 1
}

add_model() {
    local part
    if ! is_on_host "$1"; then
        add_words -m "$1"
        return
    fi
    [[ -f $1 ]] || fail "$1 is not a GGUF file. For a folder of safetensors, use pudu convert on this computer first."
    if [[ $1 =~ ^(.*)-00001-of-([0-9]{5})\.gguf$ ]]; then
        for part in "${BASH_REMATCH[1]}"-[0-9][0-9][0-9][0-9][0-9]-of-"${BASH_REMATCH[2]}".gguf; do
            queue "$part" "models/${part##*/}"
        done
    else
        queue "$1" "models/${1##*/}"
    fi
    add_words -m "models/${1##*/}"
}

add_file() {
    local flag=$1 source=$2 target=files/${1//-/}-${2##*/}
    if ! is_on_host "$source"; then
        add_words "$flag" "$source"
        return
    fi
    if [[ ! -f $source || $source == /dev/* ]]; then
        # A pipe, such as <(command) or /dev/stdin.
        source=$scratch/$flag
        cat "$2" >"$source"
    fi
    queue "$source" "$target"
    add_words "$flag" "$target"
}

host_pudu() {
    if command -v pudu >/dev/null; then
        pudu "$@"
    else
        cargo run --release --locked --manifest-path "$root/Cargo.toml" -- "$@"
    fi
}

# Takes a word and the next one, and sets `unknown` if they are not an option that matters here.
add_option() {
    local name=$1 model
    # pudu takes its long flags with one dash or two.
    [[ $name != --* ]] || name=${name#-}
    case $name in
        -m | -model) add_model "$2" ;;
        -hf | -hfr | -hf-repo)
            model=$(host_pudu download "$2" </dev/null)
            add_model "$model"
            ;;
        -f | -file | -prompts | -grammar-file | -chat-template-file | -sysf | -system-prompt-file) add_file "$1" "$2" ;;
        -j | -jf | -json-schema | -json-schema-file)
            if [[ -e $2 ]]; then add_file "$1" "$2"; else add_words "$1" "$2"; fi
            ;;
        -prompt-cache) add_words "$1" "files/cache-${2##*/}" ;;
        -o | -output | -outfile)
            output=$2
            add_words "$1" files/output
            ;;
        # Any text, even one that looks like a flag.
        -p | -prompt | -sys | -system-prompt | -r | -reverse-prompt | -grammar) add_words "$1" "$2" ;;
        *) unknown=true ;;
    esac
    case $name in -p | -prompt | -f | -file | -prompts) has_prompt=true ;; esac
}

# Builds pudu and brings the device up to date for these arguments.
prepare() {
    local binary unknown
    choose_device
    while (($# > 0)); do
        unknown=false
        if [[ $1 == -*=* ]]; then
            add_option "${1%%=*}" "${1#*=}"
        elif (($# > 1)); then
            add_option "$1" "$2"
            $unknown || shift
        else
            unknown=true
        fi
        ! $unknown || add_words "$1"
        shift
    done
    binary=$("$root/android/build" </dev/null)
    queue "$binary" pudu
    push_queued
}
