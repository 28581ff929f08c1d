"""A server on a tiny model. It babbles, so a test can expect only what a grammar or a bias enforces."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from serving import Server, serve

ROOT = Path(__file__).resolve().parents[2]
SEEING = ROOT / "models/vision/converted/model.gguf"
PHOTO = ROOT / "models/vision/wide.png"
# The id of "A".
LETTER = 65


def serve_tiny(*flags: object) -> AbstractContextManager[Server]:
    """Its template has tools, and opens a thought if thinking is switched on."""
    model = ["-m", ROOT / "models/tiny/arch/llama.gguf", "-t", 1, "-ngl", 0, "-c", 2048]
    return serve(os.environ["PUDU"], *model, "--chat-template-file", ROOT / "tests/data/tools/qwen35.jinja", *flags)


def serve_seeing(*flags: object) -> AbstractContextManager[Server]:
    """A model whose projector lies beside it."""
    return serve(os.environ["PUDU"], "-m", SEEING, "-t", 1, "-ngl", 0, "-c", 2048, *flags)
