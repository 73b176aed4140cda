"""Read a Hugging Face config into a `Model`, or refuse it by name."""

from typing import Any

from mha_lab.costs.dialects import OLD_NAMES
from mha_lab.costs.families import (
    CACHE_ONLY,
    FAMILIES,
    NESTED_DEFAULTS,
    SAME_AS,
    Family,
)
from mha_lab.costs.layouts import read_layout
from mha_lab.costs.model import Model
from mha_lab.costs.settings import (
    ALIASES,
    Settings,
    count,
    flag,
    lacks,
    listed,
    nested,
    size,
)

# Where a model of several parts keeps the config of its language model.
PARTS = ("text_config", "llm_config", "language_config")
# A config that switches on one of these does something that we never count.
REFUSED = {
    "is_encoder_decoder": "an encoder-decoder",
    "add_cross_attention": "cross-attention",
    "use_bidirectional_attention": "attention that is not causal",
    "pruned_heads": "attention with some heads removed",
    # DeepSeek-V4's, in its own files and as transformers restates them.
    "compress_ratios": "a cache that compresses several tokens into one entry",
    "compress_rates": "a cache that compresses several tokens into one entry",
}
# Only these families' dialects read these keys. Another might mean something else.
READ_ONLY_IN = {
    "attention_chunk_size": "Llama 4",
    "per_layer_config": "Gemma 4, and only if its global layers are all alike",
    "index_topk": "DeepSeek-V3.2 and GLM-5",
}
# With no model_type to say what the rest would mean, these are all that may appear.
PLAIN = {"num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"}
PLAIN |= {"num_key_value_heads", "multi_query", "max_position_embeddings"}
PLAIN |= {"intermediate_size", "vocab_size", "tie_word_embeddings"}
BY_HAND = "You can give its sizes yourself, with costs.Model(...)."


def read_config(given: Settings) -> Model:
    config, whole = _language_model(given)
    for key, others in ALIASES.items():
        for other in others:
            if (value := config.pop(other, None)) is not None:
                config[key] = value
    name, family = _family(config)
    kinds = listed(config, "layer_types", str)
    config["layer_types"] = [OLD_NAMES.get(kind, kind) for kind in kinds]
    config = {**family.defaults, **config}
    if family.restate:
        config |= family.restate(config)
    _refuse_features(config)
    for key, families in READ_ONLY_IN.items():
        if config.get(key):
            raise ValueError(
                f"Cannot count {key} in model_type {name!r}. It is counted in "
                f"{families}. {BY_HAND}"
            )

    sizes = _latent(config) if family.latent else _heads(config, name)
    sizes["num_layers"] = size(config, "num_hidden_layers")
    sizes["d_model"] = size(config, "hidden_size")
    sizes["num_heads"] = size(config, "num_attention_heads")
    if config.get("max_position_embeddings") is not None:
        sizes["max_context"] = size(config, "max_position_embeddings")
    sizes |= read_layout(config, family)
    if name in FAMILIES and whole:  # a count would leave out the other parts
        sizes |= _mlp_and_tables(config, family, name) | _experts(config, family)
        sizes["vector_parameters"] = _vectors(config, family, Model(**sizes))
        if name == "qwen3_next":
            sizes |= _delta_nets_and_gates(config, Model(**sizes))
    return Model(**sizes, family=name)


def _language_model(given: Settings) -> tuple[dict[str, Any], bool]:
    """A copy of the language model's config, and whether that is the whole model."""
    for key in PARTS:
        if inner := nested(given, key):
            _refuse_features({"is_encoder_decoder": given.get("is_encoder_decoder")})
            name = inner.get("model_type") or f"{given.get('model_type')}_text"
            if not (inner.get("model_type") or name in FAMILIES | CACHE_ONLY):
                raise ValueError(
                    f"The config's {key} has no model_type, which says what its sizes "
                    "mean. Add it, or load the config with transformers.AutoConfig."
                )
            config = {**NESTED_DEFAULTS.get(name, {}), **inner, "model_type": name}
            if given.get("model_type") == "paligemma":  # only its prompt looks ahead
                config["use_bidirectional_attention"] = None
            return config, False
    return dict(given), True


def _refuse_features(config: Settings) -> None:
    for key, feature in REFUSED.items():
        value = config.get(key)
        if isinstance(value, str) and value.lower() in ("true", "false"):
            flag(config, key)  # the fault is the quotes, and not the feature
        if value:
            raise ValueError(f"Cannot count a config with {key}: that is {feature}.")


def _family(config: Settings) -> tuple[str | None, Family]:
    name = config.get("model_type") or None
    if name is None:
        if unknown := sorted(map(str, config.keys() - PLAIN)):
            raise ValueError(
                f"The config has no model_type, which says what {unknown} mean. "
                f"Add it. {BY_HAND}"
            )
        return None, Family()
    name = SAME_AS.get(str(name), str(name))
    family = FAMILIES.get(name) or CACHE_ONLY.get(name)
    if family is None:
        _refuse_features(config)  # the more telling reason, if there is one
        raise ValueError(
            f"Cannot count model_type {name!r}: it is not among the decoders whose "
            f"cache is known. {BY_HAND}"
        )
    for key in family.needs:
        if key not in config:
            raise lacks(key)
    return name, family


