"""Keep what padding holds out of every result.

A mask gives a hidden key a weight of 0, but 0 × NaN is NaN, and padding from
`torch.empty` may hold anything. So it must be zeroed before it meets a matmul.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mha_lab._torch import tracing
from mha_lab._torch.precision import has_autocast
from mha_lab.backends.call import Call

Attend = Callable[[Tensor, Tensor, Tensor, Call], Any]
HUGE = 1e15  # a dot product of numbers below this cannot overflow float32


def ignored_by(attend: Attend) -> Attend:
    """Give a backend zeros for the keys and values that `key_mask` hides."""

    @functools.wraps(attend)
    def guarded(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Any:
        if call.rules.key_mask is None:
            return attend(q, k, v, call)
        # Copying K and V costs more than a decode step does, so try without. Bad
        # padding shows in the output, unless it harms only the gradients.
        inputs = (k, v) if tracing.needs_grad(q, k, v, call.bias) else ()
        if tracing.is_cheap_to_read(q) and all(map(is_harmless, inputs)):
            results = attend(q, k, v, call)
            if is_harmless(results[0]):
                return results
        return attend(q, zeroed(k, call), zeroed(v, call), call)

    return guarded


def is_harmless(x: Tensor) -> bool:
    """Whether x is known to hold no NaN, infinity or huge number."""
    if not tracing.is_cheap_to_read(x):
        return False
    limit = _limit(x)
    return not x.numel() or all(abs(y.item()) < limit for y in x.detach().aminmax())


def _limit(x: Tensor) -> float:
    """Autocast may be about to narrow x to float16."""
    kind = x.device.type
    if has_autocast(kind) and torch.is_autocast_enabled(kind):
        return min(HUGE, torch.finfo(torch.get_autocast_dtype(kind)).max)
    return HUGE


def zeroed(x: Tensor, call: Call) -> Tensor:
    """Keys or values [B,H_kv,S,d], with zeros where `key_mask` hides them."""
    key_mask = call.rules.key_mask  # [B,1,1,S]
    return x if key_mask is None else torch.where(key_mask.mT, x, 0)


def made_harmless(x: Tensor, key_mask: Tensor) -> Tensor:
    """Tokens [...,T,d], with zeros for any NaN, infinity or huge number in padding.

    They are the last T of `key_mask` [...,S]. Their other numbers stay, because a
    token that is hidden as a key still has an output, as in PyTorch's layer.
    """
    if is_harmless(x):
        return x
    T, S = x.shape[-2], key_mask.shape[-1]
    real = F.pad(key_mask, (T - S, 0))[..., None]  # [...,T,1]; a negative pad crops
    return torch.where(real | (x.abs() < _limit(x)), x, 0)


def safe_queries(q: Tensor, k: Tensor, key_mask: Tensor, causal: bool) -> Tensor:
    """`made_harmless` for those queries that are padding. q and k are [B,heads,·,d].

    Causal queries are the last T keys' tokens. Others may come from another sequence,
    so a bad one counts as padding only where its hidden key is bad too.
    """
    if not causal:
        if is_harmless(q) or not tracing.statically_true(q.shape[2] == k.shape[2]):
            return q
        key_mask = key_mask | (k.abs() < _limit(k)).all(dim=3).all(dim=1)
    return made_harmless(q, key_mask[:, None])
