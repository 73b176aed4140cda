"""FlashAttention-2's forward pass: chapter 9's two loops, as a kernel.

The outer loop is gone: the GPU runs one program for each tile of queries, in
parallel. The inner loop is in `scan_run`. Its scores never leave SRAM. A tile is B_r
queries by B_c keys. `minimal.py` is the same algorithm with no options: read it first.
"""

import math

import torch
import triton
import triton.language as tl

from mha_lab.backends.kernels.band import (
    LENGTHS,
    Plan,
    allowed,
    band_at,
    key_bounds,
    own_tiles,
)
from mha_lab.backends.kernels.softcap import soft_cap
from mha_lab.backends.kernels.views import View, load_tile, locate, store_tile

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit(do_not_specialize=LENGTHS)
def forward_kernel(
    q: View, k: View, v: View, out: View, lse: tl.tensor,
    mask: View, key_mask: View,
    T: tl.int32, S: tl.int32, window: tl.int32,
    scale: tl.float32, plan: Plan,
) -> None:  # fmt: skip
    """Attend from one tile of queries, of one head, to all they see."""
    n_tiles = tl.cdiv(T, plan.B_r)
    b, h, tile = locate(n_tiles, plan.H)
    # Late queries see the most keys, so start them first.
    first, count = own_tiles((n_tiles - 1 - tile) * plan.B_r, plan.B_r, T, plan)

    for _ in range(count):  # once, unless sequences are packed
        band, following = band_at(first, T, S, window, plan)
        rows, end = first + tl.arange(0, plan.B_r)[:, None], band[0]  # [B_r,1]
        bounds = key_bounds(first, first + plan.B_r - 1, band, plan)
        q_tile = load_tile(q, b, h, rows, end)  # [B_r,d_h]
        out_tile, lse_tile = scan_keys(
            q_tile, k, v, b, h, h // plan.group, rows,
            bounds, band, mask, key_mask, scale, plan,
        )  # fmt: skip
        store_tile(out, b, h, rows, end, out_tile)
        tl.store(lse + (b * plan.H + h) * T + rows, lse_tile, mask=rows < end)
        first = following


@triton.jit
def scan_keys(
    q_tile: tl.tensor, k: View, v: View,
    b: tl.tensor, h: tl.tensor, h_kv: tl.tensor, rows: tl.tensor,
    bounds: tl.tuple, band: tl.tuple, mask: View, key_mask: View,
    scale: tl.tensor, plan: Plan,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The online softmax of B_r queries, B_c keys at a time: (out, lse)."""
    # The running max starts finite: from -inf, a row with no key so
    # far would compute -inf - (-inf), which is NaN.
    m = tl.full([plan.B_r], LOWEST, tl.float32)
    l = tl.zeros([plan.B_r], tl.float32)  # running sum of p
    acc = tl.zeros([plan.B_r, v.d_padded], tl.float32)  # of p · value

    # Three runs of tiles. Each call compiles to a loop of its own, so
    # the one over inner tiles carries no test of the band.
    start, inner_start, inner_stop, stop = bounds
    if plan.windowed:  # tiles on the far side
        m, l, acc = scan_run(
            m, l, acc, start, inner_start, q_tile, k, v, b, h, h_kv,
            rows, band, mask, key_mask, scale, plan, EDGE=True,
        )  # fmt: skip
    m, l, acc = scan_run(  # inner tiles
        m, l, acc, inner_start, inner_stop, q_tile, k, v, b, h, h_kv,
        rows, band, mask, key_mask, scale, plan, EDGE=False,
    )  # fmt: skip
    m, l, acc = scan_run(  # tiles on the diagonal, or the last one
        m, l, acc, inner_stop, stop, q_tile, k, v, b, h, h_kv,
        rows, band, mask, key_mask, scale, plan, EDGE=True,
    )  # fmt: skip

    # Only a row that saw no key has l < 1. It gets 0, and lse = -inf.
    out_tile = acc / tl.maximum(l, 1.0)[:, None]
    return out_tile, (m * scale + tl.log(l))[:, None]


@triton.jit
def scan_run(
    m: tl.tensor, l: tl.tensor, acc: tl.tensor,
    start: tl.tensor, stop: tl.tensor,
    q_tile: tl.tensor, k: View, v: View,
    b: tl.tensor, h: tl.tensor, h_kv: tl.tensor, rows: tl.tensor,
    band: tl.tuple, mask: View, key_mask: View,
    scale: tl.tensor, plan: Plan, EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Update m, l and acc with the keys from `start` to `stop`."""
    S = band[1]
    # The GPU has an instruction for 2^x and none for e^x, so fold the
    # change of base into the scale. A positive scale keeps the argmax.
    scale_2 = scale * LOG2_E
    for first in range(start, stop, plan.B_c):
        cols = first + tl.arange(0, plan.B_c)  # [B_c]
        k_tile = load_tile(k, b, h_kv, cols[:, None], S, EDGE, key_mask)
        v_tile = load_tile(v, b, h_kv, cols[:, None], S, EDGE, key_mask)
        seen = allowed(
            b, h, rows, cols[None, :], band, mask, key_mask, plan, EDGE
        )  # fmt: skip

        scores, _ = tile_scores(q_tile, k_tile, plan)  # [B_r,B_c]
        scores = tl.where(seen, scores, float("-inf"))
        m_new = tl.maximum(m, tl.max(scores, axis=1))
        # Subtract, then scale: the top score gets exactly p = 1.
        p = tl.exp2((scores - m_new[:, None]) * scale_2)
        alpha = tl.exp2((m - m_new) * scale_2)  # rescales old sums
        l = alpha * l + tl.sum(p, axis=1)
        acc = dot(p, v_tile, alpha[:, None] * acc, plan)  # [B_r,d_v]
        m = m_new
    return m, l, acc


@triton.jit
def tile_scores(
    left: tl.tensor, right: tl.tensor, plan: Plan
) -> tuple[tl.tensor, tl.tensor]:
    """left @ rightᵀ, capped but not yet scaled, and the cap's slope, for backward."""
    scores, slope = dot(left, tl.trans(right), None, plan), 1.0
    if plan.softcap is not None:
        scores, slope = soft_cap(scores, plan.softcap)
    return scores, slope


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor, plan: Plan) -> tl.tensor:
    """acc + left @ right, in the dtype of `right`, accumulated in float32."""
    return tl.dot(left.to(right.dtype), right, acc, input_precision=plan.precision)
