# shellcheck shell=bash
# shellcheck disable=SC2034 # The scripts that source this file use its variables.
# Turns pudu's arguments on the host into its arguments on the device, and sends the files that they name.

# shellcheck source=android/device.sh
source "$(dirname "${BASH_SOURCE[0]}")/device.sh"

# The arguments, quoted for the device's shell.
words=
# Where the file that -o names belongs on the host.
output=
# The host's files that pudu reads.
inputs=(/dev/stdin)
has_prompt=false
# Whether pudu reads the standard input though it has a prompt.
reads_stdin=false
interactive=false
# What -hf and --hf-file name.
repository=
download=()
# What -m names, and its folder on the device if it was sent there.
model_file=
model_folder=
has_image=false
# Whether --mmproj or --no-mmproj is given.
has_projector=false
# Where `serve` listens.
port=8080
# The command that starts pudu on the device.
start=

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
    local parts=("$1") flag=${2--m} kept
    if ! is_on_host "$1"; then
        add_words ${flag:+"$flag"} "$1"
        return
    fi
    [[ -f $1 ]] || fail "$1 is not a GGUF file. For a folder of safetensors, use convert first."
    if [[ $1 =~ ^(.*)-00001-of-([0-9]{5})\.gguf$ ]]; then
        parts=("${BASH_REMATCH[1]}"-[0-9][0-9][0-9][0-9][0-9]-of-"${BASH_REMATCH[2]}".gguf)
    fi
    inputs+=("${parts[@]}")
    keep models "${parts[@]}"
    add_words ${flag:+"$flag"} "$kept/${1##*/}"
    [[ $flag != -m ]] || model_file=$1 model_folder=$kept
}

# Sends the projectors that lie beside the model, and sets `links` to commands that put them beside its copy.
# pudu then chooses among them as it would here.
add_projectors_beside() {
    local file kept
    links="for old in $REMOTE/$model_folder/*; do [ ! -L \"\$old\" ] || rm \"\$old\"; done; "
    for file in "$(dirname "$(absolute "$model_file")")"/*[Pp][Rr][Oo][Jj]*.gguf; do
        [[ -f $file && ! $file -ef $model_file ]] || continue
        inputs+=("$file")
        keep models "$file"
        links+="ln -sf $(quote "$REMOTE/$kept/${file##*/}") $REMOTE/$model_folder/; "
    done
}

# An image needs the repository's projector. A chat or a server gets it if there is one.
add_projector_of_repository() {
    local projector
    if $has_image; then
        projector=$(host_pudu download "$repository" ${download[@]+"${download[@]}"} --mmproj </dev/null)
    elif ! projector=$(host_pudu download "$repository" ${download[@]+"${download[@]}"} --mmproj </dev/null 2>"$scratch/said"); then
        grep -q "reads only text" "$scratch/said" || cat "$scratch/said" >&2
        return 0
    fi
    add_model "$projector" --mmproj
}

