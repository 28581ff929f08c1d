#!/usr/bin/env python3
"""Write models/tiny/embed: a random sentence model of each family, and what the references make of some texts.

    embedding_models.py checkpoints      # needs torch and sentence-transformers
    embedding_models.py peer PUDU        # needs llama-cpp-python; see peer.py

`checkpoints` records the vectors of sentence-transformers, and the ids of its WordPiece. `peer` converts each
checkpoint, adds llama.cpp's vectors for that file, and leaves bert.gguf for the tests of the front ends.
"""

from __future__ import annotations

import argparse
import json
import shutil
import string
import subprocess
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer

FOLDER = Path(__file__).resolve().parents[1] / "models/tiny/embed"
WIDTH = 32
USUAL_LENGTH = 96
TEXTS = [
    "a",
    "The ferry leaves at nine.",
    "Crème brûlée, naïve café!",
    "the rain in the hills and the rain on the sea, then the sun on the hills and on the sea again",
]
WORDPIECE_TEXTS = [
    "", " \t\r\n", "The Ferry's LEAVING, isn't it?!", "Crème brûlée ÅNGSTRÖM Cre\u0300me", "İstanbul ΟΔΟΣ ß ǅ",
    "雲の上で雲 a\U00020000b a\U0002b820b a\uf900b", "한국어", "a\0b\x7fc\u200bd\xade\ufffdf\x85g\ue000h\x0bi",
    "a\xa0b\u2028c\u3000d", "1+2=$3 «a» a\u2014b a€b a^b", "a[SEP]b [sep] [MASK] [unused0]",
    "a" * 100 + " " + "a" * 101, "the\U0001f98cthe the", "##ing # a##b", "a\u2581the \u2581", "pudu Pudu apudus",
]  # fmt: skip
KEPT = ("config.json", "model.safetensors", "modules.json", "sentence_bert_config.json", "tokenizer*.json")


def wordpiece(lowercase: bool) -> Tokenizer:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = list(string.ascii_letters + string.digits + "éèûÅÖßσςοδΟΔΣİ€の上でて\u0300\u1112\u1161\u11ab한")
    words = ["[unused0]", "the", "The", "ferry", "rain", "leav", "##ing", "##es", "##aaaa", "雲", "豈", "\U00020000"]
    tokens = special + words + list(string.punctuation + "«\u2014") + letters + [f"##{letter}" for letter in letters]
    tokenizer = Tokenizer(models.WordPiece({text: number for number, text in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 2), ("[SEP]", 3)])
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(["pudu"])
    return tokenizer


def sentencepiece() -> Tokenizer:
    from tokenizers import Tokenizer, models, normalizers, processors

    special = ["<pad>", "<eos>", "<bos>", "<unk>"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("i", "n"), ("o", "n")]
    tokens = special + [f"<0x{byte:02X}>" for byte in range(256)] + list("▁" + string.ascii_lowercase)
    vocabulary = {text: number for number, text in enumerate(tokens + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A <eos>", None, [("<bos>", 2), ("<eos>", 1)])
    tokenizer.add_special_tokens(special)
    return tokenizer


def byte_level() -> Tokenizer:
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("o", "n")]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({text: number for number, text in enumerate(tokens)}, merges))
    tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"), pre_tokenizers.ByteLevel(False, False, False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    closing = processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", len(tokens))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), closing])
    return tokenizer


def families() -> dict[str, tuple[Any, Any, dict[str, str], str]]:
    """Each one's configuration, tokenizer, named tokens and pooling."""
    import transformers

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "intermediate_size": 64, "max_position_embeddings": 128}
    grouped = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    bert_tokens = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    gemma_tokens = {f"{name}_token": f"<{name}>" for name in ("pad", "unk", "bos", "eos")}
    qwen_tokens = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    windows = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    gemma = transformers.Gemma3TextConfig(
        **sizes, **grouped, **windows, query_pre_attn_scalar=32, use_bidirectional_attention=True
    )
    return {
        "bert": (transformers.BertConfig(**sizes, num_attention_heads=2), wordpiece(True), bert_tokens, "mean"),
        "nomic-bert": (
            transformers.NomicBertConfig(**sizes, num_attention_heads=2),
            wordpiece(True),
            bert_tokens,
            "cls",
        ),
        "gemma-embedding": (gemma, sentencepiece(), gemma_tokens, "mean"),
        "qwen3": (transformers.Qwen3Config(**sizes, **grouped), byte_level(), qwen_tokens, "lasttoken"),
    }


def write_checkpoints() -> None:
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    torch.manual_seed(0)
    vectors = {}
    for name, (config, tokenizer, named, pooling) in families().items():
        with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as saved:
            config.vocab_size = tokenizer.get_vocab_size()
            transformers.AutoModel.from_config(config).save_pretrained(plain)
            transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(plain)
            modules = [Transformer(plain, max_seq_length=USUAL_LENGTH), Pooling(WIDTH, pooling)]
            if name == "gemma-embedding":
                modules += [Dense(a, b, False, torch.nn.Identity()) for a, b in ((WIDTH, 64), (64, WIDTH))]
            model = SentenceTransformer(modules=[*modules, Normalize()], device="cpu")
            for key, weights in model.named_parameters():
                is_gain = weights.dim() == 1 and key.endswith("weight") and name != "gemma-embedding"
                weights.data.normal_(float(is_gain), 0.2 if weights.dim() == 1 else weights.shape[1] ** -0.5)
            model.to(torch.bfloat16).save(saved, create_model_card=False)
            keep(Path(saved), FOLDER / name)
        model = SentenceTransformer(str(FOLDER / name), device="cpu", model_kwargs={"dtype": torch.float32})
        vectors[name] = {"sentence-transformers": rounded(model.float().encode(TEXTS).tolist())}
    encoders = {"uncased": wordpiece(True), "cased": wordpiece(False)}
    ids = {case: [encoder.encode(text).ids for text in WORDPIECE_TEXTS] for case, encoder in encoders.items()}
    write(FOLDER / "vectors.json", {"texts": TEXTS, "families": vectors})
    write(FOLDER / "wordpiece.json", {"texts": WORDPIECE_TEXTS, **ids})


def keep(saved: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    for path in (path for pattern in KEPT for path in saved.rglob(pattern)):
        copy = target / path.relative_to(saved)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            write(copy, json.loads(path.read_text()))
        else:
            shutil.copyfile(path, copy)


def add_peer(pudu: str) -> None:
    import llama_cpp

    recorded = json.loads((FOLDER / "vectors.json").read_text())
    for name, references in recorded["families"].items():
        with tempfile.NamedTemporaryFile(suffix=".gguf") as model:
            subprocess.run([pudu, "convert", FOLDER / name, "--type", "f32", "-o", model.name], check=True)
            peer = llama_cpp.Llama(model.name, embedding=True, verbose=False, n_threads=1, n_threads_batch=1)
            references["llama.cpp"] = rounded([peer.embed(text, normalize=True) for text in TEXTS])
    write(FOLDER / "vectors.json", recorded)
    subprocess.run([pudu, "convert", FOLDER / "bert", "--type", "f16", "-o", FOLDER / "bert.gguf"], check=True)


def rounded(vectors: list[list[float]]) -> list[list[float]]:
    return [[round(value, 5) for value in vector] for vector in vectors]


def write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("checkpoints")
    commands.add_parser("peer").add_argument("pudu")
    args = parser.parse_args()
    if args.command == "peer":
        add_peer(args.pudu)
    else:
        write_checkpoints()


if __name__ == "__main__":
    main()
