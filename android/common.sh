# shellcheck shell=bash
# shellcheck disable=SC2034 # The scripts that source this file use its variables.
# What build, run and report share. It keeps to bash 3.2, which is what macOS has.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Android 7, the first whose adb shell returns an exit status and keeps stderr apart.
readonly MIN_API=24

fail() {
    printf 'android/%s: %s\n' "${0##*/}" "$1" >&2
    exit 1
}
