"""Read what a user passes to a `KVCache`, or say what is wrong."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from mha_lab import _checks
from mha_lab._checks import value_checks
from mha_lab._torch import tracing
from mha_lab._torch.internals import in_backward


def check_update(
    k: Tensor, v: Tensor, stores: tuple[Tensor, ...], length: int, max_len: int | None
) -> None:
    if tracing.is_recording():
        raise NotImplementedError(
            "torch.export and torch.jit.trace cannot record a KVCache: the graph would "
            "keep today's length for ever. Use torch.compile, or pass the past keys "
            "and values as tensors, join the new ones on, and call attention()."
        )
    if not tracing.is_tracing() and in_backward():
        raise NotImplementedError(
            "A KVCache cannot be written during backward(): activation checkpointing "
            "runs the layer again, and would append its tokens twice. Leave out the "
            "cache or the checkpoint."
        )
    _checks.keys_and_values(k, v)
    if tracing.is_transformed(k) and torch.func.debug_unwrap(k).ndim > k.ndim:
        raise NotImplementedError(
            "A KVCache cannot be written under vmap. Pass the whole batch in one call."
        )
    if k.ndim != 4:
        raise ValueError(
            f"The cache takes k and v as [B,H_kv,T,d], got {list(k.shape)}. "
            "Split the heads first; one head is k[:, None]."
        )
    for name, new, store in zip("kv", (k, v), stores, strict=False):
        if _layout(new) != _layout(store):
            held, got = (LAYOUT.format(*_layout(x)) for x in (store, new))
            raise ValueError(
                f"The cache holds {name} as {held}, but got {got}. Give each layer its "
                "own cache, and call reset() before a new batch, or reorder() to "
                "repeat or drop its rows."
            )
    if max_len is not None and length + k.shape[2] > max_len:
        raise ValueError(
            f"The cache holds {length} tokens and {k.shape[2]} more would pass "
            f"max_len={max_len}. Use a larger max_len, or None to let it grow."
        )


LAYOUT = "B={}, H_kv={}, d={}, {} on {}"


def _layout(x: Tensor) -> tuple[Any, ...]:
    """Everything about [B,H_kv,T,d] that must stay the same from step to step."""
    return x.shape[0], x.shape[1], x.shape[3], x.dtype, x.device


def read_length(length: Any, held: int) -> int:
    """`crop`'s argument. A count of accepted tokens often arrives as a tensor."""
    if isinstance(length, Tensor) and length.numel() == 1:
        length = length.item()
    if isinstance(length, bool) or not isinstance(length, Integral):
        raise TypeError(
            f"length must be one whole number, got {length!r}. The rows of a batch "
            "share a length: keep the longest, and hide the rest with key_mask=."
        )
    if not 0 <= int(length) <= held:
        raise ValueError(
            f"length is how many tokens to keep, from 0 to the {held} that the cache "
            f"holds, got {length}. To drop the last n, pass cache.length - n."
        )
    return int(length)


def read_index(given: Any, keys: Tensor) -> Tensor:
    """`reorder`'s argument, as int64 on the cache's device."""
    index, B = _checks.tensor_like(given, "index"), keys.shape[0]
    if index.dtype == torch.bool:
        raise TypeError(
            "index must hold row numbers, got bools. To keep the rows that are True, "
            "pass torch.as_tensor(index).nonzero()[:, 0]."
        )
    if index.numel() and (index.is_floating_point() or index.is_complex()):
        raise TypeError(
            f"index must hold row numbers, got {index.dtype}. If it comes from a "
            "division, use // rather than /."
        )
    if index.ndim != 1:
        raise ValueError(
            f"index must have one axis, with a row number for each new row, got "
            f"{list(index.shape)}. Number the rows across the whole batch, as "
            "sequence * beams + beam, and pass torch.as_tensor(index).flatten()."
        )
    index = index.to(keys.device, torch.int64)
    is_new = keys.shape[1] == 0  # it has no rows yet, and so nothing to reorder
    return index if is_new else _check_rows(index, B)


def _explain_rows(index: Tensor, B: int) -> str:
    outside = index[(index < 0) | (index >= B)]
    return f"index holds {outside[0]}, but the cache's rows are 0 to {B - 1}. {BEAMS}"


BEAMS = "For a place in flattened [beams,vocabulary] scores, pass index // vocabulary."
_check_rows = value_checks.define(
    "rows",
    lambda index, B: ((index >= 0) & (index < B)).all(),
    f"index must hold the cache's row numbers, from 0 to B - 1. {BEAMS}",
    _explain_rows,
    extra=", SymInt B",
)
