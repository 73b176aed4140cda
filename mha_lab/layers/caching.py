"""What a layer does around `KVCache.update`: claim the cache, note padding, undo."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from mha_lab import _checks
from mha_lab._checks import value_checks
from mha_lab._checks.mask_input import MaskLike, read_key_mask
from mha_lab._torch import tracing
from mha_lab.cache import KVCache

Forward = TypeVar("Forward", bound=Callable[..., Any])
CALLER = 7  # the stack level of whoever called the layer, seen from a warning here
STATE = "_stores", "_filled", "_key_mask", "_owner", "_link", "_linked_at"
_layer_ids = itertools.count(1)


def new_layer_id() -> Tensor:
    """A tensor, so that torch.compile needs no graph of its own for each layer."""
    return torch.tensor(next(_layer_ids), device="cpu")


def key_mask_of(key: Tensor, given: MaskLike, cache: KVCache | None) -> Tensor | None:
    """Bools [B,S] for the cached and the new tokens: as given, or as remembered."""
    B, S = key.shape[0], key.shape[1] + (0 if cache is None else cache.length)
    if given is not None:
        return read_key_mask(given, B, S, key.device).expand(B, S)
    held = None if cache is None else cache._key_mask_for(S)
    return held if held is None or held.shape[0] == B else None  # `update` checks B


def append(
    cache: KVCache, k: Tensor, v: Tensor, key_mask: Tensor | None, layer_id: Tensor
) -> tuple[Tensor, Tensor]:
    """`cache.update(k, v)`, for the layer that the cache belongs to."""
    eager = tracing.has_values(v)
    if not eager or int(cache._owner) != int(layer_id):
        owner = torch.where(cache._owner == 0, layer_id, cache._owner)
        cache._owner = _check_owner(owner, layer_id)
        v = v + (cache._owner - layer_id)  # 0, but now no compiler can drop the check
    keys, values = cache.update(k, v)
    if key_mask is None or (tracing.is_cheap_to_read(key_mask) and key_mask.all()):
        cache._key_mask = None  # so that later steps need no mask
    else:
        cache._key_mask = key_mask.clone(memory_format=torch.contiguous_format)
    if eager:
        _warn_if_repeated(values, T=v.shape[2])
    return keys, values


_check_owner = value_checks.define(
    "owner",
    lambda owner, layer_id: owner == layer_id,
    "This KVCache belongs to another layer, whose keys and values it holds. Give each "
    "layer its own: caches = [KVCache() for _ in layers]. To hand it to a copy of that "
    "layer, pass copy.copy(cache). To start again, call cache.reset().",
    extra=", Tensor layer_id",
)


def undo_on_error(forward: Forward) -> Forward:
    """Make a call that fails, or is interrupted, leave its `cache=` as it was."""

    @functools.wraps(forward)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if not isinstance(cache, KVCache):
            return forward(*args, **kwargs)
        before = [getattr(cache, name) for name in STATE]
        try:
            return forward(*args, **kwargs)
        except BaseException:
            for name, value in zip(STATE, before, strict=True):
                setattr(cache, name, value)
            raise

    return cast(Forward, guarded)


def _warn_if_repeated(values: Tensor, T: int) -> None:
    """A text may really repeat itself, so this is no error.

    Values carry no position, so tokens that come again give the same ones.
    """
    earlier = values.shape[2] - T
    if T == 1 or not 0 < earlier <= T or not values.numel():
        return
    first, again = values[:, :, :earlier].float(), values[:, :, earlier : 2 * earlier]
    # One token may well come again, as padding and separators do.
    if _close(first, again) and not _close(first, first[:, :, :1]):
        _checks.warn(
            f"This call starts with the {earlier} token(s) that the KVCache already "
            "holds, so it now holds them twice. Pass only the new tokens, "
            "x[:, cache.length:], or call cache.reset() to start again.",
            stacklevel=CALLER,
        )


def _close(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() <= 0.01 * a.norm())  # equal, up to rounding
