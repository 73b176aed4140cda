"""What a Hugging Face config leaves unsaid, for each `model_type` that we count.

A config does not say whether its MLP is gated or where its norms are: the model's
code does. So a family is listed only if the tests hold it against that code.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mha_lab.costs import dialects, states
from mha_lab.costs.settings import Settings, count, size


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` differs from Llama with no biases."""

    gated: bool = True
    tied: bool = False  # unless the config says
    learned_positions: bool = False
    # Each bias is always there, never there, or switched by the config key named.
    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    norm_bias: bool = False  # LayerNorm has one, and RMSNorm does not
    norms: int = 2  # of dimension d_model, in each layer
    qk_norm: str | None = None  # over one "head", or over "all" of them
    sinks: bool = False  # a learned sink logit per head
    experts: str | None = None  # laid out as in "mixtral", "qwen" or "deepseek"
    latent: bool = False
    restate: Callable[[Settings], Settings] | None = None  # see dialects.py
    state: Callable[[Settings], tuple[int, int]] | None = None  # see states.py
    # Whether layer i has the window, if the config does not list its `layer_types`.
    slides: Callable[[Settings, int], bool] | None = None
    defaults: Settings = field(default_factory=dict)  # as transformers fills them in
    # Keys that transformers would fill in with one particular model's size.
    needs: tuple[str, ...] = ()


def _every_layer(config: Settings, i: int) -> bool:
    return True


def _even_layers(config: Settings, i: int) -> bool:
    return i % 2 == 0


def _late_layers(config: Settings, i: int) -> bool:
    return i >= count(config, "max_window_layers")


def _most_layers(config: Settings, i: int) -> bool:
    return bool((i + 1) % size(config, "sliding_window_pattern"))


def _biases(switch: bool | str, *, mlp: bool | str = False) -> dict[str, Any]:
    return {"qkv_bias": switch, "out_bias": switch, "mlp_bias": mlp}


_KV, _D_H, _WINDOW = "num_key_value_heads", "head_dim", "sliding_window"
_GPT: dict[str, Any] = {"gated": False, "norm_bias": True}
_QWEN = {"use_sliding_window": False, _WINDOW: 4096, "max_window_layers": 28}
_THREE_IN_FOUR: dict[str, Any] = {
    "slides": _most_layers,
    "defaults": {"sliding_window_pattern": 4},
}
_DELTA_NET: dict[str, Any] = {
    "restate": dialects.qwen3_next,
    "state": states.delta_net,
    "needs": (_KV, _D_H),
}

FAMILIES = {
    "gpt2": Family(
        **_GPT, **_biases(True, mlp=True), tied=True, learned_positions=True
    ),
    "gpt_bigcode": Family(
        **_GPT,
        **_biases(True, mlp=True),
        tied=True,
        learned_positions=True,
        defaults={"multi_query": True},
    ),
    "gpt_neox": Family(
        **_GPT, **_biases("attention_bias", mlp=True), defaults={"attention_bias": True}
    ),
    "falcon": Family(
        **_GPT,
        **_biases("bias", mlp="bias"),
        tied=True,
        defaults={"multi_query": True, "parallel_attn": True},
    ),
    "starcoder2": Family(
        **_GPT,
        **_biases("use_bias", mlp="use_bias"),
        tied=True,
        slides=_every_layer,
        defaults={"use_bias": True},
        needs=(_KV,),
    ),
    "llama": Family(**_biases("attention_bias", mlp="mlp_bias")),
    "granite": Family(**_biases("attention_bias", mlp="mlp_bias")),
    "olmo2": Family(**_biases("attention_bias"), qk_norm="all"),
    "phi3": Family(slides=_every_layer),
    "mistral": Family(slides=_every_layer, defaults={_WINDOW: 4096}, needs=(_KV,)),
    "mixtral": Family(experts="mixtral", slides=_every_layer, needs=(_KV,)),
    "qwen2": Family(qkv_bias=True, slides=_late_layers, defaults=_QWEN, needs=(_KV,)),
    "qwen3": Family(
        **_biases("attention_bias"),
        qk_norm="head",
        slides=_late_layers,
        defaults=_QWEN,
        needs=(_KV, _D_H),
    ),
    "qwen3_moe": Family(
        **_biases("attention_bias"),
        qk_norm="head",
        experts="qwen",
        slides=_every_layer,
        defaults=_QWEN | {"decoder_sparse_step": 1},
        needs=(_KV,),
    ),
    "qwen3_next": Family(
        **_biases("attention_bias"),
        **_DELTA_NET,
        qk_norm="head",
        experts="qwen",
        defaults={"decoder_sparse_step": 1},
    ),
    "gemma": Family(**_biases("attention_bias"), tied=True, needs=(_KV, _D_H)),
    "gemma2": Family(
        **_biases("attention_bias"),
        tied=True,
        norms=4,
        slides=_even_layers,
        needs=(_KV, _D_H, _WINDOW),
    ),
    "gemma3_text": Family(
        **_biases("attention_bias"),
        tied=True,
        norms=4,
        qk_norm="head",
        slides=_most_layers,
        defaults={"sliding_window_pattern": 6, "vocab_size": 262208},
        needs=(_KV, _D_H, _WINDOW),
    ),
    "gpt_oss": Family(
        **_biases("attention_bias", mlp=True),
        sinks=True,
        experts="mixtral",
        slides=_even_layers,
        defaults={"attention_bias": True},
        needs=(_KV, _D_H, _WINDOW),
    ),
    "deepseek_v2": Family(experts="deepseek", latent=True, needs=("q_lora_rank",)),
    "deepseek_v3": Family(experts="deepseek", latent=True, needs=("q_lora_rank",)),
}

