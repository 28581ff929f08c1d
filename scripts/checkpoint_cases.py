"""Tiny configurations of every family that converts, spelled as their publishers spell them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

VOCABULARY = 512
SIZES: Json = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 256,
    "bos_token_id": None, "eos_token_id": None, "pad_token_id": None,
}  # fmt: skip


@dataclass
class Case:
    name: str
    tokenizer: str
    config: Json
    # How the publisher's weights differ from what transformers saves: mtp, mxfp4, fp8 or unused-kv.
    extra: str = ""


def text(model_type: str, **settings: object) -> Json:
    return {"model_type": model_type, **SIZES, **settings}


def without(config: Json, *keys: str) -> Json:
    return {key: value for key, value in config.items() if key not in keys}


def wrapped(model_type: str, text_config: Json, vision: Json, **settings: object) -> Json:
    return {"model_type": model_type, "text_config": text_config, "vision_config": vision, **settings}


# fmt: off
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
          "image_size": 8, "patch_size": 2}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64,
              "patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
GEMMA4_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
                "num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
          "original_max_position_embeddings": 32}
MINISTRAL3 = text("ministral3", head_dim=32, tie_word_embeddings=True, rope_parameters={
    **YARN, "type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8, "rope_theta": 1000.0,
    "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4})
GRANITE: Json = {"embedding_multiplier": 6.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4,
                 "logits_scaling": 3.0, "tie_word_embeddings": True}
EXPERTS: Json = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN35: Json = {
    "head_dim": 64, "layer_types": [LINEAR, FULL], "full_attention_interval": 2, "attn_output_gate": True,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "mtp_num_hidden_layers": 1, "mlp_only_layers": [],
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25,
                        "mrope_interleaved": True, "mrope_section": [3, 3, 2]}}
GEMMA4: Json = {
    "pad_token_id": 0, "head_dim": 16, "global_head_dim": 32, "sliding_window": 6, "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 0, "layer_types": [SLIDING, FULL],
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
                        SLIDING: {"rope_type": "default", "rope_theta": 100.0}}}
ASSISTANT: Json = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "text_config": text("gemma4_text", **{
    **GEMMA4, "hidden_size": 32, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2,
    "final_logit_softcapping": None})}
GPT_OSS = text("gpt_oss", head_dim=16, sliding_window=6, num_local_experts=4, num_experts_per_tok=2,
               swiglu_limit=7.0, rope_theta=150000, layer_types=[SLIDING, FULL],
               rope_scaling={**YARN, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": True})

CASES = [
    Case("llama", "llama2", text("llama", attention_bias=True, mlp_bias=True, rope_theta=100.0,
                                 rope_scaling={"type": "linear", "factor": 2.0})),
    Case("llama3", "llama3", text("llama", head_dim=32, rope_theta=500.0, rope_scaling=LLAMA3,
                                  tie_word_embeddings=True)),
    Case("minicpm5", "minicpm5", text("llama", num_hidden_layers=1)),
    Case("idefics3", "digits", wrapped("idefics3", without(text("llama", head_dim=8), "num_attention_heads"), SIGLIP,
                                       tie_word_embeddings=False, pad_token_id=None)),
    Case("mistral3-small", "tekken", wrapped("mistral3", text("mistral", head_dim=32, sliding_window=None),
                                             {**SIGLIP, "model_type": "pixtral"})),
    Case("mistral3", "tekken", wrapped("mistral3", MINISTRAL3, {**SIGLIP, "model_type": "pixtral"})),
    Case("mistral3-fp8", "tekken", MINISTRAL3, "fp8"),
    Case("smollm3", "llama3", text("smollm3", num_hidden_layers=4, no_rope_layers=[1, 1, 1, 0], rope_theta=100.0,
                                   use_sliding_window=False)),
    Case("gpt2", "gpt2", {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256,
                          "vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}),
    Case("qwen2", "qwen2", text("qwen2", rope_theta=100.0, rope_scaling=YARN, sliding_window=8,
                                use_sliding_window=False)),
    Case("qwen3", "qwen2", text("qwen3", head_dim=32, rope_theta=1000, tie_word_embeddings=True)),
    Case("qwen3-fp8", "qwen2", text("qwen3", head_dim=32, intermediate_size=256, hidden_size=256,
                                    num_hidden_layers=1), "fp8"),
    Case("qwen3moe", "qwen2", text("qwen3_moe", head_dim=32, norm_topk_prob=True, **EXPERTS)),
    Case("qwen3vl", "qwen2", wrapped("qwen3_vl", text("qwen3_vl_text", head_dim=32, rope_theta=1000, rope_scaling={
        "rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}), QWEN_TOWER,
        tie_word_embeddings=True)),
    Case("qwen35", "qwen35", wrapped("qwen3_5", text("qwen3_5_text", **QWEN35), QWEN_TOWER,
                                     tie_word_embeddings=True), "mtp"),
    Case("qwen35moe", "qwen35", wrapped("qwen3_5_moe", without(text(
        "qwen3_5_moe_text", shared_expert_intermediate_size=64, **QWEN35, **EXPERTS), "intermediate_size"),
        QWEN_TOWER, tie_word_embeddings=False), "mtp"),
    Case("gemma2", "gemma", text("gemma2", head_dim=32, sliding_window=6, query_pre_attn_scalar=20,
                                 attn_logit_softcapping=2.0, final_logit_softcapping=2.0, rope_theta=100.0)),
    Case("gemma3-text", "gemma", text("gemma3_text", head_dim=32, sliding_window=6, query_pre_attn_scalar=200,
                                      sliding_window_pattern=2, rope_theta=1000, rope_local_base_freq=50)),
    Case("gemma3", "gemma", wrapped("gemma3", {
        "model_type": "gemma3_text", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 6,
        "vocab_size": VOCABULARY, "sliding_window": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {**SIGLIP, "model_type": "siglip_vision_model"}, mm_tokens_per_image=4)),
    Case("gemma4", "gemma", wrapped("gemma4", text("gemma4_text", **{
        **GEMMA4, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}), GEMMA4_TOWER), "unused-kv"),
    Case("gemma4-experts", "gemma", text(
        "gemma4_text", **GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1, enable_moe_block=True,
        num_experts=4, top_k_experts=2, moe_intermediate_size=32)),
    Case("gemma4-assistant", "gemma", ASSISTANT),
    Case("gemma4-assistant-sparse", "gemma", {**ASSISTANT, "use_ordered_embeddings": True, "num_centroids": 16,
                                              "centroid_intermediate_top_k": 4}),
    Case("phi3", "phi3", text("phi3", sliding_window=2047)),
    Case("phi4", "gpt4o", text("phi3", partial_rotary_factor=0.75, max_position_embeddings=4096,
                               original_max_position_embeddings=256, tie_word_embeddings=True, rope_scaling={
        "type": "longrope", "short_factor": [1, 1.5, 2, 2.5, 3, 3.5], "long_factor": [2, 4, 8, 16, 32, 64]})),
    Case("granite", "digits", text("granite", **GRANITE)),
    Case("granite4", "granite4", text(
        "granitemoehybrid", **GRANITE, layer_types=["attention"] * 2, num_local_experts=0, num_experts_per_tok=0,
        shared_intermediate_size=128, position_embedding_type="nope")),
    Case("granitemoe", "digits", text("granitemoe", **GRANITE, num_local_experts=8, num_experts_per_tok=2)),
    Case("granitemoe-shared", "granite4", text(
        "granitemoehybrid", **GRANITE, layer_types=["attention"] * 2, num_local_experts=4, num_experts_per_tok=2,
        shared_intermediate_size=128, position_embedding_type="rope")),
    Case("lfm2", "llama3", without(text(
        "lfm2", block_ff_dim=130, block_multiple_of=32, block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.0,
        full_attn_idxs=[1], conv_L_cache=3, norm_eps=1e-5), "intermediate_size")),
    Case("lfm2-vl", "llama3", wrapped("lfm2_vl", text(
        "lfm2", block_auto_adjust_ff_dim=False, layer_types=["conv", FULL], rope_theta=100.0),
        {**without(SIGLIP, "image_size"), "model_type": "siglip2_vision_model", "num_patches": 4},
        projector_hidden_size=8)),
    Case("lfm2moe", "llama3", text("lfm2_moe", num_hidden_layers=3, layer_types=["conv", FULL, "conv"],
                                   num_dense_layers=1, use_expert_bias=True, **EXPERTS)),
    Case("gpt-oss", "gpt4o", GPT_OSS),
    Case("gpt-oss-untruncated", "gpt4o", {**GPT_OSS, "rope_scaling": {**GPT_OSS["rope_scaling"], "truncate": False}}),
    Case("gpt-oss-mxfp4", "gpt4o", GPT_OSS, "mxfp4"),
]

# PEFT's settings, for the cases that also get an adapter.
LORA: Json = {"r": 4, "lora_alpha": 1.5}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS: dict[str, Json] = {
    "llama": {**LORA, "target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"], "use_rslora": True},
    "gpt2": {**LORA, "target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "gemma2": {**LORA, "target_modules": PROJECTIONS, "modules_to_save": ["input_layernorm"]},
    "qwen35": {**LORA, "target_modules": [*PROJECTIONS, "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"]},
}
# fmt: on
