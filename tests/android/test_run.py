import os
import pty
import shutil
import subprocess

from stand_in import MODEL, ROOT, SERIAL, StandIn, program

PROMPT = 'it\'s "quoted" $(touch hit) `touch hit` \\ & * ~ !\n\nsecond line \N{DEER}\n'


class Run(StandIn):
    def test_it_answers_as_the_binary_itself_does(self) -> None:
        args = ("-m", MODEL, "-p", PROMPT, "-n", 12, "--seed", 1)
        self.assertEqual(self.output(self.android("run", *args)), self.direct(*args))

    def test_chat_gets_a_terminal(self) -> None:
        keyboard, terminal = pty.openpty()
        command = [str(ROOT / "android/run"), "chat", "-m", str(MODEL)]
        (self.home / "template").write_text("{{ messages[-1].content }}")
        command += ["--chat-template-file", "template"]
        with subprocess.Popen(
            command, stdin=terminal, stdout=terminal, stderr=terminal, cwd=self.home, env=self.env
        ) as chat:
            os.close(terminal)
            screen = b""
            while b"> " not in screen:
                screen += os.read(keyboard, 4096)
            os.write(keyboard, b"/exit\r")
            self.assertEqual(chat.wait(timeout=60), 0)
        os.close(keyboard)

    def test_a_prompt_arrives_intact(self) -> None:
        for prompt in (PROMPT, "-f", PROMPT * 1200):
            args = ("tokenize", "-m", MODEL, "-p", prompt)
            self.assertEqual(self.output(self.android("run", *args)), self.direct(*args))
        self.assertEqual([*self.home.rglob("hit"), *self.remote.rglob("command-*")], [])

    def test_files_pipes_and_the_standard_input_arrive(self) -> None:
        (self.home / "it's a prompt.txt").write_text(PROMPT)
        expected = self.direct("tokenize", "-m", MODEL, "-p", PROMPT)
        for args in (("--file=it's a prompt.txt",), ("-f", "/dev/stdin"), ()):
            self.assertEqual(self.output(self.android("run", "tokenize", "-m", MODEL, *args, stdin=PROMPT)), expected)

    def test_with_a_prompt_the_standard_input_is_left_alone(self) -> None:
        loop = ["sh", "-c", '"$@" >/dev/null && cat', "sh", ROOT / "android/run", "tokenize", "-m", MODEL, "-p", "a"]
        self.assertEqual(self.output(self.call(list(loop), "next line", self.env)), "next line")

    def test_an_output_file_comes_back(self) -> None:
        args = ("logits", "-m", MODEL, "--ids", "5,17", "-o")
        self.output(self.android("run", *args, "got.npy"))
        self.direct(*args, "expected.npy")
        self.assertEqual((self.home / "got.npy").read_bytes(), (self.home / "expected.npy").read_bytes())

    def test_the_exit_status_is_pudus(self) -> None:
        self.assertEqual(self.android("run", "--no-such-flag").returncode, 2)
        self.assert_refused(self.android("run", "-m", "/sdcard/absent.gguf", "-p", "a"), "/sdcard/absent.gguf")

    def test_only_what_changed_is_pushed(self) -> None:
        model = self.home / "my model.gguf"

        def pushed() -> list[str]:
            self.output(self.android("run", "inspect", "-m", model.name))
            return self.pushed()

        shutil.copyfile(MODEL, model)
        os.utime(model, (1, 1))
        self.assertEqual(pushed(), [model.name, "pudu"])
        self.assertEqual(pushed(), [])
        # Another model of the same name, size and age.
        model.write_bytes(MODEL.read_bytes()[:-1] + b"x")
        os.utime(model, (1, 1))
        self.assertEqual(pushed(), [model.name])
        os.truncate(self.remote / "models" / model.name, 100)
        self.assertEqual(pushed(), [model.name])

    def test_hf_is_resolved_on_the_host_and_every_part_is_pushed(self) -> None:
        parts = [f"m-0000{part}-of-00002.gguf" for part in (1, 2)]
        for part in parts:
            shutil.copyfile(MODEL, self.home / part)
        self.script(self.home / "pudu", f'[ "$*" = "download owner/name:Q8_0" ] && echo {self.home / parts[0]}')
        self.output(self.android("run", "inspect", "-hf", "owner/name:Q8_0"))
        self.assertEqual(self.pushed(), [*parts, "pudu"])

    def test_a_full_device_is_refused_before_anything_is_pushed(self) -> None:
        self.script(
            self.device / "bin/df",
            "echo 'Filesystem 1K-blocks Used Available Use% Mounted on'\n"
            "echo '/dev/block/dm-5 900000 897952 2048 99% /data'",
        )
        self.assert_refused(self.android("run", "inspect", "-m", MODEL), "not enough space", "2 MiB free")
        self.assertEqual(self.pushed(), [])

    def test_each_unusable_device_gets_the_next_step(self) -> None:
        for devices, phrase in (
            ("", "USB debugging"),
            ("one=unauthorized", "Allow USB debugging"),
            ("one=offline", "adb reconnect"),
            ("one=no permissions (missing udev rules?)", "udev"),
            ("one=device,two=device", "ANDROID_SERIAL to one of: one two"),
        ):
            self.assert_refused(self.android("run", "devices", STAND_IN_DEVICES=devices), phrase)
        self.assert_refused(self.android("run", "devices", ANDROID_SERIAL="other"), "other is not connected", SERIAL)
        self.set_properties({"ro.build.version.sdk": "23"})
        self.assert_refused(self.android("run", "devices"), "Android 7")
        self.set_properties({"ro.product.cpu.abilist": "armeabi-v7a,armeabi", "ro.product.cpu.abi": "armeabi-v7a"})
        self.assert_refused(self.android("run", "devices"), "armeabi-v7a", "32-bit")

    def test_android_serial_chooses_among_devices(self) -> None:
        done = self.android("run", "--version", STAND_IN_DEVICES="one=unauthorized,two=device", ANDROID_SERIAL="two")
        self.assertEqual(self.output(done), self.direct("--version"))

    def test_a_missing_adb_or_file_is_named(self) -> None:
        self.assert_refused(self.android("run", "-m", "absent.gguf", "-p", "a"), "absent.gguf")
        for name in ("bash", "dirname", "mktemp", "rm"):
            (self.home / name).symlink_to(program(name))
        self.assert_refused(self.android("run", "devices", PATH=str(self.home)), "platform tools")


class Report(StandIn):
    def test_it_is_complete_without_a_gpu_and_names_nobody(self) -> None:
        zone = self.device / "sys/class/thermal/thermal_zone0"
        zone.mkdir(parents=True)
        (zone / "temp").write_text("48200\n")
        (zone / "type").write_text("cpu-1-0\n")
        answers = f"battery) echo '  temperature: 312';; SurfaceFlinger) echo 'GLES: Adreno 740 {SERIAL} by-someone';;"
        self.script(self.device / "bin/dumpsys", f"case $1 in {answers} esac")
        report = self.output(self.android("report", "-m", MODEL, "-p", 8, "-n", 2, "-r", 1, USER="someone"))
        for expected in ("SM8550", "Adreno 740", "battery 31.2 °C, cpu-1-0 48.2 °C", "### Devices", "### Check"):
            self.assertIn(expected, report)
        cpu, gpu = report.split("### CPU bench")[1].split("### GPU bench")
        self.assertNotIn("exit status", cpu)
        self.assertIn("exit status 1", gpu)
        for secret in (SERIAL, "someone", str(ROOT)):
            self.assertNotIn(secret, report)
