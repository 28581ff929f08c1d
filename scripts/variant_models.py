#!/usr/bin/env python3
"""Write models/tiny/variant: odd sizes, metadata as published files carry it, and very large activations.

Each case gets llama.cpp's logits and a line in models/tiny/logits.jsonl. Needs what peer.py needs.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import peer
from random_model import SHAPES, Builder, Setting

TINY = Path(__file__).parent.parent / "models" / "tiny"
SMALL: dict[str, Any] = {"width": 32, "heads": 2, "kv_heads": 1, "ffn": 32, "vocab": 259}
IDS = np.random.default_rng(5).integers(0, SMALL["vocab"], 21).tolist()
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 32}
BIASED = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@dataclass(frozen=True)
class Case:
    shape: str
    mix: str = "f16"
    sizes: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # None removes a key
    biased: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    loud: bool = False


CASES = {
    "llama-odd": Case(
        "llama", "f32", {"width": 33, "heads": 3, "head": 6, "ffn": 17},
        {"attention.head_count_kv": [1, 1], "rope.scale_linear": 3.0, "rope.freq_base": None,
         "rope.dimension_count": None, "attention.sliding_window": 4},
        biased=BIASED,
    ),
    "gpt2-odd": Case("gpt2", sizes={"width": 30, "kv_heads": 2, "head": 15, "ffn": 37, "tied": False}),
    "qwen2-yarn": Case(
        "qwen2", sizes={"width": 42, "heads": 7, "head": 6, "tied": False},
        keys={**YARN, "rope.scaling.attn_factor": 1.2}, biased=("output",),
    ),
    "phi3-window": Case(
        "phi3", "q4_0", {"width": 96, "heads": 1, "head": 96, "layers": 1},
        {"attention.sliding_window": 4, "rope.scaling.original_context_length": 256},
    ),
    "granite-no-rope": Case(
        "granite", keys={"rope.scaling.finetuned": False, "expert_count": 0, "residual_scale": None}
    ),
    "gemma3-period": Case(
        "gemma3", sizes={"layers": 3, "window": 5},
        keys={**YARN, "attention.sliding_window_pattern": 2, "rope.freq_base_swa": 300.0,
              "final_logit_softcapping": 2.0},
    ),
    "gemma4-512": Case(
        "gemma4-lean", "q8_0", {"heads": 1, "head": 256}, {"rope.freq_base_swa": None},
        absent=("blk.1.attn_v",),
    ),
    "lfm2-window": Case("lfm2", sizes={"width": 34, "heads": 1, "head": 34}, keys={"attention.sliding_window": 5}),
    "qwen35-list": Case(
        "qwen35",
        keys={"attention.recurrent_layers": [True, True, True, False], "full_attention_interval": 2,
              "rope.dimension_count": 32, "rope.dimension_sections": [6, 1, 1, 8],
              "attention.layer_norm_rms_epsilon": 0.01},
    ),
    "lfm2moe": Case("lfm2moe", sizes={"layers": 3, "experts": 5, "expert_ffn": 16}),
    "gpt-oss-odd": Case("gpt-oss", sizes={"width": 34, "experts": 3, "expert_ffn": 19}),
    "granitemoe-shared": Case(
        "granitemoe", sizes={"layers": 1, "experts": 35, "chosen": 33, "ffn": 4, "expert_ffn": 4},
        keys={"expert_shared_feed_forward_length": 4},
    ),
    "loud-f16": Case("granite", sizes={"ffn": 64, "tied": False}, loud=True),
    "loud-mixed": Case("granite", "mixed", {"width": 256, "head": 32, "ffn": 256, "layers": 3}, loud=True),
}  # fmt: skip

# Granite's scales and these gains give a residual of 1e5 and more, products of queries and keys past f16's range, and
# inputs near 5,000 to attn_output and ffn_down, of one sign so that their block sums overflow f16 too.
LOUD_GAINS = {"attn_q": 256, "attn_k": 256, "attn_v": 1024, "attn_output": 8, "ffn_up": 512, "ffn_down": 8}
LOUD_BIASES = {"attn_v": 3000.0, "ffn_gate": 3.0, "ffn_up": 1500.0}
LOUD_KEYS = {"attention.scale": 0.2 / 256**2, "embedding_scale": 4e5, "residual_scale": 1.0, "logit_scale": 1.0}


class Variant(Builder):
    def __init__(self, path: Path, case: Case) -> None:
        super().__init__(str(path), replace(SHAPES[case.shape], **SMALL | case.sizes), case.mix, seed=1, pure=False)
        self.case = case
        self.keys = case.keys | (LOUD_KEYS if case.loud else {})

    def key(self, name: str, value: Setting) -> None:
        if name not in self.keys:
            super().key(name, value)

    def metadata(self) -> None:
        super().metadata()
        for name, value in self.keys.items():
            if isinstance(value, bool):
                self.out.add_bool(f"{self.s.arch}.{name}", value)
            elif value is not None:
                super().key(name, value)

    def experts(self, at: str) -> None:
        super().experts(at)
        if self.s.arch == "granitemoe":
            self.shared_expert(at)

    def factors(self, name: str, count: int, top: float) -> None:
        if self.s.arch == "gemma4":
            self.out.add_tensor(name, np.where(np.arange(count) < count // 4, 1, 1e30).astype(np.float32))
        else:
            super().factors(name, count, top)

    def norm(self, name: str, size: int, mean: float = 1.0) -> None:
        # Gemma 4 does not scale its scores, so long heads would make the softmax amplify every rounding.
        super().norm(name, size, mean / 4 if size >= 256 and name.endswith("attn_q_norm") else mean)

    def matrix(self, name: str, rows: int, columns: int, bias: bool = False, gain: float = 1.0) -> None:
        stem, loud = name.split(".")[-1], self.case.loud
        if name not in self.case.absent:
            gain *= LOUD_GAINS.get(stem, 1) if loud else 1
            super().matrix(name, rows, columns, bias or stem in self.case.biased, gain)
        if loud and stem in LOUD_BIASES:
            self.floats(f"{name}.bias", rows, mean=LOUD_BIASES[stem])


def write(name: str, case: Case) -> dict[str, Any]:
    path = TINY / "variant" / f"{name}.gguf"
    Variant(path, case).write()
    exact = peer.exact_logits(str(path), IDS)
    np.save(path.with_suffix(".npy"), exact)
    errors = np.linalg.norm(peer.logits(str(path), IDS) - exact, axis=1) / np.linalg.norm(exact, axis=1)
    error = round(float(errors.max()), 4)
    return {"name": f"variant/{name}", "tolerance": max(0.01, 2 * error), "llama_cpp_error": error, "ids": IDS}


def main() -> None:
    (TINY / "variant").mkdir(exist_ok=True)
    index = TINY / "logits.jsonl"
    lines = [line for line in index.read_text().splitlines() if not json.loads(line)["name"].startswith("variant/")]
    lines += [json.dumps(write(name, case)) for name, case in CASES.items()]
    index.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
