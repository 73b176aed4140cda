"""Families with keys of their own. Each function restates them in the usual keys."""

from mha_lab.costs.settings import Settings, count, flag, lacks, listed, nested, size

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
INDEXED = "indexed_attention"
# Files keep the names that they were saved with, and transformers renames on loading.
OLD_NAMES = {"attention": FULL, "mamba": LINEAR, "deepseek_sparse_attention": INDEXED}


def qwen3_next(config: Settings) -> Settings:
    step = size(config, "full_attention_interval", default=4)
    return _layers(config, [(i + 1) % step == 0 for i in _each(config)], LINEAR)


def jamba(config: Settings) -> Settings:
    step, first = size(config, "attn_layer_period"), count(config, "attn_layer_offset")
    return _layers(config, [i % step == first for i in _each(config)], LINEAR)


def bamba(config: Settings) -> Settings:
    full = listed(config, "attn_layer_indices", int)
    return _layers(config, [i in full for i in _each(config)], LINEAR)


def lfm2(config: Settings) -> Settings:
    every = config.get("full_attn_idxs") is None
    full = listed(config, "full_attn_idxs", int)
    return _layers(config, [every or i in full for i in _each(config)], "conv")


def falcon_h1(config: Settings) -> Settings:
    """Every layer runs attention and Mamba side by side."""
    return {"layer_types": ["hybrid" for _ in _each(config)]}


def kimi_linear(config: Settings) -> Settings:
    if not (linear := nested(config, "linear_attn_config")):
        return {}
    full = listed(linear, "full_attn_layers", int)  # counted from 1
    return {
        **_layers(config, [i + 1 in full for i in _each(config)], LINEAR),
        "linear_num_heads": size(linear, "num_heads"),
        "linear_head_dim": size(linear, "head_dim"),
        "linear_conv_kernel_dim": size(linear, "short_conv_kernel_size"),
    }


def nemotron_h(config: Settings) -> Settings:
    """A layer here is Mamba, attention or an MLP, where a block would hold two."""
    letters = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
    pattern = config.get("hybrid_override_pattern") or ""
    kinds = listed(config, "layer_types", str) or [letters.get(x, x) for x in pattern]
    if not kinds:
        raise lacks("layer_types")
    return {
        "layer_types": kinds,
        "num_hidden_layers": len(kinds),
        "mamba_d_ssm": size(config, "mamba_num_heads") * size(config, "mamba_head_dim"),
        "mamba_d_state": size(config, "ssm_state_size"),
        "mamba_n_groups": config.get("mamba_n_groups") or size(config, "n_groups"),
        "mamba_d_conv": config.get("mamba_d_conv") or size(config, "conv_kernel"),
    }


def llama4(config: Settings) -> Settings:
    """A layer with RoPE attends within a chunk, so its cache is that of a window."""
    chunk = config["attention_chunk_size"] and size(config, "attention_chunk_size")
    step = size(config, "no_rope_layer_interval", default=4)
    rotates = listed(config, "no_rope_layers", int)  # despite its name, 1 means RoPE
    rotates = rotates or [(i + 1) % step for i in _each(config)]
    return {
        **_layers(config, [not (chunk and x) for x in rotates], "chunked_attention"),
        "sliding_window": chunk,
        "attention_chunk_size": None,
    }


def gemma4(config: Settings) -> Settings:
    """Its global layers have larger heads, and may have fewer of them."""
    kinds = _layers(config, [(i + 1) % 6 == 0 for i in _each(config)], SLIDING)
    kinds = {"layer_types": [*kinds["layer_types"][:-1], FULL]}
    if "per_layer_config" in config:
        changes = {int(i): x for i, x in nested(config, "per_layer_config").items()}
        full = [i for i, kind in enumerate(kinds["layer_types"]) if kind == FULL]
        own = changes.get(full[0], {})
        if changes != dict.fromkeys(full if own else (), own):
            return {}  # so per_layer_config stays, and is refused
    else:
        own = {"head_dim": size(config, "global_head_dim", default=512)}
        if flag(config, "attention_k_eq_v"):
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    H_kv = size(own, "num_key_value_heads", size(config, "num_key_value_heads"))
    d_h = size(own, "head_dim", size(config, "head_dim"))
    sees_images = config.get("use_bidirectional_attention") == "vision"
    return {
        **kinds,
        **({"use_bidirectional_attention": None} if sees_images else {}),
        "global_kv_dim": H_kv * d_h,
        "per_layer_config": None,
    }


def sparse(config: Settings) -> Settings:
    """Sparse attention caches every token, and a key for each layer's indexer too."""
    pattern = config.get("indexer_types") or config.get("index_topk_pattern")
    if pattern:  # a layer that is not "full" reuses the choice of the one before
        indexers = sum(kind in ("full", "F") for kind in pattern)
    else:
        step = size(config, "index_topk_freq", default=1)
        first = count(config, "index_skip_topk_offset", default=2)
        indexers = sum(max(i - first + 1, 0) % step == 0 for i in _each(config))
    kinds = listed(config, "layer_types", str)
    return {
        "layer_types": [FULL if x == INDEXED else x for x in kinds],
        "index_dim": indexers * size(config, "index_head_dim"),
        "index_topk": None,
    }


def mpt(config: Settings) -> Settings:
    """MPT, and DBRX after it."""
    inner = nested(config, "attn_config")
    multi_query = inner.get("attn_type") == "multiquery_attention"
    return {"num_key_value_heads": 1 if multi_query else inner.get("kv_n_heads")}


def gpt_neo(config: Settings) -> Settings:
    kinds = listed(config, "attention_layers", str)
    return {
        **_layers(config, [kind == "global" for kind in kinds], SLIDING),
        "sliding_window": size(config, "window_size"),
    }


def _each(config: Settings) -> range:
    return range(size(config, "num_hidden_layers"))


def _layers(config: Settings, full: list[bool], other: str) -> Settings:
    """The config's own `layer_types`, or else those that `full` spells out."""
    kinds = [FULL if x else other for x in full]
    return {"layer_types": listed(config, "layer_types", str) or kinds}
