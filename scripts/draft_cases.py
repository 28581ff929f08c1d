#!/usr/bin/env python3
"""Write models/tiny/draft: models with a drafter that is often right, and the drafters' logits.

    draft_cases.py models       # needs numpy and gguf
    draft_cases.py llama.cpp    # the MTP blocks' logits; needs what peer.py needs
    draft_cases.py transformers # the assistant's, with its sparse head and its whole one; needs torch and transformers

Random layers would never agree. So these models go mostly by their last token, which their drafters see too. Each file
of logits has a draft of GUESSES rows after each of the STARTS first IDS, and a draft goes on with the next IDS.
"""

from __future__ import annotations

import argparse
import ctypes
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from random_model import SHAPES, Builder, Setting, Shape

import gguf

FOLDER = Path(__file__).parent.parent / "models" / "tiny" / "draft"
IDS = [(37 * n * n + 11 * n + 5) % 280 for n in range(24)]
STARTS = (1, 5, 20)
GUESSES = 3

SMALL: dict[str, Any] = {"heads": 2, "kv_heads": 1, "ffn": 32, "vocab": 288}
QWEN = replace(SHAPES["qwen35"], **SMALL, tied=False, mtp=1)
QWEN_WITH_EXPERTS = replace(SHAPES["qwen35moe"], **SMALL, width=32, experts=4, mtp=1)
GEMMA = replace(SHAPES["gemma4-lean"], **SMALL, tied=False)
ASSISTANT = replace(GEMMA, width=32, tied=True, period=4, shared=4, per_layer=0, target=GEMMA.width, centroids=18)
CHOSEN_CENTROIDS = 6
GAINS = {"attn_output": 0.3, "ssm_out": 0.15, "ffn_down": 0.15, "output": 3.0}