# Families whose cache we can count, but not their weights.
_CACHES = {
    "biogpt bloom codegen gptj gpt_neox_japanese opt persimmon": Family(),
    "aria_text granitemoeshared hyperclovax jais2": Family(),
    "mpt": Family(restate=dialects.mpt),
    "dbrx": Family(restate=dialects.mpt, needs=("attn_config",)),
    "apertus arcee bitnet cohere ernie4_5_moe exaone flex_olmo granitemoe nanochat "
    "nemotron olmo olmoe phi stablelm glm4_moe glm4v_text glm4v_moe_text "
    "qwen3_vl_moe_text": Family(needs=(_KV,)),
    "ernie4_5 glm glm4 helium internlm3 hunyuan_v1_dense hunyuan_v1_moe hy_v3 "
    "minimax_m2 molmo2_text qwen3_vl_text sarvam_moe seed_oss solar_open": Family(
        needs=(_KV, _D_H)
    ),
    # With a window in some layers or all.
    "phimoe phi4_multimodal": Family(slides=_every_layer, needs=(_KV,)),
    "qwen2_moe smollm3": Family(defaults=_QWEN, needs=(_KV,)),
    "qwen2_vl_text qwen2_5_vl_text": Family(
        slides=_late_layers, defaults=_QWEN | {"max_window_layers": 80}, needs=(_KV,)
    ),
    "cohere2 exaone4 exaone_moe olmo3": Family(**_THREE_IN_FOUR, needs=(_KV, _WINDOW)),
    "gpt_neo": Family(restate=dialects.gpt_neo, needs=("attention_layers",)),
    "granite_swa": Family(needs=(_KV, _WINDOW)),
    "ministral ministral3": Family(slides=_every_layer, needs=(_KV, _D_H, _WINDOW)),
    "vaultgemma": Family(slides=_even_layers, needs=(_KV, _D_H, _WINDOW)),
    "afmoe cohere2_moe cwm mellum muse_glimmer_text": Family(
        needs=(_KV, _D_H, _WINDOW)
    ),
    "gemma3n_text": Family(needs=(_KV, _D_H, _WINDOW, "num_kv_shared_layers")),
    "gemma4_text gemma4_unified_text": Family(
        restate=dialects.gemma4, needs=(_KV, _D_H, _WINDOW)
    ),
    "llama4_text": Family(
        restate=dialects.llama4, needs=(_KV, _D_H, "attention_chunk_size")
    ),
    # With latent attention.
    "glm4_moe_lite minicpm3 mistral4 youtu": Family(latent=True),
    "deepseek_v32 glm_moe_dsa": Family(latent=True, restate=dialects.sparse),
    # With layers that keep a state of a fixed size.
    "qwen3_5_text qwen3_5_moe_text": Family(**_DELTA_NET),
    "olmo_hybrid": Family(state=states.delta_net),
    "kimi_linear": Family(
        latent=True, restate=dialects.kimi_linear, state=states.kimi_delta
    ),
    "minimax": Family(state=states.lightning, needs=(_KV,)),
    "jamba": Family(restate=dialects.jamba, state=states.mamba, needs=(_KV,)),
    "bamba": Family(restate=dialects.bamba, state=states.mamba2, needs=(_KV,)),
    "granitemoehybrid": Family(state=states.mamba2),
    "falcon_h1": Family(
        restate=dialects.falcon_h1, state=states.mamba2, needs=(_KV, "mamba_d_ssm")
    ),
    "nemotron_h": Family(
        restate=dialects.nemotron_h, state=states.mamba2, needs=(_KV, _D_H)
    ),
    "lfm2": Family(restate=dialects.lfm2, state=states.convolution, needs=(_KV,)),
    "lfm2_moe": Family(state=states.convolution, needs=(_KV,)),
}
CACHE_ONLY = {
    name: family for names, family in _CACHES.items() for name in names.split()
}

# Types that transformers reads as another.
SAME_AS = {
    "kimi_k2": "deepseek_v3",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
}

# A nested config may be saved without the sizes that equal its class's defaults, as
# those of LLaVA, PaliGemma and Gemma 3 were.
_LLAMA = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
_GEMMA = {"num_hidden_layers": 26, "hidden_size": 2304, "num_attention_heads": 8}
_GEMMA |= {_KV: 4, _D_H: 256, _WINDOW: 4096}
NESTED_DEFAULTS: dict[str, Settings] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {_KV: 8},
    "gemma": {_D_H: 256},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
}
