"""Python's gguf package, taught the two types that it cannot decode."""

from __future__ import annotations

import numpy as np

import gguf
from gguf import GGMLQuantizationType as Type


def added(name: str, number: int, weights: int, size: int) -> Type:
    """The package's member for a type, made if it has none."""
    if name not in Type.__members__:
        member = int.__new__(Type, number)
        member._name_, member._value_ = name, number
        Type._member_map_[name] = Type._value2member_map_[number] = member
    gguf.GGML_QUANT_SIZES[Type[name]] = (weights, size)
    return Type[name]


Q1_0 = added("Q1_0", 41, 128, 18)
Q2_0 = added("Q2_0", 42, 64, 18)


def decode(data: np.ndarray, kind: Type) -> np.ndarray:
    """Rows of whole blocks as rows of f32."""
    if kind not in (Q1_0, Q2_0):
        return gguf.quants.dequantize(data, kind)
    blocks = data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    codes = 2 * bits if kind == Q1_0 else bits[:, 0::2] + 2 * bits[:, 1::2]
    weights: np.ndarray = blocks[:, :2].copy().view(np.float16).astype(np.float32) * (codes - 1)
    return weights.reshape(*data.shape[:-1], -1)