# Takes --lora or --lora-scaled and its list. A scale that is a word of its own follows as it is.
add_adapters() {
    local items item scale kept
    IFS=, read -ra items <<<"$2"
    for item in "${items[@]}"; do
        scale=
        if [[ $1 == --lora-scaled && $item =~ ^(.*)(:[-+.0-9eE]+)$ ]]; then
            item=${BASH_REMATCH[1]}
            scale=${BASH_REMATCH[2]}
        fi
        if is_on_host "$item"; then
            [[ -f $item ]] || fail "$item is not a GGUF file."
            inputs+=("$item")
            keep models "$item"
            item=$kept/${item##*/}
        fi
        add_words "$1" "$item$scale"
    done
}

add_file() {
    local flag=$1 source=$2 target=$RUN/${#inputs[@]}/${2##*/}
    if ! is_on_host "$source"; then
        add_words "$flag" "$source"
        return
    fi
    [[ ! -d $source ]] || fail "$source is a folder, and $flag takes a file."
    inputs+=("$source")
    if [[ ! -f $source || $source == /dev/* || $source == /proc/* ]]; then
        # A pipe, such as <(command) or /dev/stdin.
        source=$scratch/${#inputs[@]}
        cat <"$2" >"$source"
    fi
    queue "$source" "$target"
    add_words "$flag" "$target"
}

# A folder for `convert`. It keeps its name, which becomes the model's.
add_checkpoint() {
    local folder file
    folder=$(cd "$(absolute "$1")" && pwd -P)
    [[ -f $folder/config.json ]] || fail "$1 has no config.json."
    for file in "$folder"/{,[0-9]*/}*.{json,jinja,safetensors}; do
        [[ -f $file ]] || continue
        inputs+=("$file")
        queue "$file" "$RUN/checkpoint/${folder##*/}/${file#"$folder"/}"
    done
    add_words "$RUN/checkpoint/${folder##*/}"
}

# pudu cannot see this from the device, where it has only copies.
protect_inputs() {
    local input
    for input in "${inputs[@]}"; do
        [[ -f $input ]] || continue
        [[ ! $input -ef /dev/stderr ]] || exit 1
        [[ ! $input -ef /dev/stdout ]] || fail "stdout goes to $input, which is an input. Send it to another file."
        [[ ! $input -ef $output ]] || fail "writing $output would replace the input $input. Name another file."
    done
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
    local name=${1//_/-}
    # pudu takes its long flags with one dash or two, and with underscores.
    [[ $name != --* ]] || name=${name#-}
    case $name in
        -m | -model) add_model "$2" ;;
        -md | -model-draft) add_model "$2" -md ;;
        -embedding-model) add_model "$2" --embedding-model ;;
        -lora | -lora-scaled) add_adapters "-$name" "$2" ;;
        -mm | -mmproj)
            # To these two it is a switch.
            if [[ $subcommand == convert || $subcommand == download ]]; then unknown=true; else add_model "$2" --mmproj; fi
            has_projector=true
            ;;
        -image)
            add_file "$1" "$2"
            has_image=true
            ;;
        -hf | -hfr | -hf-repo) repository=$2 ;;
        -hff | -hf-file) download=(--hf-file "$2") ;;
        -prompts | -f | -file)
            if [[ $2 == - ]]; then
                add_words "$1" -
                reads_stdin=true
            else
                add_file "$1" "$2"
                has_prompt=true
            fi
            ;;
        -tools | -grammar-file | -chat-template-file | -sysf | -system-prompt-file) add_file "$1" "$2" ;;
        -j | -jf | -json-schema | -json-schema-file)
            if [[ -e $2 ]]; then add_file "$1" "$2"; else add_words "$1" "$2"; fi
            ;;
        -prompt-cache) add_words "$1" "files/cache-${2##*/}" ;;
        -o | -output | -outfile)
            output=$2
            add_words "$1" "$RUN/output"
            ;;
        -port)
            port=$2
            add_words "$1" "$2"
            ;;
        # Any text, even one that looks like a flag.
        -p | -prompt | -sys | -system-prompt | -r | -reverse-prompt | -grammar | -chat-template | -type | -outtype | -api-key) add_words "$1" "$2" ;;
        *) unknown=true ;;
    esac
    case $name in -p | -prompt) has_prompt=true ;; esac
}

# Passes on a word that names no file.
add_plain() {
    local name=${1//_/-}
    [[ $name != --* ]] || name=${name#-}
    case $name in
        -i | -if | -ins | -instruct | -interactive | -interactive-first) interactive=true ;;
        -no-mmproj) has_projector=true ;;
    esac
    add_words "$1"
}

# Builds pudu and brings the device up to date for these arguments.
prepare() {
    local binary unknown kept model links='' subcommand=${1:-}
    choose_device
    if [[ $subcommand == convert ]]; then
        add_words convert
        shift
    fi
    while (($# > 0)); do
        unknown=false
        if [[ $1 == -*=* ]]; then
            add_option "${1%%=*}" "${1#*=}"
        elif [[ $1 == -[mfjo]*[./]* ]]; then
            add_option "${1:0:2}" "${1:2}"
        elif [[ $subcommand == convert && -d $1 ]]; then
            add_checkpoint "$1"
        elif [[ $subcommand == convert && -f $1 ]]; then
            add_model "$1" ""
        elif (($# > 1)); then
            add_option "$1" "$2"
            $unknown || shift
        else
            unknown=true
        fi
        ! $unknown || add_plain "$1"
        shift
    done
    if [[ -n $repository ]]; then
        model=$(host_pudu download "$repository" ${download[@]+"${download[@]}"} </dev/null)
        add_model "$model"
    fi
    if ! $has_projector && { $has_image || $interactive || [[ $subcommand == chat || $subcommand == serve ]]; }; then
        if [[ -n $repository ]]; then
            add_projector_of_repository
        elif [[ -n $model_folder ]]; then
            add_projectors_beside
        fi
    fi
    protect_inputs
    binary=$("$root/android/build" </dev/null)
    keep bin "$binary"
    push_queued
    # With exec, the SIGHUP that the device sends when adb is interrupted reaches pudu itself.
    start="cd $REMOTE && exec $kept/pudu"
    # For use by hand. Another run may be making the same link.
    on_device "${links}ln -sf $kept/pudu $REMOTE/pudu 2>/dev/null; true"
}