def _heads(config: Settings, name: str | None) -> dict[str, Any]:
    H = size(config, "num_attention_heads")
    multi_query = name in (None, "falcon", "gpt_bigcode") and flag(
        config, "multi_query"
    )
    if not flag(config, "new_decoder_architecture") and multi_query:
        H_kv = 1  # Falcon-7B's config also says num_kv_heads=71, which nothing reads
    elif name == "gpt_bigcode":
        H_kv = H
    else:
        key = "num_kv_heads" if name == "falcon" else "num_key_value_heads"
        H_kv = size(config, key, default=H)
    if config.get("head_dim") is not None:
        return {"num_kv_heads": H_kv, "d_h": size(config, "head_dim")}
    d_h, left_over = divmod(size(config, "hidden_size"), H)
    if left_over:
        raise ValueError(
            f"The config gives no head_dim, and num_attention_heads={H} does not "
            f"divide hidden_size={config['hidden_size']}. Add head_dim."
        )
    return {"num_kv_heads": H_kv, "d_h": d_h}


def _latent(config: Settings) -> dict[str, Any]:
    return {
        "num_kv_heads": size(config, "num_attention_heads"),
        "d_h": size(config, "qk_nope_head_dim"),
        "d_v": size(config, "v_head_dim"),
        "d_rope": size(config, "qk_rope_head_dim"),
        "kv_latent": size(config, "kv_lora_rank"),
        "q_latent": count(config, "q_lora_rank", 0) or None,
    }


def _mlp_and_tables(config: Settings, family: Family, name: str) -> dict[str, Any]:
    fourfold = name in ("gpt2", "gpt_bigcode", "falcon")
    d_ff = 4 * config["hidden_size"] if fourfold else None
    table = family.learned_positions
    return {
        "d_ff": size(config, "intermediate_size", default=d_ff),
        "vocab_size": size(config, "vocab_size"),
        "gated": family.gated,
        "tied": flag(
            {"tie_word_embeddings": family.tied, **config}, "tie_word_embeddings"
        ),
        "learned_positions": size(config, "max_position_embeddings") if table else 0,
    }


def _experts(config: Settings, family: Family) -> dict[str, Any]:
    if family.experts is None:
        return {}
    layers = config["num_hidden_layers"]
    d_expert = (
        "intermediate_size" if family.experts == "mixtral" else "moe_intermediate_size"
    )
    sizes = {
        "num_experts": size(config, "num_local_experts"),
        "active_experts": size(config, "num_experts_per_tok"),
        "d_expert": size(config, d_expert),
        "expert_bias": family.mlp_bias is True,
    }
    if family.experts == "qwen":
        step = size(config, "decoder_sparse_step")
        named = listed(config, "mlp_only_layers", int)
        dense = [i for i in range(layers) if (i + 1) % step or i in named]
        sizes["dense_layers"] = len(dense)
    if family.experts == "deepseek":
        for key in ("attention_bias", "mlp_bias"):
            if flag(config, key):
                raise ValueError(f"Cannot count DeepSeek with {key}=True.")
        if (step := config.get("moe_layer_freq", 1)) != 1:
            raise ValueError(f"Cannot count DeepSeek with moe_layer_freq={step!r}.")
        sizes["dense_layers"] = min(count(config, "first_k_dense_replace"), layers)
        sizes["d_shared"] = count(config, "n_shared_experts") * sizes["d_expert"]
    return sizes


def _vectors(config: Settings, family: Family, m: Model) -> int:
    """Count the biases and norm gains, which are in no matmul."""

    def has(bias: bool | str) -> bool:
        return flag(config, bias) if isinstance(bias, str) else bias

    norms = family.norms
    if config["model_type"] == "falcon" and flag(config, "parallel_attn"):
        # Attention and the MLP sit side by side, and the older Falcons' share a norm.
        usual = 2 if flag(config, "new_decoder_architecture") else 1
        norms = count(config, "num_ln_in_parallel_attn", 0) or usual
    norm = m.d_model * (2 if family.norm_bias else 1)
    q, k = m.num_heads * m.d_h, m.num_kv_heads * m.d_h

    attention = (m.kv_latent or 0) + (m.q_latent or 0)  # latents have norms
    attention += {None: 0, "head": 2 * m.d_h, "all": q + k}[family.qk_norm]
    attention += has(family.qkv_bias) * (q + 2 * k) + has(family.out_bias) * m.d_model
    attention += family.sinks * m.num_heads
    layer = norms * norm
    if m.num_experts:
        layer += m.expert_bias * m.num_experts  # the router's
    elif has(family.mlp_bias):
        layer += (2 if m.gated else 1) * (m.d_ff or 0) + m.d_model
    return (m.num_layers - m.uncached_layers) * attention + m.num_layers * layer + norm


def _delta_nets_and_gates(config: Settings, m: Model) -> dict[str, Any]:
    """What Qwen3-Next adds to Qwen3's mixture of experts."""
    H_k, H_v = (size(config, f"linear_num_{x}_heads") for x in ("key", "value"))
    d_h, d_v = (size(config, f"linear_{x}_head_dim") for x in ("key", "value"))
    # q and k; v, its gate and the output; and each head's decay and step size.
    delta_net = m.d_model * (2 * H_k * d_h + 3 * H_v * d_v + 2 * H_v)
    gates = (m.num_layers - m.uncached_layers) * m.num_heads * m.d_h  # on attention
    vectors = (
        m.uncached_layers * (2 * H_v + d_v) + flag(config, "attention_bias") * gates
    )
    gates += m.num_layers - m.dense_layers  # and one on each shared expert
    kernels = m.conv_state  # a convolution has one weight for each input that it holds
    return {
        "d_shared": size(config, "shared_expert_intermediate_size"),
        "other_weights": m.uncached_layers * delta_net + kernels + m.d_model * gates,
        "vector_parameters": m.vector_parameters + vectors,
    }