class Planted(Builder):
    """Its layers change the hidden state only a little, and some of its matrices are given."""

    def __init__(self, name: str, shape: Shape, given: dict[str, np.ndarray]) -> None:
        super().__init__(str(FOLDER / f"{name}.gguf"), shape, "f16", seed=len(name), pure=False)
        self.given = given

    def key(self, name: str, value: Setting) -> None:
        # As published. Under the usual tiny cap a model would sample from far flatter odds than its assistant.
        super().key(name, 30.0 if name == "final_logit_softcapping" else value)

    def metadata(self) -> None:
        super().metadata()
        if self.s.centroids:
            self.key("masked_embedding.top_k", CHOSEN_CENTROIDS)

    def factors(self, name: str, count: int, top: float) -> None:
        self.out.add_tensor(name, np.where(np.arange(count) < count // 4, 1, 1e30).astype(np.float32))

    def norm(self, name: str, size: int, mean: float = 1.0) -> None:
        if name.endswith(("output_norm", "head_norm", "enorm")):
            self.floats(f"{name}.weight", size, mean=1.0, std=0.05)
        else:
            super().norm(name, size, mean / 8 if self.s.arch == "gemma4" and ".post_" in name else mean)

    def matrix(self, name: str, rows: int, columns: int, bias: bool = False, gain: float = 1.0) -> None:
        if name in self.given:
            self.out.add_tensor(f"{name}.weight", self.given[name].astype(np.float16))
        else:
            super().matrix(name, rows, columns, bias, gain * GAINS.get(name.split(".")[-1], 1))

    def ordering(self) -> np.ndarray:
        return self.given["ordering"].astype(np.int32)


def models() -> None:
    FOLDER.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)

    def noise(rows: int, columns: int, gain: float) -> np.ndarray:
        return rng.normal(0, gain * columns**-0.5, (rows, columns))

    width, narrow, vocab = QWEN.width, ASSISTANT.width, QWEN.vocab
    joining = np.hstack([np.eye(width), noise(width, width, 0.15)])
    given = {"token_embd": noise(vocab, width, width**0.5), f"blk.{QWEN.layers}.nextn.eh_proj": joining}
    Planted("qwen35", QWEN, given).write()
    Planted("qwen35moe", QWEN_WITH_EXPERTS, {}).write()

    ordering, centroids = rng.permutation(vocab), noise(ASSISTANT.centroids, narrow, 2)
    head, narrowing = noise(vocab, narrow, 2), noise(narrow, width, 1)
    head[ordering] += centroids.repeat(vocab // ASSISTANT.centroids, axis=0)
    Planted("gemma4", GEMMA, {"output": head @ narrowing}).write()
    joining = np.hstack([narrowing, noise(narrow, width, 0.15)])
    given = {"token_embd": head, "nextn.pre_projection": joining, "masked_embd_centroids": centroids}
    Planted("gemma4-assistant", ASSISTANT, given | {"ordering": ordering}).write()


def mtp_logits(path: Path) -> np.ndarray:
    import llama_cpp as llama
    from llama_cpp import llama_cpp_ext as extension

    options = llama.llama_model_default_params()
    options.load_mtp = True
    model = llama.llama_model_load_from_file(bytes(path), options)
    width, vocab = llama.llama_model_n_embd(model), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def context(kind: int) -> Any:  # noqa: ANN401
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch, options.ctx_type = 256, 1, 1, kind
        options.type_k = options.type_v = llama.GGML_TYPE_F32
        made = llama.llama_init_from_model(model, options)
        extension.llama_set_embeddings_nextn(made, True, False)
        return made

    def step(context: Any, position: int, hidden: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:  # noqa: ANN401
        """The logits and the hidden state after one of IDS."""
        batch = llama.llama_batch_init(1, 0, 1)
        batch.n_tokens, batch.token[0], batch.pos[0] = 1, IDS[position], position
        batch.n_seq_id[0], batch.seq_id[0][0], batch.logits[0] = 1, 0, True
        if hidden is not None:
            batch.embd = hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        if llama.llama_decode(context, batch):
            raise RuntimeError(f"llama.cpp failed at position {position}")
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, 0), (vocab,))
        after = np.ctypeslib.as_array(extension.llama_get_embeddings_nextn_ith(context, 0), (width,))
        return logits.copy(), after.copy()

    rows = []
    for start in STARTS:
        target, block = context(llama.LLAMA_CONTEXT_TYPE_DEFAULT), context(llama.LLAMA_CONTEXT_TYPE_MTP)
        hidden = np.zeros(width, np.float32)
        for position in range(start):
            step(block, position, hidden)
            _, hidden = step(target, position, None)
        for position in range(start, start + GUESSES):
            logits, hidden = step(block, position, hidden)
            rows.append(logits)
    return np.array(rows)


def from_llama_cpp() -> None:
    import tempfile

    import peer

    for name in ("qwen35", "qwen35moe"):
        with tempfile.NamedTemporaryFile(suffix=".gguf") as wide:
            peer.widen(str(FOLDER / f"{name}.gguf"), wide.name)
            np.save(FOLDER / f"{name}.npy", mtp_logits(Path(wide.name)))


# Parts of GGUF's names, and transformers' words for them.
NAMES = {
    "blk": "model.layers", "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer", "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm", "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm", "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj", "inp_gate": "per_layer_input_gate", "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm", "masked_embd_centroids": "masked_embedding.centroids",
    "masked_embd_ordering": "masked_embedding.token_ordering",
}  # fmt: skip


def from_transformers() -> None:
    import torch
    import transformers as hf

    def config(s: Shape) -> Any:  # noqa: ANN401
        kinds = ["sliding_attention" if (layer + 1) % s.period else "full_attention" for layer in range(s.layers)]
        rope = {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 50000.0},
        }
        return hf.Gemma4TextConfig(
            vocab_size=s.vocab, hidden_size=s.width, intermediate_size=s.ffn, num_hidden_layers=s.layers,
            num_attention_heads=s.heads, num_key_value_heads=s.kv_heads, head_dim=s.head, global_head_dim=2 * s.head,
            rms_norm_eps=1e-5, rope_parameters=rope, sliding_window=s.window, layer_types=kinds,
            hidden_size_per_layer_input=s.per_layer, vocab_size_per_layer_input=s.vocab if s.per_layer else 0,
            num_kv_shared_layers=s.shared, use_double_wide_mlp=not s.target, tie_word_embeddings=s.tied,
        )  # fmt: skip

    def load(model: Any, name: str) -> Any:  # noqa: ANN401
        state = {}
        for tensor in gguf.GGUFReader(FOLDER / f"{name}.gguf").tensors:
            words = tensor.name.removeprefix("nextn.").replace("layer_output_scale.weight", "layer_scalar").split(".")
            state[".".join(NAMES.get(word, word) for word in words)] = torch.tensor(np.array(tensor.data))
        del state["rope_freqs.weight"]
        state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
        model.load_state_dict(state)
        return model.eval()

    torch.set_grad_enabled(False)
    target = load(hf.Gemma4ForCausalLM(config(GEMMA)), "gemma4").model
    settings = hf.Gemma4AssistantConfig(
        text_config=config(ASSISTANT), backbone_hidden_size=GEMMA.width, use_ordered_embeddings=True,
        num_centroids=ASSISTANT.centroids, centroid_intermediate_top_k=CHOSEN_CENTROIDS,
    )  # fmt: skip
    assistant = load(hf.Gemma4AssistantForCausalLM(settings), "gemma4-assistant")
    for name, is_sparse in (("gemma4-assistant", True), ("gemma4-assistant-whole", False)):
        assistant.config.use_ordered_embeddings = is_sparse
        rows = []
        for start in STARTS:
            # A token at a time, as in an answer, so that the window's cache holds what it does then.
            cache = None
            for token in IDS[:start]:
                seen = target(torch.tensor([[token]]), cache=cache, use_cache=True, return_shared_kv_states=True)
                cache = seen.cache
            hidden = seen.last_hidden_state
            for token in IDS[start : start + GUESSES]:
                joined = torch.cat([target.embed_tokens(torch.tensor([[token]])), hidden], dim=-1)
                position = torch.tensor([[start]])
                guess = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=seen.shared_kv_states)
                hidden = guess.last_hidden_state
                rows.append(guess.logits[0, 0].numpy())
        np.save(FOLDER / f"{name}.npy", np.array(rows))


def main() -> None:
    jobs = {"models": models, "llama.cpp": from_llama_cpp, "transformers": from_transformers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    jobs[parser.parse_args().job]()


if __name__ == "__main__":
    main()
