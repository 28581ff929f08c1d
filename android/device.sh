# shellcheck shell=bash
# Finds the device, and copies files to it.

# shellcheck source=android/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

readonly REMOTE=/data/local/tmp/pudu
# Left free on the device, for pudu's caches and for Android itself.
readonly SPARE_KIB=65536
# Up to this size a file is compared by its content, and above it by its start, its place and its time.
readonly SAMPLE_BYTES=16777216

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT

# adb hands its command to the device's shell as it is, so each word is quoted here.
quote() {
    local mark="'" escaped="'\"'\"'"
    printf '%s' "'${1//$mark/$escaped}'"
}

# adb would otherwise swallow the standard input that is meant for pudu.
on_device() {
    adb shell "$1" </dev/null
}

property() {
    on_device "getprop $1" | tr -d '\r'
}

choose_device() {
    command -v adb >/dev/null || fail "adb is not on the PATH. Install Android's platform tools (Debian: apt install adb)."
    local listing state api
    listing=$(adb devices </dev/null) || fail "adb does not work, for the reason above."
    listing=$(tr -d '\r' <<<"$listing" | awk -F'\t' 'NF > 1')
    [[ -n $listing ]] || fail "no device is connected. Plug one in, and turn on USB debugging in its developer options."
    local serials
    serials=$(cut -f1 <<<"$listing" | paste -s -d' ' -)
    if [[ -z ${ANDROID_SERIAL:-} ]]; then
        [[ $listing != *$'\n'* ]] || fail "several devices are connected. Set ANDROID_SERIAL to one of: $serials"
        export ANDROID_SERIAL=$serials
    fi
    state=$(awk -F'\t' '$1 "" == ENVIRON["ANDROID_SERIAL"] { print $2 }' <<<"$listing")
    case $state in
        device) ;;
        '') fail "the device $ANDROID_SERIAL is not connected. Set ANDROID_SERIAL to one of: $serials" ;;
        unauthorized | authorizing) fail "the device is unauthorized. Unlock it and accept \"Allow USB debugging?\"." ;;
        'no permissions'*) fail "no permission to use the device. Install its udev rules, join the plugdev group, and plug it in again." ;;
        *) fail "the device's state is \"$state\". Plug it in again, or run: adb reconnect" ;;
    esac
    [[ $(property ro.product.cpu.abilist) == *arm64-v8a* ]] ||
        fail "the device is $(property ro.product.cpu.abi), and pudu does not run on 32-bit or x86 Android. Use an arm64-v8a device."
    api=$(property ro.build.version.sdk)
    ((${api:-$MIN_API} >= MIN_API)) || fail "the device has API level $api. Use one with Android 7 (level $MIN_API) or later."
}

sources=() targets=() stamps=() needed_kib=0

# Queues the host's file $1 for $REMOTE/$2, unless the device has it. A stamp beside each copy says what it is a copy
# of: `adb push --sync` looks only at the time, and so takes another model of the same name and age for the same one.
queue() {
    local source=$1 target=$REMOTE/$2 size stamp found
    [[ $source == /* ]] || source=$PWD/$source
    [[ -r $source ]] || fail "cannot read $1."
    size=$(($(wc -c <"$source")))
    stamp=$(head -c "$SAMPLE_BYTES" "$source" | cksum)
    ((size <= SAMPLE_BYTES)) || stamp+=" $(date -r "$source" +%s) $(cksum <<<"$source")"
    found=$(on_device "stat -c %s $(quote "$target") 2>/dev/null && cat $(quote "$target.stamp") 2>/dev/null; true")
    [[ $found != "$size"$'\n'"$size $stamp" ]] || return 0
    sources+=("$source") targets+=("$target") stamps+=("$size $stamp")
    # An old copy gives way to the new one.
    found=${found%%$'\n'*}
    needed_kib=$((needed_kib + (size - ${found:-0}) / 1024))
}

push_queued() {
    ((${#sources[@]} > 0)) || return 0
    local free i
    free=$(on_device "mkdir -p $REMOTE/models $REMOTE/files && chmod 700 $REMOTE && df -k $REMOTE" | awk 'END { print $(NF - 2) }') ||
        fail "cannot create $REMOTE on the device."
    ((needed_kib <= 0 || needed_kib + SPARE_KIB <= free)) ||
        fail "not enough space on the device: $(((needed_kib + SPARE_KIB) / 1024)) MiB needed, $((free / 1024)) MiB free. Make room; old models go with: adb shell rm -r $REMOTE/models"
    on_device "rm -f $(for i in "${targets[@]}"; do printf '%s %s ' "$(quote "$i")" "$(quote "$i.stamp")"; done)"
    for i in "${!sources[@]}"; do
        adb push "${sources[i]}" "${targets[i]}" </dev/null >&2 || fail "could not copy ${sources[i]} to the device."
        on_device "echo '${stamps[i]}' >$(quote "${targets[i]}.stamp")"
    done
    on_device "chmod 755 $REMOTE/pudu"
}
