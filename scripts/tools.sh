# shellcheck shell=bash
# Where scripts/setup puts its tools, and how to cross-compile with them. Sourced from the top of the checkout.

export PUDU_TOOLS=${PUDU_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/pudu-tools}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
export ARM_TARGET=aarch64-unknown-linux-gnu ANDROID_TARGET=aarch64-linux-android
export QEMU="qemu-aarch64 -L /usr/aarch64-linux-gnu"
# Debian's is too old to get SME right.
export SME_QEMU="$PUDU_TOOLS/qemu/bin/qemu-execve-aarch64 -L /usr/aarch64-linux-gnu"
# Plain NEON; with dotprod; with i8mm too.
export QEMU_CPUS="cortex-a53 cortex-a76 max"

# Runs cargo of the oldest supported Rust, so that every cross build also proves that version.
cross_cargo() {
    PATH=$PUDU_TOOLS/rust/bin:$PATH \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$QEMU \
        cargo "$@"
}

# Runs a command, and says how long it took.
step() {
    local name=$1 start=$SECONDS
    shift
    echo "== $name"
    "$@"
    echo "== $name: $((SECONDS - start)) s"
}

# An ARM machine runs the ARM code itself, and has no use for emulation.
is_x86() {
    [[ $(uname -m) == x86_64 ]]
}
