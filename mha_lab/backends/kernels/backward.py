"""FlashAttention-2's backward pass: recompute each tile's weights from `lse`.

dq sums over keys, while dk and dv sum over queries. One kernel could do both, but its
programs would add into dq in whatever order they finished, and float addition depends
on order. So there are two, every sum belongs to one program, and the gradients are
deterministic, with no atomics. The price is computing p and dp twice.

Beside large scores `lse` is too coarse: at 100,000 a float32 moves in steps of 0.008,
and every recomputed weight is off by as much. So the dq kernel sums each row's weights,
and both kernels divide by that sum.
"""

import triton
import triton.language as tl

from mha_lab.backends.kernels.band import (
    LENGTHS,
    Plan,
    allowed,
    band_at,
    key_bounds,
    own_tiles,
    query_bounds,
)
from mha_lab.backends.kernels.forward import LOG2_E, dot, tile_scores
from mha_lab.backends.kernels.views import View, load_tile, locate, store_tile

TINY = tl.constexpr(1e-30)


@triton.jit(do_not_specialize=LENGTHS)
def dq_kernel(
    q: View, k: View, v: View, out: View, d_out: View, dq: View,
    lse: tl.tensor, d_lse: tl.tensor, delta: tl.tensor, log2_sum: tl.tensor,
    mask: View, key_mask: View,
    T: tl.int32, S: tl.int32, window: tl.int32,
    scale: tl.float32, plan: Plan,
) -> None:  # fmt: skip
    """dq for one tile of queries. It leaves `delta` and `log2_sum` for dk and dv."""
    n_tiles = tl.cdiv(T, plan.B_r)
    b, h, tile = locate(n_tiles, plan.H)
    first, count = own_tiles((n_tiles - 1 - tile) * plan.B_r, plan.B_r, T, plan)

    for _ in range(count):  # once, unless sequences are packed
        band, following = band_at(first, T, S, window, plan)
        rows, end = first + tl.arange(0, plan.B_r), band[0]  # [B_r]
        q_tile = load_tile(q, b, h, rows[:, None], end)  # [B_r,d_h]
        do = load_tile(d_out, b, h, rows[:, None], end)  # [B_r,d_v]
        o = load_tile(out, b, h, rows[:, None], end)

        at = (b * plan.H + h) * T + rows  # lse and its kin are contiguous [B,H,T]
        lse_tile = tl.load(lse + at, mask=rows < end, other=0.0)
        d_lse_tile = tl.load(d_lse + at, mask=rows < end, other=0.0)
        # Softmax's gradient needs Σ p·dp over a whole row. That equals Σ dO·O, which
        # needs no scores at all.
        delta_tile = tl.sum(do.to(tl.float32) * o.to(tl.float32), axis=1) - d_lse_tile
        # A row with no key has no gradient, even if its lse = -inf led to a NaN.
        delta_tile = tl.where(lse_tile == float("-inf"), 0.0, delta_tile)
        tl.store(delta + at, delta_tile, mask=rows < end)

        last = first + plan.B_r - 1
        start, inner_start, inner_stop, stop = key_bounds(first, last, band, plan)
        dq_tile = tl.zeros([plan.B_r, q.d_padded], tl.float32)
        l = tl.zeros([plan.B_r], tl.float32)  # the sum of p, which should be 1
        queries = (q_tile, do, lse_tile, delta_tile, b, h, rows)
        if plan.windowed:  # tiles on the far side
            dq_tile, l = _dq_run(
                dq_tile, l, start, inner_start, queries,
                k, v, band, mask, key_mask, scale, plan, EDGE=True,
            )  # fmt: skip
        dq_tile, l = _dq_run(  # inner tiles
            dq_tile, l, inner_start, inner_stop, queries,
            k, v, band, mask, key_mask, scale, plan, EDGE=False,
        )  # fmt: skip
        dq_tile, l = _dq_run(  # tiles on the diagonal, or the last one
            dq_tile, l, inner_stop, stop, queries,
            k, v, band, mask, key_mask, scale, plan, EDGE=True,
        )  # fmt: skip
        l = tl.maximum(l, TINY)  # a row with no key sums to 0
        tl.store(log2_sum + at, tl.log2(l), mask=rows < end)
        store_tile(dq, b, h, rows[:, None], end, dq_tile * (scale / l)[:, None])
        first = following


