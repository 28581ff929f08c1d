import json
import math
import os
import pty
import shutil
import signal
import socket
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from devices import MODEL, ROOT, SERIAL, Connected, Pretending, program

PROMPT = 'it\'s "quoted" $(touch hit) `touch hit` \\ & * ~ !\n\nsecond line \N{DEER}\n'
SEEING = ROOT / "models/vision/converted"
PHOTO = ROOT / "models/vision/wide.png"


def write_checkpoint(folder: Path) -> None:
    """A Llama of one layer, with two tokens."""
    width = 32
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "llama", "vocab_size": 2, "max_position_embeddings": 8, "tie_word_embeddings": True}
    tokenizer = {
        "model": {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"]},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    }
    shapes = {"embed_tokens": [2, width]}
    shapes |= {name: [width] for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")}
    shapes |= {f"layers.0.self_attn.{name}_proj": [width, width] for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": [width, width] for name in ("gate", "up", "down")}
    tensors: dict[str, object] = {}
    data = b""
    for name, shape in shapes.items():
        start = len(data)
        data += struct.pack("<f", len(tensors)) * math.prod(shape)
        tensors[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    header = json.dumps(tensors).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | sizes))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)


class Run(Connected):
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

    def test_a_question_follows_a_document_on_the_standard_input(self) -> None:
        args = ("-m", MODEL, "-n", 12, "--seed", 1, "--top_k", 5)
        expected = self.direct(*args, "-p", "a text\n\nwhy?")
        self.assertEqual(self.output(self.android("run", *args, "-f", "-", "-p", "why?", stdin="a text")), expected)

    def test_an_embedding_model_is_converted_and_run(self) -> None:
        folder = ROOT / "models/tiny/embed/gemma-embedding"
        self.output(self.android("run", "convert", folder, "--type", "f32", "-o", "made.gguf"))
        args = ("embed", "-m", self.home / "made.gguf", "-p", PROMPT)
        self.assertEqual(self.output(self.android("run", *args)), self.direct(*args))

    def test_an_image_brings_the_projector_along(self) -> None:
        model, projector = (SEEING / name for name in ("model.gguf", "mmproj-model.gguf"))
        question = ("--image", PHOTO, "-p", "What?", "-n", 6, "--seed", 1)
        expected = self.direct("-m", model, *question)
        self.script(self.home / "pudu", f'[ "$3" = --mmproj ] && echo {projector} || echo {model}')
        for source in (("-hf", "owner/name"), ("-m", model)):
            self.assertEqual(self.output(self.android("run", *source, *question)), expected)

    def test_hf_file_goes_to_the_hosts_download(self) -> None:
        self.script(self.home / "pudu", f'[ "$*" = "download hf.co/owner/name --hf-file m.gguf" ] && echo {MODEL}')
        run = self.android("run", "inspect", "--hf_file", "m.gguf", "-hf", "hf.co/owner/name")
        self.assertEqual(self.pushed(run), [MODEL.name, "pudu"])

    def test_serve_has_its_port_forwarded_while_it_runs(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # This device shares its network with the computer, whose end of the forward takes 127.0.0.1.
        args = ["serve", "-m", str(MODEL), "--host", "127.0.0.2", f"--port={port}"]
        env = self.env | {"PUDU_API_KEY": "it's$ecret"}
        command = [str(ROOT / "android/run"), *args]
        with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=self.home, env=env, start_new_session=True) as run:
            try:
                self.assertTrue(any(b"listening on" in line for line in run.stderr or []))
                self.assertIn(f"tcp:{port} tcp:{port}", self.output(self.shell("adb forward --list")))
                for key, status in (("other", 401), (env["PUDU_API_KEY"], 200)):
                    with closing(HTTPConnection("127.0.0.2", port, timeout=60)) as connection:
                        connection.request("GET", "/v1/models", headers={"X-Api-Key": key})
                        self.assertEqual(connection.getresponse().status, status)
                self.assert_refused(self.android("run", *args), "--port")
            finally:
                os.killpg(run.pid, signal.SIGTERM)
                run.communicate()
        self.assertEqual(self.output(self.shell("adb forward --list")).strip(), "")

    def test_a_prompt_arrives_intact(self) -> None:
        for prompt in (PROMPT, "-f", PROMPT * 1200):
            args = ("tokenize", "-m", MODEL, "-p", prompt)
            self.assertEqual(self.output(self.android("run", *args)), self.direct(*args))
        self.assertEqual([*self.home.rglob("hit"), *self.remote.glob("runs/*")], [])

    def test_files_pipes_and_the_standard_input_arrive(self) -> None:
        (self.home / "it's a prompt.txt").write_text(PROMPT)
        expected = self.direct("tokenize", "-m", MODEL, "-p", PROMPT)
        for args in (("--file=it's a prompt.txt",), ("-f", "/dev/stdin"), ()):
            self.assertEqual(self.output(self.android("run", "tokenize", "-m", MODEL, *args, stdin=PROMPT)), expected)

    def test_adapters_arrive_with_their_scales(self) -> None:
        first, second = (ROOT / f"models/tiny/lora/llama-{name}.gguf" for name in ("all", "query-value"))
        args = ("-m", ROOT / "models/tiny/arch/llama.gguf", "-p", "a", "-n", 12, "--seed", 1, "--lora", first)
        scaled = ("--lora-scaled", f"{first}:0.5,{second}:2", "--lora-scaled", second, "-1")
        self.assertEqual(self.output(self.android("run", *args, *scaled)), self.direct(*args, *scaled))

    def test_with_a_prompt_the_standard_input_is_left_alone(self) -> None:
        loop = ["sh", "-c", '"$@" >/dev/null && cat', "sh", ROOT / "android/run", "tokenize", "-m", MODEL, "-p", "a"]
        self.assertEqual(self.output(self.call(list(loop), "next line", self.env)), "next line")

    def test_an_output_file_comes_back(self) -> None:
        args = ("logits", "-m", MODEL, "--ids", "5,17", "-o")
        self.output(self.android("run", *args, "got.npy"))
        self.direct(*args, "expected.npy")
        self.assertEqual((self.home / "got.npy").read_bytes(), (self.home / "expected.npy").read_bytes())

    def shell(self, line: str) -> subprocess.CompletedProcess[str]:
        """In `line`, "$0" is android/run."""
        return self.call(["bash", "-c", line, ROOT / "android/run"], "", self.env)

    def test_no_input_is_written_to(self) -> None:
        parts = [self.home / f"m-0000{part}-of-00002.gguf" for part in (1, 2)]
        for part in parts:
            shutil.copyfile(MODEL, part)
        (self.home / "soft").symlink_to(parts[0])
        (self.home / "hard").hardlink_to(parts[1])
        (self.home / "p.txt").write_text("a")
        for output in ("-o soft", "--output=hard", "-o./p.txt", "-o x >>p.txt", "-o /dev/stdout >>hard"):
            self.assert_refused(self.shell(f'"$0" logits -m {parts[0].name} -f p.txt {output}'), "input")
        self.assertEqual(self.shell('"$0" inspect -m soft 2>>soft').returncode, 1)
        self.assertEqual([part.read_bytes() == MODEL.read_bytes() for part in parts], [True, True])
        self.assertEqual((self.home / "p.txt").read_text(), "a")

    def test_an_output_is_written_through_and_keeps_its_mode(self) -> None:
        self.direct("logits", "-m", MODEL, "--ids", 5, "-o", "expected")
        expected = (self.home / "expected").read_bytes()
        (self.home / "private").touch(0o600)
        (self.home / "link").symlink_to("private")
        (self.home / "log").write_bytes(b"before")
        logits = f'"$0" logits -m {MODEL} --ids 5 -o'
        self.output(self.shell(f"{logits} link && {logits} /dev/stdout >>log"))
        self.assertEqual((self.home / "private").read_bytes(), expected)
        self.assertEqual((self.home / "private").stat().st_mode & 0o777, 0o600)
        self.assertEqual((self.home / "log").read_bytes(), b"before" + expected)

    def test_runs_at_once_keep_their_files_of_one_name_apart(self) -> None:
        runs = []
        for name, model in (("a", MODEL), ("b", MODEL.with_name("qwen3.gguf")), ("c", MODEL.with_name("gpt2.gguf"))):
            (self.home / name).mkdir()
            (self.home / name / "p.txt").write_text(name * 3)
            shutil.copyfile(model, self.home / name / "m.gguf")
            runs.append(("logits", "-m", f"{name}/m.gguf", "-f", f"{name}/p.txt", "-o", f"{name}/out"))
        with ThreadPoolExecutor(len(runs)) as pool:
            list(pool.map(lambda args: self.output(self.android("run", *args)), runs))
        for *args, out in runs:
            self.direct(*args, "expected")
            self.assertEqual((self.home / out).read_bytes(), (self.home / "expected").read_bytes())

    def test_prompts_come_from_the_standard_input(self) -> None:
        lines = '{"prompt": "a"}\n{"prompt": "b"}\n'
        (self.home / "lines").write_text(lines)
        args = ("-m", MODEL, "-n", 3, "--seed", 1, "--prompts")
        outputs = (self.output(self.android("run", *args, "-", stdin=lines)), self.direct(*args, "lines"))
        got, expected = ([json.loads(line)["text"] for line in output.splitlines()] for output in outputs)
        self.assertEqual((len(got), got), (2, expected))

    def test_a_folder_is_converted(self) -> None:
        folder = self.home / "it's a model"
        write_checkpoint(folder)
        # As in the hub's own cache.
        (folder / "model.safetensors").symlink_to((folder / "model.safetensors").rename(self.home / "blob"))
        args = ("convert", "--type", "f16", f"{folder.name}/", "-o")
        self.output(self.android("run", *args, "got.gguf"))
        self.direct(*args, "expected.gguf")
        self.assertEqual((self.home / "got.gguf").read_bytes(), (self.home / "expected.gguf").read_bytes())
        self.assert_refused(self.android("run", *args, "blob"), "input")
        again = ("convert", "got.gguf", "--type", "f32", "-o")
        self.output(self.android("run", *again, "wide.gguf"))
        self.direct(*again, "expected.gguf")
        self.assertEqual((self.home / "wide.gguf").read_bytes(), (self.home / "expected.gguf").read_bytes())

    def test_ctrl_c_ends_pudu_on_the_device_and_leaves_nothing(self) -> None:
        (self.home / "p.txt").write_text("a")
        command = [str(ROOT / "android/run"), "-m", str(MODEL), "-f", "p.txt", "--json", "--ignore-eos", "-c", "654321"]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, cwd=self.home, env=self.env, process_group=0
        ) as run:
            self.assertTrue(any(line.startswith(b"placement") for line in run.stderr or ()))
            os.killpg(run.pid, signal.SIGINT)
            try:
                self.assertEqual(run.wait(timeout=60), 130)
            finally:
                run.kill()
        deadline = time.monotonic() + 60
        while self.call(["pgrep", "-f", "pudu .* -c 654321"], "", self.env).stdout:
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)
        self.assertEqual([*self.remote.glob("runs/*")], [])

    def test_the_exit_status_is_pudus(self) -> None:
        self.assertEqual(self.android("run", "--no-such-flag").returncode, 2)
        self.assert_refused(self.android("run", "-m", "/sdcard/absent.gguf", "-p", "a"), "/sdcard/absent.gguf")

    def test_only_what_changed_is_pushed(self) -> None:
        model = self.home / "my model.gguf"

        def pushed() -> list[str]:
            return self.pushed(self.android("run", "inspect", "-m", model.name))

        shutil.copyfile(MODEL, model)
        os.utime(model, (1, 1))
        self.assertEqual(pushed(), [model.name, "pudu"])
        self.assertEqual(pushed(), [])
        # Another model of the same name, size and age.
        model.write_bytes(MODEL.read_bytes()[:-1] + b"x")
        os.utime(model, (1, 1))
        self.assertEqual(pushed(), [model.name])
        [only_copy] = self.remote.rglob(model.name)
        os.truncate(only_copy, 100)
        self.assertEqual(pushed(), [model.name])

    def test_hf_is_resolved_on_the_host_and_every_part_is_pushed(self) -> None:
        parts = [f"m-0000{part}-of-00002.gguf" for part in (1, 2)]
        for part in parts:
            shutil.copyfile(MODEL, self.home / part)
        self.script(self.home / "pudu", f'[ "$*" = "download owner/name:Q8_0" ] && echo {self.home / parts[0]}')
        self.assertEqual(self.pushed(self.android("run", "inspect", "-hf", "owner/name:Q8_0")), [*parts, "pudu"])

    def test_a_full_device_is_refused_before_anything_is_pushed(self) -> None:
        self.script(
            self.device / "bin/df",
            "echo 'Filesystem 1K-blocks Used Available Use% Mounted on'\n"
            "echo '/dev/block/dm-5 900000 897952 2048 99% /data'",
        )
        self.assert_refused(self.android("run", "inspect", "-m", MODEL), "not enough space", "2 MiB free")
        self.assertEqual([path for path in self.remote.rglob("*") if path.is_file()], [])


class Unusable(Pretending):
    """What only the stand-in adb can play."""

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


class Report(Connected):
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
