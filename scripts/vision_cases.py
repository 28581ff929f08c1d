"""A tiny checkpoint's files for each projector. The templates write an image where the published ones do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

VOCABULARY = 320
SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass
class Case:
    name: str
    config: Json
    processor: Json
    # By the names that transformers' tokenizer has for them.
    markers: dict[str, str]
    # What the template writes for an image.
    image: str
    other_markers: list[str] = field(default_factory=list)


def text(model_type: str, **settings: object) -> Json:
    return {
        "model_type": model_type, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 1024,
        "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0, **settings,
    }  # fmt: skip


def model(model_type: str, text_config: Json, vision: Json, **settings: object) -> Json:
    return {"model_type": model_type, "text_config": text_config, "vision_config": vision, **settings}


def processor(kind: str, images: str, settings: Json, **others: object) -> Json:
    image_processor = {"image_processor_type": f"{images}ImageProcessor", **LEVELS, **settings}
    return {"processor_class": f"{kind}Processor", "image_processor": image_processor, **others}


def template(image: str) -> str:
    """Like SmolVLM's first, it reads only lists of parts."""
    part = "{% if p['type'] == 'image' %}" + image + "{% elif p['type'] == 'text' %}{{ p['text'] }}{% endif %}"
    turn = "{{ m['role'] }}:\n{% for p in m['content'] %}" + part + "{% endfor %}<|end|>"
    return "{% for m in messages %}" + turn + "{% endfor %}model:"


# fmt: off
LEVELS: Json = {"image_mean": [0.45, 0.5, 0.55], "image_std": [0.3, 0.25, 0.35]}
# Heads of 12 and 20 fill no vector, as the published 72 does not.
SIGLIP = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 24, "intermediate_size": 40, "depth": 3, "num_heads": 2, "out_hidden_size": 32,
              "patch_size": 4, "num_position_embeddings": 25}
QWEN_MARKERS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>",
                "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
QWEN_PROCESSOR = processor(
    "Qwen3VL", "Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 6 * 64, "longest_edge": 30 * 64}},
    video_processor={"video_processor_type": "Qwen3VLVideoProcessor"})
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
GEMMA4_TEXT: Json = {
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 40, "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2, "vocab_size_per_layer_input": VOCABULARY}
GEMMA4_TOWER = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2,
                "num_key_value_heads": 2, "head_dim": 20, "patch_size": 2, "position_embedding_size": 216}
GEMMA4_MARKERS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>",
                  "audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>",
                  "video_token": "<|video|>"}
GEMMA4_PROCESSOR = processor(
    "Gemma4", "Gemma4", {"patch_size": 2, "max_soft_tokens": 70},
    video_processor={"video_processor_type": "Gemma4VideoProcessor"},
    feature_extractor={"feature_extractor_type": "Gemma4AudioFeatureExtractor"})

CASES = [
    Case("idefics3",
         model("idefics3", text("llama"), {**SIGLIP, "image_size": 16}, scale_factor=2),
         processor("Idefics3", "Idefics3", {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
                   image_seq_len=4),
         {"image_token": "<image>"}, "<image>",
         ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
          *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3))]),
    Case("gemma3",
         model("gemma3", text("gemma3_text", head_dim=16, query_pre_attn_scalar=16, sliding_window=12,
                              num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2),
               {**SIGLIP, "model_type": "siglip_vision_model", "image_size": 32, "vision_use_head": False},
               mm_tokens_per_image=16),
         processor("Gemma3", "Gemma3", {"size": {"height": 32, "width": 32}}, image_seq_length=16),
         {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
         "<start_of_image>"),
    # As E2B: causal, with per-layer embeddings and clamps.
    Case("gemma4-small",
         model("gemma4", text("gemma4_text", **GEMMA4_TEXT, hidden_size_per_layer_input=32, num_kv_shared_layers=2),
               {**GEMMA4_TOWER, "use_clipped_linears": True}),
         GEMMA4_PROCESSOR, GEMMA4_MARKERS, "<|image|>"),
    # As 31B: two-way in the sliding layers.
    Case("gemma4-large",
         model("gemma4", text("gemma4_text", **GEMMA4_TEXT, hidden_size_per_layer_input=0,
                              use_bidirectional_attention="vision"),
               {**GEMMA4_TOWER, "standardize": True}),
         GEMMA4_PROCESSOR, GEMMA4_MARKERS, "<|image|>"),
    Case("lfm2",
         model("lfm2_vl", text("lfm2", block_auto_adjust_ff_dim=False, layer_types=["conv", FULL]),
               {**SIGLIP, "model_type": "siglip2_vision_model", "num_patches": 36, "vision_use_head": False},
               projector_hidden_size=48),
         processor("Lfm2Vl", "Lfm2Vl", {"encoder_patch_size": 4, "tile_size": 16, "min_image_tokens": 4,
                                        "max_image_tokens": 12, "max_tiles": 6}),
         {"image_token": "<image>"}, "<image>",
         ["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>",
          *(f"<|img_row_{row}_col_{column}|>" for row in range(1, 7) for column in range(1, 6 // row + 1))]),
    Case("qwen3vl",
         model("qwen3_vl", text("qwen3_vl_text", head_dim=16, num_hidden_layers=3, rope_parameters={
             "rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True, "mrope_section": [4, 2, 2]}),
               {**QWEN_TOWER, "deepstack_visual_indexes": [0, 1]}),
         QWEN_PROCESSOR, QWEN_MARKERS, QWEN_IMAGE),
    Case("qwen35",
         model("qwen3_5", text(
             "qwen3_5_text", head_dim=64, layer_types=["linear_attention", FULL], full_attention_interval=2,
             linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=2,
             rope_parameters={"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25,
                              "mrope_interleaved": True, "mrope_section": [3, 3, 2]}), QWEN_TOWER),
         QWEN_PROCESSOR, QWEN_MARKERS, QWEN_IMAGE),
]
# fmt: on
