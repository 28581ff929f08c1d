#!/usr/bin/env python3
"""Write tests/data/photos.jsonl: tiny image files of each kind, with what Pillow and torchvision make of them."""

from __future__ import annotations

import base64
import io
import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2 import InterpolationMode, functional

WIDTH, HEIGHT = 19, 9
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def saved(image: Image.Image, kind: str, turn: int = 0, **settings: object) -> bytes:
    if turn:
        exif = Image.Exif()
        exif.endian = "<" if turn % 2 else ">"
        exif.update({0x10F: "maker", 0x112: turn})
        settings["exif"] = exif
    out = io.BytesIO()
    image.save(out, kind, **settings)
    return out.getvalue()


def interlaced_deep_png(pixels: np.ndarray) -> bytes:
    """Pillow writes neither."""

    def chunk(name: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    deep = (pixels.astype(np.uint16) * 257).astype(">u2")
    lines = b"".join(b"\0" + line.tobytes() for x, y, across, down in ADAM7 for line in deep[y::down, x::across])
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, 16, 2, 0, 0, 1))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")


def files(clear: Image.Image) -> Iterator[tuple[str, bytes]]:
    solid = clear.convert("RGB")
    yield "jpeg", saved(solid, "JPEG", optimize=True)
    yield "jpeg, with a video after it", saved(solid, "JPEG", 6, optimize=True) + b"\0\0\0\x18ftypmp42\xff\xe1\xff"
    yield "jpeg, progressive", saved(solid, "JPEG", progressive=True)
    yield "jpeg, grey", saved(solid.convert("L"), "JPEG", optimize=True)
    yield "jpeg, cmyk", saved(Image.frombytes("CMYK", clear.size, clear.tobytes()), "JPEG", optimize=True)
    yield "jpeg, with restarts", saved(solid, "JPEG", optimize=True, subsampling=0, restart_marker_blocks=1)
    yield "png, alpha", saved(clear, "PNG")
    yield "png, grey and alpha", saved(clear.convert("LA"), "PNG")
    yield "png, palette", saved(solid.quantize(16), "PNG", transparency=3)
    yield "png, one bit", saved(solid.convert("1"), "PNG")
    yield "png, 16 bits and interlaced", interlaced_deep_png(np.asarray(solid))
    for turn in range(2, 9):
        yield f"png, turn {turn}", saved(solid.crop((0, 0, 3, 2)), "PNG", turn)
    yield "webp", saved(solid, "WEBP", 8)
    yield "webp, alpha", saved(clear, "WEBP")
    yield "webp, lossless", saved(clear, "WEBP", lossless=True)


def shown(file: bytes) -> Image.Image:
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def line(name: str, file: bytes, image: Image.Image, **others: str) -> str:
    coded = {"file": base64.b64encode(file).decode(), "rgb": base64.b64encode(image.tobytes()).decode()}
    return json.dumps({"name": name, "size": image.size, **others, **coded}) + "\n"


def main() -> None:
    corners = np.random.default_rng(0).integers(0, 256, (3, 5, 4), np.uint8)
    clear = Image.fromarray(corners).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)
    lines = [line(name, file, shown(file)) for name, file in files(clear)]
    noise = Image.fromarray(np.random.default_rng(1).integers(0, 256, (7, 23, 3), np.uint8))
    for name in ("bilinear", "bicubic", "lanczos"):
        resized = functional.resize(functional.pil_to_tensor(noise), [19, 6], InterpolationMode(name))
        assert resized.dtype == torch.uint8
        lines.append(line(f"png, {name}", saved(noise, "PNG"), functional.to_pil_image(resized), filter=name))
    (Path(__file__).parent.parent / "tests/data/photos.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
