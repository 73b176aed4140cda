"""Tiny models of many families, and what the tests do with them."""

import inspect

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mha_lab.pretrained import adapter

BACKENDS = ["naive", "tiled", "sdpa", pytest.param("triton", marks=pytest.mark.slow)]

SMALL = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.3,  # sharp heads, so that a wrong mask shows
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GQA = {"num_key_value_heads": 1, "head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
DELTA_NET = {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
DELTA_NET |= {f"linear_{x}_head_dim": 4 for x in ("key", "value")}
SEQ2SEQ = {f"{x}coder_layers": 1 for x in ("en", "de")}
SEQ2SEQ |= {f"{x}coder_attention_heads": 2 for x in ("en", "de")}
SEQ2SEQ |= {f"{x}coder_ffn_dim": 8 for x in ("en", "de")}
VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
VISION |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 16}
MROPE = {"rope_theta": 10.0, "partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}
TINY = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": GQA,
    "mistral": GQA | {"sliding_window": 3},
    "gemma3_text": GQA
    | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": GQA
    | {"attention_chunk_size": 3, "moe_layers": [], "intermediate_size_mlp": 32},
    "gemma2": GQA
    | {"sliding_window": 3, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "qwen3": GQA,
    "gpt_oss": GQA | EXPERTS | {"sliding_window": 3},
    "minimax": GQA | EXPERTS | HYBRID,
    "diffllama": {},
    "qwen3_5": {
        "text_config": SMALL | GQA | HYBRID | DELTA_NET | {"rope_parameters": MROPE},
        "vision_config": VISION,
        "image_token_id": 31,
    },
    "gemma3": {
        "text_config": SMALL | GQA | {"sliding_window": 3},
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "image_size": 4}
        | {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2},
        "mm_tokens_per_image": 1,
        "image_token_index": 0,
    },
    "nllb-moe": SEQ2SEQ | {"num_experts": 2, "encoder_sparse_step": 1},
    "bigbird_pegasus": SEQ2SEQ,
    "deepseek_v4": {"n_routed_experts": 2, "num_experts_per_tok": 1, "o_groups": 2}
    | {"moe_intermediate_size": 8, "q_lora_rank": 8, "o_lora_rank": 8},
    "qwen3_next": GQA | HYBRID | DELTA_NET | {"mlp_only_layers": [0, 1, 2, 3]},
    # With weights this small, its convolutions leak no more than rounding does.
    "lfm2": {"num_key_value_heads": 1, "initializer_range": 0.005}
    | {"layer_types": ["conv", "full_attention"]},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3},
    "stablelm": {"num_key_value_heads": 1},
    "roberta": {},
    "bloom": {},
    "mamba": {},
    "bert": {},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"d_ff": 32, "d_kv": 16, "num_decoder_layers": 2},
}
ENCODERS = ("bert", "modernbert", "t5")
MODERN = ("gemma2", "gemma3_text", "qwen3", "gpt_oss")
# Older releases of transformers call the cache past_key_values.
ARGUMENTS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in ARGUMENTS else "past_key_values"


def eager(model):
    return adapter.running_on(model, "eager")


def assert_as_eager(model, run):
    ours = run()
    with eager(model):
        assert_close(ours, run(), atol=1e-4, rtol=1e-4)


def token_ids(B, T):
    return torch.randint(1, 32, (B, T))


def left_padding(pads, T):
    return (torch.arange(T) >= torch.tensor(pads)[:, None]).long()  # [B,T]


def generated_logits(model, ids, real_tokens, n=3, **options):
    output = model.generate(
        ids,
        attention_mask=real_tokens,
        max_new_tokens=n,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


class LargestTensor(TorchDispatchMode):
    """The most elements in the last two axes of any tensor that an operator makes."""

    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim > 1:
            self.size = max(self.size, result.shape[-2:].numel())
        return result
