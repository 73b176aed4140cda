"""The rules of `mha_lab.masks`, in Triton: which tiles to visit, and what to mask.

`band` is `(T, S, window)`. A tile wholly inside the band is an inner tile, and needs
no test. One that crosses the diagonal, the window's far side or an end of a
sequence is an edge tile. One outside the band is never loaded.

A packed sequence is tiled from its own first token, and its end stands in for T and S.
So no tile holds two sequences, and a NaN in one cannot reach another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mha_lab.backends.kernels.views import MASK_RUN, View, address

# Triton recompiles a kernel when an integer argument becomes 1 or a multiple of
# 16, unless it is told not to. These change from token to token.
LENGTHS = ["T", "S", "window"]


class Plan(NamedTuple):
    """What is fixed when a kernel is compiled. An unused option leaves no code."""

    H: tl.constexpr
    group: tl.constexpr  # the group size, H / H_kv
    causal: tl.constexpr
    windowed: tl.constexpr
    B_r: tl.constexpr  # queries in a tile
    B_c: tl.constexpr  # keys in a tile
    precision: tl.constexpr  # of float32 matmuls: "ieee" or "tf32"
    # Of these two, only whether it is None is fixed, not its value.
    softcap: float | None = None  # on q·k, before the scale
    spans: tl.tensor | None = None  # [T,2]: a packed token's sequence, as (start, stop)


@triton.jit
def own_tiles(
    first: tl.tensor, SIZE: tl.constexpr, T: tl.tensor, plan: Plan
) -> tuple[tl.tensor, tl.tensor]:
    """The tiles that start in the SIZE tokens from `first`: the earliest, and how many.

    That is one tile, at `first`, unless sequences are packed.
    """
    count = 1
    if plan.spans is not None:
        end = tl.minimum(first + SIZE, T)
        origin = tl.load(plan.spans + 2 * first)
        stop = tl.load(plan.spans + 2 * first + 1)
        # This sequence's next tile, and then the first of each later sequence.
        first = tl.minimum(origin + tl.cdiv(first - origin, SIZE) * SIZE, stop)
        token, count = first, 0
        while token < end:
            token = tl.maximum(tl.load(plan.spans + 2 * token + 1), token + 1)
            count += 1
    return first, count


@triton.jit
def band_at(
    first: tl.tensor, T: tl.tensor, S: tl.tensor, window: tl.tensor, plan: Plan
) -> tuple[tl.tuple, tl.tensor]:
    """The band of the tile at `first`, and the token at which the next one starts."""
    following = first
    if plan.spans is not None:
        stop = tl.load(plan.spans + 2 * first + 1)
        following, T, S = tl.minimum(stop, T - 1), stop, stop
    return (T, S, window), following


@triton.jit
def key_bounds(
    first: tl.tensor, last: tl.tensor, band: tl.tuple, plan: Plan
) -> tuple[tl.tensor, ...]:
    """Four boundaries: queries `first..last` meet edge, inner, then edge tiles."""
    T, S, window = band
    start, inner_start, inner_stop, stop = 0, 0, S, S
    if plan.causal:  # query i sits in slot i + S - T, and sees up to there
        inner_stop = first + S - T + 1
        stop = tl.minimum(last, T - 1) + S - T + 1
    if plan.windowed:
        start, inner_start = inner_stop - window, stop - window
    return _whole_tiles((start, inner_start, inner_stop, stop), plan.B_c, first, plan)


@triton.jit
def query_bounds(
    first: tl.tensor, last: tl.tensor, band: tl.tuple, plan: Plan
) -> tuple[tl.tensor, ...]:
    """The same from the other side: the queries that meet keys `first..last`."""
    T, S, window = band
    start, inner_start, inner_stop, stop = 0, 0, T, T
    if plan.causal:
        start = first - (S - T)
        inner_start = tl.minimum(last, S - 1) - (S - T)
    if plan.windowed:
        inner_stop = tl.minimum(start + window, T)
        stop = tl.minimum(inner_start + window, T)
    return _whole_tiles((start, inner_start, inner_stop, stop), plan.B_r, first, plan)


@triton.jit
def _whole_tiles(
    bounds: tl.tuple, SIZE: tl.constexpr, token: tl.tensor, plan: Plan
) -> tuple[tl.tensor, ...]:
    """Round the bounds to the tiles of `token`'s sequence, shrinking the inner run."""
    origin = 0
    if plan.spans is not None:
        origin = tl.load(plan.spans + 2 * token)
    start, inner_start, inner_stop, stop = bounds
    start = tl.maximum(start - origin, 0) // SIZE * SIZE
    inner_start = tl.cdiv(tl.maximum(inner_start - origin, 0), SIZE) * SIZE
    inner_stop = tl.maximum(inner_stop - origin, 0) // SIZE * SIZE
    inner_start, stop = tl.minimum(inner_start, inner_stop), tl.maximum(stop, 0)
    return origin + start, origin + inner_start, origin + inner_stop, stop


@triton.jit
def allowed(
    b: tl.tensor, h: tl.tensor, rows: tl.tensor, cols: tl.tensor, band: tl.tuple,
    mask: View, key_mask: View, plan: Plan, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """True where query `rows` may see key `cols`. Either mask may be None.

    On an inner tile with no masks this is a constant, and costs nothing.
    """
    T, S, window = band
    seen = tl.full([1, 1], True, tl.int1)
    if EDGE:
        seen &= cols < S
    # Testing against the masks' padded length lets one load fetch a whole run of keys.
    inside = cols < (S + MASK_RUN - 1) // MASK_RUN * MASK_RUN
    if key_mask is not None:
        at = b * key_mask.stride_b + cols * key_mask.stride_col
        seen &= tl.load(key_mask.ptr + at, mask=inside, other=0) != 0
    if mask is not None:
        inside &= rows < T
        seen &= tl.load(address(mask, b, h, rows, cols), mask=inside, other=0)
    if EDGE and plan.causal:
        seen &= cols <= rows + (S - T)
    if EDGE and plan.windowed:
        seen &= cols > rows + (S - T - window)
    return seen
