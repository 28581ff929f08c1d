"""A test case with a stand-in device, adb and cargo-ndk. scripts/cross-test builds the binaries that it needs."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODEL = ROOT / "models/tiny/arch/llama.gguf"
SERIAL = "R5CT1234ABC"
PROPERTIES = {
    "ro.product.cpu.abilist": "arm64-v8a,armeabi-v7a,armeabi",
    "ro.product.cpu.abi": "arm64-v8a",
    "ro.build.version.sdk": "34",
    "ro.soc.model": "SM8550",
    "ro.serialno": SERIAL,
}


def program(name: str) -> str:
    path = shutil.which(name)
    assert path, f"{name} is not installed; run scripts/setup"
    return path


class StandIn(unittest.TestCase):
    def setUp(self) -> None:
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.device = self.home / "device"
        self.remote = self.device / "data/local/tmp/pudu"
        self.remote.parent.mkdir(parents=True)
        (self.device / "bin").mkdir()
        (self.device / "bin/sh").symlink_to(program("mksh"))
        for name in ("cat", "chmod", "df", "getconf", "mkdir", "rm", "stat"):
            (self.device / "bin" / name).symlink_to(program("toybox"))
        self.set_properties({})
        self.env = {name: value for name, value in os.environ.items() if name != "ANDROID_SERIAL"} | {
            "PATH": f"{ROOT}/tests/android/bin:{self.home}:{os.environ['PATH']}",
            "CARGO_TARGET_DIR": str(self.home / "target"),
            "STAND_IN": str(self.home),
            "STAND_IN_DEVICES": f"{SERIAL}=device",
            "STAND_IN_BINARY": os.environ["PUDU_ARM_STATIC"],
        }

    def script(self, path: Path, body: str) -> None:
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def set_properties(self, changed: dict[str, str]) -> None:
        cases = "".join(f"{name}) echo {value};; " for name, value in (PROPERTIES | changed).items())
        self.script(self.device / "bin/getprop", f"case $1 in {cases}*) echo;; esac")

    def android(self, script: str, *args: object, stdin: str = "", **env: str) -> subprocess.CompletedProcess[str]:
        return self.call([ROOT / "android" / script, *args], stdin, self.env | env)

    def direct(self, *args: object) -> str:
        """What the same binary prints with no script in between."""
        done = self.call(["qemu-aarch64", "-cpu", "cortex-a76", os.environ["PUDU_ARM_STATIC"], *args], "", self.env)
        return self.output(done)

    def call(self, argv: list[object], stdin: str, env: dict[str, str]) -> subprocess.CompletedProcess[str]:
        words = [str(word) for word in argv]
        return subprocess.run(words, input=stdin, env=env, cwd=self.home, capture_output=True, text=True, check=False)

    def output(self, done: subprocess.CompletedProcess[str]) -> str:
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def assert_refused(self, done: subprocess.CompletedProcess[str], *phrases: str) -> None:
        self.assertEqual((done.returncode, done.stdout), (1, ""), done.stderr)
        for phrase in phrases:
            self.assertIn(phrase, done.stderr.splitlines()[-1])

    def pushed(self) -> list[str]:
        """The names of the files that were pushed since the last call."""
        log = self.home / "pushed"
        names = sorted(log.read_text().splitlines()) if log.exists() else []
        log.unlink(missing_ok=True)
        return names
