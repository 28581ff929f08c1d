#!/usr/bin/env python3
"""Writes tests/data/image.jsonl: what NumPy makes of the image operations, a case on each line.

Shapes and axes in the file are in ggml's order, which is the reverse of NumPy's.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Case = tuple[dict[str, object], list[Array], Array]
RNG = np.random.default_rng(0)


def random(*sizes: int) -> Array:
    """Multiples of 1/8, which are short in JSON and exact in f32."""
    return (RNG.integers(-24, 25, (*sizes, 1, 1, 1)[3::-1]) / 8).astype(np.float64)


def row(*values: float) -> Array:
    return np.array(values, np.float32).astype(np.float64).reshape(1, 1, 1, -1)


def scale_axis(x: Array, axis: int, size: int, linear: bool) -> Array:
    old = x.shape[axis]
    if linear:
        centres = (np.arange(size) + 0.5) * old / size
        return np.apply_along_axis(lambda line: np.interp(centres, np.arange(old) + 0.5, line), axis, x)
    # ggml divides in f32.
    return np.take(x, (np.arange(size, dtype=np.float32) / (np.float32(size) / np.float32(old))).astype(int), axis)


def scale(x: Array, sizes: list[int], bilinear: bool) -> Array:
    for axis, size in enumerate(sizes):
        x = scale_axis(x, 3 - axis, size, bilinear and axis < 2)
    return x


def embed(timesteps: Array, dim: int, max_period: int) -> Array:
    angles = np.outer(timesteps, float(max_period) ** -np.linspace(0, 1, dim // 2, endpoint=False))
    return np.hstack([np.cos(angles), np.sin(angles), np.zeros((timesteps.size, dim % 2))])[None, None]


def group_norm(x: Array, groups: int, epsilon: float) -> Array:
    step, axes = -(-x.shape[1] // groups), (1, 2, 3)
    parts = np.split(x, range(step, x.shape[1], step), axis=1)
    normed = [(p - p.mean(axes, keepdims=True)) / np.sqrt(p.var(axes, keepdims=True) + epsilon) for p in parts]
    return np.concatenate(normed, axis=1)


def cases() -> Iterator[Case]:
    for axis in range(4):
        x, y = random(3, 2, 3, 2), random(*(1 if each == axis else size for each, size in enumerate((3, 2, 3, 2))))
        yield {"concat": axis}, [x, y], np.concatenate([x, y], 3 - axis)
    for before, after in ([0, 0, 0, 0], [2, 1, 0, 0]), ([1, 0, 2, 1], [0, 1, 1, 1]), ([0, 2, 0, 0], [0, 0, 0, 0]):
        x = random(3, 1, 2, 2)
        yield {"pad": [before, after]}, [x], np.pad(x, list(zip(before, after, strict=True))[::-1])
    for x, times in (random(3, 2, 1, 2), (2, 1, 3, 2)), (random(1, 3, 2), (5, 2, 2, 1)), (random(1), (67, 1, 1, 1)):
        tiled = np.tile(x, times[::-1])
        yield {"repeat": tiled.shape[::-1]}, [x], tiled
    for bilinear in False, True:
        for x, factor in (random(3, 2, 2, 2), 2), (random(5, 3), 3), (random(1, 2), 7), (random(3, 2), 1):
            yield {"upscale": [factor, bilinear]}, [x], scale(x, [x.shape[3] * factor, x.shape[2] * factor], bilinear)
        for x, sizes in (random(3, 2, 2, 2), [5, 3, 3, 3]), (random(7, 5, 3), [3, 2, 2, 1]):
            yield {"upscale_to": [sizes, bilinear]}, [x], scale(x, sizes, bilinear)
    # Here f32 and exact division pick different pixels.
    x = row(*range(14))
    assert (scale(x, [16], False).ravel() != np.arange(16) * 14 // 16).any()
    yield {"upscale_to": [[16], False]}, [x], scale(x, [16], False)
    for x in random(5, 3, 3, 2), row(0, 1e-20, -1e-4, 9, 10.5, -45, 89, -1e4, 3e38, -3e38):
        yield {"tanh": None}, [x], np.tanh(x)
    for dim, max_period in (1, 10000), (2, 10000), (7, 100), (33, 10000):
        x = row(0, 0.5, 37, -3, 999)
        yield {"timestep_embedding": [dim, max_period]}, [x], embed(x, dim, max_period)
    # Even groups, a short last one, an empty last one, more groups than channels; then large means.
    for channels, groups, mean in (6, 3, 0), (7, 3, 0), (5, 4, 0), (3, 32, 0), (4, 1, 1e4), (5, 2, -1e6):
        x = random(3, 3, channels, 2) + mean
        yield {"group_norm": [groups, 1e-5]}, [x], group_norm(x, groups, 1e-5)
    x = row(*[1e12] * 7)
    yield {"group_norm": [1, 1e-6]}, [x], group_norm(x, 1, 1e-6)


def tensor(x: Array) -> dict[str, object]:
    return {"shape": x.shape[::-1], "values": [float(str(value)) for value in x.astype(np.float32).flat]}


def main() -> None:
    records = ({"call": call, "inputs": [tensor(x) for x in xs], "result": tensor(y)} for call, xs, y in cases())
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    (Path(__file__).parent.parent / "tests/data/image.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
