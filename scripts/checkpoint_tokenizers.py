"""A tiny tokenizer of each kind that converts, with the steps of the published one."""

from __future__ import annotations

import json
from functools import cache

from checkpoint_cases import Json
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "The ferry's late: it'S  12345 o'clock, isn't it?",
    "  two spaces,   three\tand a tab \n\n\nthen lines\r\n/and a slash",
    "caf\u00e9 cafe\u0301 \u0915\u093f\u0924\u093e\u092c camelCaseWORDS \U0001f98c",
    "<|user|>\n the ferry <|end|>then<think> the end",
]
SPACE = "\u2581"
# The published patterns, in their common pieces.
SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r"| ?[^\s\p{L}\p{N}]+"
LLAMA3 = rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}{SIGNS}[\r\n]*{SPACES}"
PATTERNS = {
    "llama3": LLAMA3,
    "granite4": LLAMA3,
    "minicpm5": LLAMA3.replace("{1,3}", "+"),
    "qwen2": rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}{SIGNS}[\r\n]*{SPACES}",
    "qwen35": rf"{SUFFIX}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{SPACES}",
    "tekken": rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}{SIGNS}[\r\n/]*{SPACES}",
    "gpt4o": rf"{LEAD}{UPPER}*{LOWER}+{SUFFIX}?|{LEAD}{UPPER}+{LOWER}*{SUFFIX}?|\p{{N}}{{1,3}}{SIGNS}[\r\n/]*{SPACES}",
}
MARKERS = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|user|>", "<|end|>", "<think>"]


@cache
def vocabulary(of_bytes: bool) -> Json:
    """Trained without splitting, so that merges cross words and a wrong pattern shows."""
    tokenizer = Tokenizer(models.BPE())
    texts = TEXTS[:3]
    if of_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=360, initial_alphabet=alphabet, show_progress=False)
    else:
        # What is left out falls back to bytes.
        texts = [line.replace(" ", SPACE) for text in TEXTS[:2] for line in text.split()] + [SPACE * 2, SPACE + "the"]
        trainer = trainers.BpeTrainer(vocab_size=80, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    if of_bytes:
        return {"vocab": model["vocab"], "merges": model["merges"]}
    pieces = [*MARKERS[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"], "\n", "\n\n"]
    # As when a SentencePiece model is converted: every way to make a piece, in the order of the pieces.
    cuts = ([piece[:at], piece[at:]] for piece in pieces[259:] for at in range(1, len(piece)))
    merges = [cut for cut in cuts if cut[0] in pieces and cut[1] in pieces]
    return {"vocab": {piece: number for number, piece in enumerate(pieces)}, "merges": merges}


def byte_steps(kind: str) -> Json:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": kind not in PATTERNS}
    steps: list[Json] = [{"type": "Digits", "individual_digits": True}] if kind == "digits" else []
    if kind in PATTERNS:
        behavior = "Removed" if kind == "granite4" else "Isolated"
        pattern = {"Regex": PATTERNS[kind]}
        steps = [{"type": "Split", "pattern": pattern, "behavior": behavior, "invert": kind == "granite4"}]
    if kind == "minicpm5":
        steps.insert(0, {**steps[0], "pattern": {"Regex": r"\p{N}{1,3}"}})
    return {
        "normalizer": {"type": "NFC"} if kind.startswith("qwen") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, to_bytes]},
    }


def character_steps(kind: str) -> Json:
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    if kind == "gemma":
        split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
        return {"normalizer": replace, "pre_tokenizer": split}
    prepend = {"type": "Prepend", "prepend": SPACE}
    return {"normalizer": {"type": "Sequence", "normalizers": [prepend, replace]}, "pre_tokenizer": None}


def tokenizer_json(kind: str) -> Json:
    of_bytes = kind not in ("llama2", "phi3", "gemma")
    model = {"type": "BPE", **vocabulary(of_bytes), "ignore_merges": kind in ("llama3", "minicpm5", "tekken", "gpt4o")}
    if not of_bytes:
        model |= {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    ids = dict(model["vocab"])
    added = [
        {
            "id": ids.setdefault(marker, len(ids)), "content": marker, "special": marker != "<think>",
            "rstrip": kind == "phi3" and marker not in ("<unk>", "<s>", "<|endoftext|>"),
            "lstrip": False, "single_word": False, "normalized": False,
        }
        for marker in MARKERS
    ]  # fmt: skip
    template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    with_bos = {
        "type": "TemplateProcessing", "single": template, "pair": template,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [ids["<s>"]], "tokens": ["<s>"]}},
    }  # fmt: skip
    return {
        "version": "1.0",
        "added_tokens": added,
        **(byte_steps(kind) if of_bytes else character_steps(kind)),
        "post_processor": with_bos if kind in ("llama2", "llama3", "tekken", "gemma") else None,
        "model": model,
    }