@triton.jit
def _dq_run(
    dq_tile: tl.tensor, l: tl.tensor, start: tl.tensor, stop: tl.tensor,
    queries: tl.tuple, k: View, v: View, band: tl.tuple, mask: View, key_mask: View,
    scale: tl.tensor, plan: Plan, EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Accumulate dq and l over the keys from `start` to `stop`."""
    q_tile, do, lse_tile, delta_tile, b, h, rows = queries
    S, h_kv = band[1], h // plan.group
    for first in range(start, stop, plan.B_c):
        cols = first + tl.arange(0, plan.B_c)  # [B_c]
        k_tile = load_tile(k, b, h_kv, cols[:, None], S, EDGE, key_mask)  # [B_c,d_h]
        v_tile = load_tile(v, b, h_kv, cols[:, None], S, EDGE, key_mask)  # [B_c,d_v]
        seen = allowed(
            b, h, rows[:, None], cols[None, :], band, mask, key_mask, plan, EDGE
        )
        scores, slope = tile_scores(q_tile, k_tile, plan)  # [B_r,B_c]
        p = _weights(scores, lse_tile[:, None], 0.0, seen, scale)
        l += tl.sum(p, axis=1)
        dp = dot(do, tl.trans(v_tile), None, plan)
        ds = p * (dp - delta_tile[:, None]) * slope
        dq_tile = dot(ds, k_tile, dq_tile, plan)
    return dq_tile, l


@triton.jit(do_not_specialize=LENGTHS)
def dk_dv_kernel(
    q: View, k: View, v: View, d_out: View, dk: View, dv: View,
    lse: tl.tensor, delta: tl.tensor, log2_sum: tl.tensor,
    mask: View, key_mask: View,
    T: tl.int32, S: tl.int32, window: tl.int32,
    scale: tl.float32, plan: Plan,
) -> None:  # fmt: skip
    """dk and dv for one tile of keys, summed over the query heads that share it.

    Scores are computed transposed, [B_c,B_r], so that p and ds go into the next matmul
    straight from registers.
    """
    b, h_kv, tile = locate(tl.cdiv(S, plan.B_c), plan.H // plan.group)
    first, count = own_tiles(tile * plan.B_c, plan.B_c, S, plan)
    queries = (lse, delta, log2_sum, T)

    for _ in range(count):  # once, unless sequences are packed
        band, following = band_at(first, T, S, window, plan)
        cols, end = first + tl.arange(0, plan.B_c)[:, None], band[1]  # [B_c,1]
        k_tile = load_tile(k, b, h_kv, cols, end, True, key_mask)  # [B_c,d_h]
        v_tile = load_tile(v, b, h_kv, cols, end, True, key_mask)  # [B_c,d_v]

        last = first + plan.B_c - 1
        start, inner_start, inner_stop, stop = query_bounds(first, last, band, plan)
        dk_tile = tl.zeros([plan.B_c, k.d_padded], tl.float32)
        dv_tile = tl.zeros([plan.B_c, v.d_padded], tl.float32)
        keys = (k_tile, v_tile, b, h_kv, cols)
        if plan.causal:  # tiles on the diagonal
            dk_tile, dv_tile = _dk_dv_run(
                dk_tile, dv_tile, start, inner_start, keys, queries,
                q, d_out, band, mask, key_mask, scale, plan, EDGE=True,
            )  # fmt: skip
        dk_tile, dv_tile = _dk_dv_run(  # inner tiles
            dk_tile, dv_tile, inner_start, inner_stop, keys, queries,
            q, d_out, band, mask, key_mask, scale, plan, EDGE=False,
        )  # fmt: skip
        dk_tile, dv_tile = _dk_dv_run(  # on the window's far side, or the last one
            dk_tile, dv_tile, inner_stop, stop, keys, queries,
            q, d_out, band, mask, key_mask, scale, plan, EDGE=True,
        )  # fmt: skip
        store_tile(dk, b, h_kv, cols, end, dk_tile * scale)
        store_tile(dv, b, h_kv, cols, end, dv_tile)
        first = following


@triton.jit
def _dk_dv_run(
    dk_tile: tl.tensor, dv_tile: tl.tensor, start: tl.tensor, stop: tl.tensor,
    keys: tl.tuple, queries: tl.tuple, q: View, d_out: View,
    band: tl.tuple, mask: View, key_mask: View,
    scale: tl.tensor, plan: Plan, EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Accumulate dk and dv over the group's queries from `start` to `stop`."""
    k_tile, v_tile, b, h_kv, cols = keys
    lse, delta, log2_sum, T = queries
    end = band[0]
    for member in range(plan.group):
        h = h_kv * plan.group + member
        for first in range(start, stop, plan.B_r):
            rows = first + tl.arange(0, plan.B_r)  # [B_r]
            # Rows past the end are zeros in q, do and delta, so they add nothing.
            q_tile = load_tile(q, b, h, rows[:, None], end, EDGE)  # [B_r,d_h]
            do = load_tile(d_out, b, h, rows[:, None], end, EDGE)  # [B_r,d_v]
            at = (b * plan.H + h) * T + rows
            real = (rows < end) | (not EDGE)  # a constant on inner tiles
            lse_tile = tl.load(lse + at, mask=real, other=0.0)
            delta_tile = tl.load(delta + at, mask=real, other=0.0)
            log2_l = tl.load(log2_sum + at, mask=real, other=0.0)
            seen = allowed(b, h, rows[None, :], cols, band, mask, key_mask, plan, EDGE)
            scores, slope = tile_scores(k_tile, q_tile, plan)  # [B_c,B_r]
            p = _weights(scores, lse_tile[None, :], log2_l[None, :], seen, scale)
            dv_tile = dot(p, do, dv_tile, plan)
            dp = dot(v_tile, tl.trans(do), None, plan)
            ds = p * (dp - delta_tile[None, :]) * slope
            dk_tile = dot(ds, q_tile, dk_tile, plan)
    return dk_tile, dv_tile


@triton.jit
def _weights(
    scores: tl.tensor, lse: tl.tensor, log2_l: tl.tensor, seen: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """p = exp(scale · score - lse) / l. Masking p, not the score, is safe at -inf."""
    x = (scale * scores - lse) * LOG2_E - log2_l
    # A huge score may round above lse this time. But p is at most 1, before the
    # division and after it.
    x = tl.minimum(x, tl.minimum(-log2_l, 0.0), propagate_nan=tl.PropagateNan.ALL)
    return tl.where(seen, tl.exp2(x), 0.0)
