"""Count a model's parameters, cache bytes and FLOPs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from mha_lab import _checks
from mha_lab.costs.configs import read_config
from mha_lab.costs.families import FAMILIES
from mha_lab.costs.model import Model
from mha_lab.costs.presets import MODELS
from mha_lab.costs.roofline import GPU, Cost, read_gpu

ModelLike = Any  # a preset's name, a Model, or a Hugging Face config or its dict

# Not dtype.itemsize: that is 1 for the types narrower than a byte.
BITS = {torch.float64: 64, torch.float32: 32, torch.float16: 16, torch.bfloat16: 16}
BITS |= {torch.float8_e4m3fn: 8, torch.float8_e5m2: 8, torch.int8: 8}
BITS[torch.int4] = 4  # type: ignore[attr-defined]


def describe(model: ModelLike) -> Model:
    """The sizes of a preset, or of a Hugging Face config as an object or a dict.

    A config's own dtype and quantization are not read: pass `dtype` when you count.
    For a model of several parts, such as a vision-language model, you get the language
    model's cache. Its weights are not counted, since the other parts would be missing.

    Raises:
        ValueError: The config has a family or a feature that cannot be counted, or
            lacks a size. The message names it.
        TypeError: A size or a flag is something else, such as the string `"false"`.
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, str):
        if model not in MODELS:
            raise ValueError(
                f"There is no model preset {model!r}. Choose from {list(MODELS)}, or "
                "pass a config, such as transformers.AutoConfig.from_pretrained(name)."
            )
        return MODELS[model]
    if isinstance(model, Mapping):
        return read_config(model)
    if hasattr(model, "to_dict"):
        return read_config(model.to_dict())
    raise TypeError(
        f"model must be a preset's name, a Model, or a Hugging Face config or its "
        f"dict, got {type(model).__name__}. For a loaded model, pass its .config."
    )


def kv_bytes_per_token(model: ModelLike, dtype: torch.dtype = torch.float16) -> int:
    """The bytes that one token adds to the KV cache, over all layers.

    That is `2 · layers · H_kv · d_h` numbers, or with latent attention one latent
    and one RoPE key per layer. A linear-attention layer adds nothing. For its fixed
    state, and for a window's effect, see `kv_bytes`.
    """
    return to_bytes(_cached(describe(model), 1), dtype)


def kv_bytes(
    model: ModelLike,
    context: int,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.float16,
) -> int:
    """The KV cache's size for `batch` sequences of `context` tokens each.

    A layer with a window keeps only that many tokens. A layer with linear attention
    or Mamba keeps a state of a fixed size instead. That is included, once a sequence
    and at `dtype`, though an implementation may hold it in float32.
    """
    m = describe(model)
    context = _checks.positive_int("context", context)
    batch = _checks.positive_int("batch", batch)
    return batch * to_bytes(_cached(m, context) + m.state + m.conv_state, dtype)


def parameters(model: ModelLike, *, active: bool = False) -> int:
    """The number of parameters, with tied embeddings counted once.

    Args:
        model: A preset's name, a `Model` or a Hugging Face config.
        active: Count only the experts that one token visits.
    """
    m = describe(model)
    w = _weights(m)
    experts = m.active_experts if _checks.flag("active", active) else m.num_experts
    shared = w.blocks + w.output + w.looked_up + m.vector_parameters
    return shared + experts * (w.expert + w.expert_biases)


