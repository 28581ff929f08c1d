#!/usr/bin/env python3
"""Write models/tiny/lora: random adapters for some of the tiny models, and llama.cpp's logits with them.

Needs what peer.py needs.
"""

from __future__ import annotations

import ctypes
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np
import peer

import gguf
from gguf import GGMLQuantizationType as Type

TINY = Path(__file__).parent.parent / "models/tiny"
IDS = [141, 153, 226, 285, 10, 43, 246, 284, 74, 93, 260, 126, 81, 248, 77, 122, 193, 164]


@dataclass
class Adapter:
    name: str
    targets: str
    kind: Type
    rank: int
    alpha: float
    scale: float = 1.0


CASES = {
    "arch/llama": [
        Adapter("llama-all", ".*", Type.F16, 3, 6),
        Adapter("llama-query-value", r".*attn_[qv]\.", Type.F32, 2, 0, -0.75),
    ],
    "type/mixed-phi3": [Adapter("phi3-layers", "blk", Type.Q8_0, 32, 16, 1.5)],
}


def write(path: Path, model: Path, adapter: Adapter, rng: np.random.Generator) -> None:
    reader = gguf.GGUFReader(model)
    out = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    out.add_type("adapter")
    out.add_string("adapter.type", "lora")
    out.add_float32("adapter.lora.alpha", adapter.alpha)
    for tensor in reader.tensors:
        if len(tensor.shape) != 2 or not re.match(adapter.targets, tensor.name):
            continue
        columns, rows = map(int, tensor.shape)
        a = rng.normal(0, columns**-0.5, (adapter.rank, columns))
        b = rng.normal(0, 0.3 * adapter.rank**-0.5, (rows, adapter.rank))
        for suffix, half in zip("ab", (b, a.T) if tensor.name == "token_embd.weight" else (a, b), strict=True):
            data = gguf.quants.quantize(np.ascontiguousarray(half, np.float32), adapter.kind)
            out.add_tensor(f"{tensor.name}.lora_{suffix}", data, raw_dtype=adapter.kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def logits(model: Path, adapters: dict[Path, float], cache: int) -> np.ndarray:
    llm = llama_cpp.Llama(
        str(model), n_ctx=peer.CONTEXT, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1,
        type_k=cache, type_v=cache,
    )  # fmt: skip
    loaded = [llama_cpp.llama_adapter_lora_init(llm.model, bytes(path)) for path in adapters]
    pointers = (llama_cpp.llama_adapter_lora_p_ctypes * len(loaded))(*loaded)
    llama_cpp.llama_set_adapters_lora(
        llm.ctx, pointers, len(loaded), (ctypes.c_float * len(loaded))(*adapters.values())
    )
    llm.eval(IDS)
    return np.array(llm.scores[: len(IDS)], dtype=np.float32)


def exact_logits(model: Path, adapters: dict[Path, float]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        wide = {path: Path(folder, path.name) for path in (model, *adapters)}
        for path, copy in wide.items():
            peer.widen(str(path), str(copy))
        return logits(wide[model], {wide[path]: scale for path, scale in adapters.items()}, llama_cpp.GGML_TYPE_F32)


def errors(got: np.ndarray, exact: np.ndarray) -> np.ndarray:
    ratios: np.ndarray = np.linalg.norm(got - exact, axis=1) / np.linalg.norm(exact, axis=1)
    return ratios


def main() -> None:
    rng = np.random.default_rng(0)
    folder = TINY / "lora"
    folder.mkdir(exist_ok=True)
    lines = []
    for name, adapters in CASES.items():
        model = TINY / f"{name}.gguf"
        paths = {folder / f"{adapter.name}.gguf": adapter.scale for adapter in adapters}
        for path, adapter in zip(paths, adapters, strict=True):
            write(path, model, adapter, rng)
        exact = exact_logits(model, paths)
        np.save(folder / f"{model.stem}.npy", exact)
        tolerance = round(max(0.01, 2 * float(errors(logits(model, paths, llama_cpp.GGML_TYPE_F16), exact).max())), 3)
        assert errors(exact_logits(model, {}), exact).min() > 2 * tolerance, "the adapters have too little effect"
        scales = {adapter.name: adapter.scale for adapter in adapters}
        lines.append(json.dumps({"name": name, "tolerance": tolerance, "ids": IDS, "adapters": scales}) + "\n")
    (folder / "cases.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
