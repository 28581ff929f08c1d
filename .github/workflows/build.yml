name: build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  android:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: rustup target add aarch64-linux-android
      - run: cargo install --locked cargo-ndk --version ^4.1
      # The runner comes with an NDK, and names it in ANDROID_NDK_HOME.
      - run: android/build
      - name: The binary stays under 10 MB
        run: test "$(stat -c %s target/aarch64-linux-android/release/pudu)" -lt 10000000
      - uses: actions/upload-artifact@v4
        with:
          name: pudu-android-arm64
          path: target/aarch64-linux-android/release/pudu
          if-no-files-found: error

  linux-arm64:
    runs-on: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@v5
      - run: scripts/test
      - run: cargo build --release --locked
      - uses: actions/upload-artifact@v4
        with:
          name: pudu-linux-arm64
          path: target/release/pudu
          if-no-files-found: error