def prefill(
    model: ModelLike,
    context: int,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.float16,
    cache_dtype: torch.dtype | None = None,
) -> Cost:
    """The cost of running prompts in one pass, with logits for each last token.

    Args:
        model: A preset's name, a `Model` or a Hugging Face config.
        context: The tokens in each prompt, `T`.
        batch: The number of prompts, `B`.
        dtype: How the weights are stored, from `torch.float64` down to `torch.int4`.
            A quantized model's scales are not counted.
        cache_dtype: How the KV cache is stored, if not as `dtype`.
    """
    m, T = describe(model), _checks.positive_int("context", context)
    # Query i sees min(i, span) keys: a triangle, and then a band.
    pairs = sum(
        layers * (span * (span + 1) // 2 + (T - span) * span)
        for layers, span in _spans(m, T)
    )
    dims = m.d_h + m.d_rope + (m.d_v or m.d_h)  # of a key and a value
    return _cost(m, batch, T, T, pairs * dims, dtype, cache_dtype)


def decode(
    model: ModelLike,
    context: int,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.float16,
    cache_dtype: torch.dtype | None = None,
) -> Cost:
    """The cost of one step that gives each of `batch` sequences its next token.

    `context` is `S`: the cached tokens and the new one. The rest is as for
    `prefill`. Latent attention is counted in its absorbed form, and linear attention
    as three products a token with its state, as in DeltaNet's recurrence.
    """
    m, S = describe(model), _checks.positive_int("context", context)
    pairs = sum(layers * span for layers, span in _spans(m, S))
    # Absorbed, the latent serves as both key and value.
    d_h, d_v = m.kv_latent or m.d_h, m.kv_latent or m.d_v or m.d_h
    return _cost(m, batch, 1, S, pairs * (d_h + m.d_rope + d_v), dtype, cache_dtype)


def max_batch(
    model: ModelLike,
    context: int,
    gpu: GPU | str,
    *,
    dtype: torch.dtype = torch.float16,
    cache_dtype: torch.dtype | None = None,
) -> int:
    """How many sequences' KV caches fit beside the weights; 0 if none does.

    It leaves no room for activations, so a real server may fit fewer.
    """
    free = read_gpu(gpu).memory - to_bytes(parameters(model), dtype)
    each = kv_bytes(model, context, dtype=dtype if cache_dtype is None else cache_dtype)
    return max(0, int(free // each))


def to_bytes(numbers: int, dtype: torch.dtype) -> int:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"Expected a dtype such as torch.float16, got {dtype!r}.")
    if dtype not in BITS:
        raise ValueError(f"Cannot count {dtype}. Choose from {list(BITS)}.")
    return (numbers * BITS[dtype] + 7) // 8


def _cached(m: Model, context: int) -> int:
    """The numbers in one sequence's keys and values."""
    if m.kv_latent:
        slot = m.kv_latent + m.d_rope
    else:
        slot = m.num_kv_heads * (m.d_h + (m.d_v or m.d_h))
    global_slot = 2 * m.global_kv_dim if m.global_kv_dim else slot
    full, local = (layers * span for layers, span in _spans(m, context))
    return full * global_slot + local * slot + context * m.index_dim


def _spans(m: Model, context: int) -> list[tuple[int, int]]:
    """(layers, keys that their last query sees), for each of the two kinds of layer."""
    windowed = m.num_layers - m.global_layers - m.uncached_layers
    return [(m.global_layers, context), (windowed, min(context, m.window or context))]


class _Weights(NamedTuple):
    """Parameters, sorted by how often a pass uses them. Each is over all layers."""

    blocks: int  # the matrices that every token meets
    expert: int  # the matrices of one routed expert
    expert_biases: int
    output: int  # the matrix that makes logits
    looked_up: int  # tables of which a token needs only one row


def _weights(m: Model) -> _Weights:
    if m.d_ff is None or m.vocab_size is None:
        which = f"model_type {m.family!r}" if m.family else "this model"
        if m.family in FAMILIES:
            raise ValueError(
                f"Only the cache can be counted for {which} inside a model of several "
                "parts, since the others' weights are not known. For the language "
                "model alone, pass AutoConfig.from_pretrained(name).get_text_config()."
            )
        raise ValueError(
            f"Only the cache can be counted for {which}, since the layout of its "
            f"weights is not known. It is known for {', '.join(FAMILIES)}. For any "
            "other, give costs.Model(...) a d_ff and a vocab_size."
        )
    if m.global_kv_dim or m.index_dim or (m.uncached_layers and not m.other_weights):
        raise ValueError(
            "Only the cache can be counted for a model with global_kv_dim or "
            "index_dim, or with uncached_layers whose other_weights are not given."
        )
    d, H, d_v = m.d_model, m.num_heads, m.d_v or m.d_h
    d_q = H * (m.d_h + m.d_rope)
    w_q = m.q_latent * (d + d_q) if m.q_latent else d * d_q
    if m.kv_latent:  # down to the latent and the RoPE key, then up to every head
        w_kv = d * (m.kv_latent + m.d_rope) + m.kv_latent * H * (m.d_h + d_v)
    else:
        w_kv = d * m.num_kv_heads * (m.d_h + d_v)
    w_o = H * d_v * d

    inward = 2 if m.gated else 1  # matrices into an MLP; one more leads out
    per_unit = (inward + 1) * d  # weights for each unit of an MLP's hidden dimension
    sparse = m.num_layers - m.dense_layers if m.num_experts else 0
    mlps = per_unit * ((m.num_layers - sparse) * m.d_ff + sparse * m.d_shared)
    routers = sparse * d * m.num_experts
    attention = (m.num_layers - m.uncached_layers) * (w_q + w_kv + w_o)
    return _Weights(
        blocks=attention + m.other_weights + mlps + routers,
        expert=sparse * per_unit * m.d_expert,
        expert_biases=sparse * (inward * m.d_expert + d) if m.expert_bias else 0,
        output=d * m.vocab_size,
        looked_up=d * (m.learned_positions + (0 if m.tied else m.vocab_size)),
    )


def _cost(
    m: Model,
    batch: int,
    T: int,
    S: int,
    products: int,
    dtype: torch.dtype,
    cache_dtype: torch.dtype | None,
) -> Cost:
    """T new tokens per sequence, whose attention multiplies `products` times a head."""
    B, w = _checks.positive_int("batch", batch), _weights(m)
    read = w.blocks + w.output + m.vector_parameters
    if m.num_experts:
        # An expert is read unless every token in the pass goes elsewhere.
        unvisited = (1 - m.active_experts / m.num_experts) ** (B * T)
        read += round(m.num_experts * (1 - unvisited) * (w.expert + w.expert_biases))
    per_token = w.blocks + m.active_experts * w.expert
    cache_dtype = dtype if cache_dtype is None else cache_dtype
    return Cost(
        tokens=B * T,
        weight_flops=2 * B * (T * per_token + w.output),
        attention_flops=2 * B * (m.num_heads * products + 3 * T * m.state),
        weight_bytes=to_bytes(read, dtype),
        cache_bytes=kv_bytes(m, S, batch=B, dtype=cache_dtype),
    )
