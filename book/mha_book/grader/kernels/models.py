"""The right answers, each with a switch for the mistakes in its mathematics.

They compute in the dtype that they are given: float64 for the right answer, and
float32 for a mistake, so that `exp` overflows where a kernel's would.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

Bugs = frozenset[str]  # keys of MISTAKES; "name:variant" is one way to make one


def row_sums(bugs: Bugs, x: Tensor, C: int) -> Tensor:
    return _counted(bugs, x, C).sum(dim=-1)


def matmul(bugs: Bugs, a: Tensor, b: Tensor, C: int) -> Tensor:
    return _counted(bugs, a, C) @ _counted(bugs, b.T, C).T


def softmax(bugs: Bugs, x: Tensor, C: int) -> Tensor:
    if "softmax_per_tile" in bugs:
        return torch.cat([tile.softmax(dim=-1) for tile in x.split(C, dim=-1)], dim=-1)
    x, N = _in_base(bugs, x), x.shape[-1]
    if "padding_not_masked" in bugs:
        x = pad(x, (0, -N % C))
    m, l, _ = _scan(bugs, x, torch.zeros_like(x.T[:, :1]), C)
    p = (x[:, :N] - m).exp()
    return p if "not_normalised" in bugs else p / l


def attention(
    bugs: Bugs, q: Tensor, k: Tensor, v: Tensor, R: int, C: int, causal: bool
) -> Tensor:
    """Attention as a kernel with tiles of R queries and C keys computes it."""
    if bugs & {"padding_not_masked", "padding_not_masked:to_diagonal"}:
        size = C if "padding_not_masked" in bugs else max(R, C)
        k, v = (pad(x, (0, 0, 0, -x.shape[2] % size)) for x in (k, v))
    powers = {"no_scale": 0, "scale_no_sqrt": -1, "scale_multiplied": 0.5}
    power = next((powers[bug] for bug in bugs if bug in powers), -0.5)
    scores = _in_base(bugs, q @ k.mT * q.shape[-1] ** power)  # [B,H,T,S]
    if causal:
        scores = _hide_future(bugs, scores, R, C)
    _, l, acc = _scan(bugs, scores, k if "keys_as_values" in bugs else v, C)
    return acc if bugs & {"not_normalised", "normalised_every_tile"} else acc / l


def _counted(bugs: Bugs, x: Tensor, C: int) -> Tensor:
    """The columns of `x` that reach the result of a loop over tiles of C."""
    return x.split(C, dim=-1)[-1] if "accumulator_overwritten" in bugs else x


def _in_base(bugs: Bugs, scores: Tensor) -> Tensor:
    if "wrong_base:exp2" in bugs:
        return scores * math.log(2)
    return scores / math.log(2) if "wrong_base:exp" in bugs else scores


def _hide_future(bugs: Bugs, scores: Tensor, R: int, C: int) -> Tensor:
    i, j = torch.arange(scores.shape[-2])[:, None], torch.arange(scores.shape[-1])
    first = i // R * R  # the first query of the program that has query i
    visited = j < first + R
    rules = {
        "mask_ignored": j >= 0,
        "diagonal_not_masked": visited,
        "diagonal_skipped": j < first,
        "causal_hides_self": j < i,
        "causal_sees_next": (j <= i + 1) & visited,
        "causal_sees_next:every_tile": j <= i + 1,
        "causal_sees_future": (j >= i) & visited,
        "causal_sees_future:every_tile": j >= i,
        "mask_inverted": (j > i) & visited,
        "mask_ignores_offset:keys": (j % C <= i) & visited,
        "mask_ignores_offset:queries": (j <= i % R) & visited,
        "mask_ignores_offset:both": (j % C <= i % R) & visited,
    }
    # The test inputs give the same result for any fill that is well above -256.
    for bug, fill in [("mask_fills_zero", 0), ("mask_fill_too_small", -100)]:
        if bug in bugs:
            return scores.masked_fill(j > i, fill).masked_fill(~visited, -math.inf)
    seen = next((rules[bug] for bug in bugs if bug in rules), j <= i)
    return scores.masked_fill(~seen, -math.inf)


def _scan(bugs: Bugs, scores: Tensor, v: Tensor, C: int) -> tuple[Tensor, ...]:
    """The online softmax, C keys at a time: (m, l, acc)."""
    l = acc = torch.zeros_like(scores[..., :1])
    m = l if bugs & {"max_starts_at_zero", "softmax_overflow"} else l - math.inf
    for tile, values in zip(scores.split(C, dim=-1), v.split(C, dim=-2), strict=True):
        top = tile.amax((-2, -1) if "max_of_whole_tile" in bugs else -1, keepdim=True)
        m_new = top if "max_not_running" in bugs else torch.maximum(m, top)
        if "softmax_overflow" in bugs:
            m_new = m
        alpha, p = (m - m_new).exp(), (tile - m_new).exp()
        if "wrong_base:rescale" in bugs:
            alpha = alpha ** (1 / math.log(2))
        if "max_not_updated" in bugs:  # the old max is still -inf
            alpha, p = torch.zeros_like(m), (tile - top).exp()
        kept = 1 if "accumulator_not_rescaled" in bugs else alpha
        kept = 0 if "accumulator_overwritten" in bugs else kept
        l_new = l * (1 if "sum_not_rescaled" in bugs else alpha) + p.sum(-1, True)
        acc_new = acc * kept + p @ values
        if "normalised_every_tile" in bugs:
            acc_new = acc_new / l_new
        # A causal kernel stops before a tile that is wholly hidden.
        skip = (top == -math.inf) & (m > -math.inf)
        m, l = m.where(skip, m_new), l.where(skip, l_new)
        acc = acc.where(skip, acc_new)
    return m, l, acc
