#!/usr/bin/env python3
"""Writes tests/data/tokenizers.json: small random vocabularies, and llama.cpp's ids for random texts.

Needs the packages gguf and llama-cpp-python. The vocabularies merge across every kind of boundary,
so a word that is cut in the wrong place changes the ids.
"""

import itertools
import json
import random
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import llama_cpp

import gguf

Metadata = dict[str, Any]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PATTERNS = """default gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum
smollm starcoder refact command-r codeshell exaone minerva-7b mellum2 llama-bpe llama3 llama-v3 falcon3 falcon-h1
midm-2.0 lfm2 dbrx smaug-bpe qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan qwen35 gpt-4o llama4 kanana2
tekken"""
# llama.cpp only approximates these patterns: beyond ASCII it knows no capitals, and it cuts marks off their letters.
APPROXIMATED = ("gpt-4o", "llama4", "kanana2", "tekken")
PIECES = [
    *(
        "a",
        "b",
        "ab",
        "the",
        " the",
        "A",
        "B",
        "Ab",
        "s",
        "'s",
        "'S",
        "'ll",
        "'RE",
        "'",
        "中",
        "文",
        "א",
        "\u0301",
        "कि",
    ),
    *("é", "É", "ß"),
    *("1", "2", "12", "2021", "٣", "½", ".", ",", "!", "/", "$", "+", "`", "_", "<", "…", "€", "🦌", "▁", "\x01"),
    *(" ", " ", " ", "  ", "     ", "\n", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000"),
]
SPECIALS = {
    "<unk>": UNKNOWN,
    "<s>": CONTROL,
    "</s>": CONTROL,
    "<|endoftext|>": CONTROL,
    "<|user|>": CONTROL,
    "<|end|>": USER_DEFINED,
    "<think>": USER_DEFINED,
    "k>ab": USER_DEFINED,
    "<think>a": USER_DEFINED,
    "[PAD]x": UNUSED,
}


def random_text(rng: random.Random, specials: float = 0.05) -> str:
    pools = (list(SPECIALS) if rng.random() < specials else PIECES for _ in range(rng.randrange(1, 24)))
    return "".join(rng.choice(pool) for pool in pools)


def spell_bytes(text: str) -> str:
    return "".join(BYTE_CHARACTERS[byte] for byte in text.encode())


def byte_characters() -> list[str]:
    shifted = itertools.count(256)
    return [chr(next(shifted) if byte <= 32 or 127 <= byte <= 160 or byte == 173 else byte) for byte in range(256)]


BYTE_CHARACTERS = byte_characters()


def learn_merges(rng: random.Random, spell: Callable[[str], list[str]], count: int) -> list[tuple[str, str]]:
    """Merges random neighbours in random texts."""
    texts = [symbols for _ in range(150) for symbols in spell(random_text(rng, 0))]
    words = [list(text) for text in texts]
    merges: list[tuple[str, str]] = []
    while len(merges) < count:
        pair = rng.choice([pair for word in words for pair in itertools.pairwise(word)])
        merges += [] if pair in merges else [pair]
        for word in words:
            at = 0
            while at < len(word) - 1:
                if (word[at], word[at + 1]) == pair:
                    word[at : at + 2] = ["".join(pair)]
                at += 1
    return merges


def vocabulary(model: str, types: dict[str, int]) -> Metadata:
    types = SPECIALS | types
    return {"model": model, "tokens": list(types), "token_type": list(types.values()), "bos_token_id": 1}


def normal(*groups: Iterable[Iterable[str]]) -> dict[str, int]:
    return {"".join(token): NORMAL for group in groups for token in group}


def vocabularies(rng: random.Random, size: int) -> dict[str, Metadata]:
    merges = learn_merges(rng, lambda text: [spell_bytes(text)], size)
    unreachable = map(spell_bytes, [" thea", "abab", "  \n", "121"])
    byte_level = vocabulary("gpt2", normal(BYTE_CHARACTERS, merges, unreachable))
    byte_level |= {"merges": [" ".join(pair) for pair in merges], "eos_token_id": 2}

    fallback = {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    characters = sorted(set("".join(PIECES)) - set(" \t文🦌"))
    merges = learn_merges(rng, lambda text: [text.replace(" ", "▁")], size)
    spaces = ["▁" * length for length in range(2, 9)]
    scored = vocabulary("llama", fallback | normal(merges, characters, spaces))
    # As in Llama 2, the runs of spaces share the lowest score.
    scored["scores"] = [-1e9 if token in spaces else float(-rank) for rank, token in enumerate(scored["tokens"])]

    merges = [("\n", "\n"), *learn_merges(rng, lambda text: text.replace(" ", "▁").split("\n"), size)]
    extra = {"<|tool_response>": USER_DEFINED, "<turn|>": CONTROL, "\n\n\n": NORMAL, "\n▁": NORMAL}
    gemma = vocabulary("gemma4", fallback | normal(merges, characters) | extra)
    gemma |= {"merges": [" ".join(pair) for pair in [("\n", "▁"), *merges]], "eos_token_id": 3}
    return {"bytes": byte_level, "scored": scored, "gemma": gemma}


def variants() -> Iterator[tuple[str, Metadata]]:
    yield from (("bytes", {"pre": pattern}) for pattern in PATTERNS.split())
    yield "bytes", {}
    yield "bytes", {"pre": "llama-bpe", "add_bos_token": False}
    yield "scored", {}
    yield "scored", {"add_space_prefix": False}
    yield "scored", {"general.name": "Phi-3-mini", "add_bos_token": False}
    yield "gemma", {"add_bos_token": False}


def write_gguf(path: Path, metadata: Metadata) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    adders: dict[type, Callable[[str, Any], None]] = {
        str: writer.add_string,
        bool: writer.add_bool,
        int: writer.add_uint32,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        adders[type(value)](key if "." in key else f"tokenizer.ggml.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def peer_results(path: Path, texts: list[str]) -> dict[str, Any]:
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
    tokens = range(model.n_vocab())
    return {
        "ids": [model.tokenize(text.encode(), False, True) for text in texts],
        "start": model.tokenize(b"", True, True),
        "ends": [token for token in tokens if llama_cpp.llama_vocab_is_eog(model.vocab, token)],
        "printed": [model.detokenize([token]).hex() for token in tokens],
    }


def is_comparable(text: str, keys: Metadata) -> bool:
    exact = all(c.isascii() or unicodedata.category(c) not in ("Lu", "Ll", "Lt", "Mn", "Mc") for c in text)
    return exact or keys.get("pre") not in APPROXIMATED


def main() -> None:
    rng = random.Random(1)
    made = vocabularies(rng, 300)
    texts = ["", "<|user|> \n a<s> b", "<think>ab k>ab", " thea 121abab  \n", "a\n\n\n b\n\n\n\n" + " " * 19]
    texts += [random_text(rng) for _ in range(95)]
    cases: dict[str, dict[str, Any]] = {}
    printed = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, keys) in enumerate(variants()):
            path = Path(folder, f"{number}.gguf")
            write_gguf(path, made[name] | keys)
            results = peer_results(path, texts)
            printed[name] = results.pop("printed")
            pairs = zip(texts, results["ids"], strict=True)
            results["ids"] = [ids if is_comparable(text, keys) else None for text, ids in pairs]
            case = cases.setdefault(str(results), {"vocabulary": name, "variants": [], **results})
            case["variants"].append(keys)
    data = {"vocabularies": made, "printed": printed, "texts": texts, "cases": list(cases.values())}
    out = Path(__file__).parent.parent / "tests/data/tokenizers.json"
    out.write_text(json.dumps(data, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
