"""PagedAttention: the decode kernel, reading its keys through a block table.

Only two things are new. Each sequence has a length of its own, and K and V carry the
sequence's row of the table, so that `load_tile` looks up each token's address. Nothing
is gathered: the inner loop reads the pool in place.
"""

import triton
import triton.language as tl

from mha_lab.backends.kernels.band import LENGTHS, Plan
from mha_lab.backends.kernels.decode import decode_kernel
from mha_lab.backends.kernels.views import View, locate


@triton.jit(do_not_specialize=[*LENGTHS, "splits", "n_pages"])
def paged_kernel(
    q: View, k: View, v: View, part_out: View, part_lse: tl.tensor,
    block_table: tl.tensor, lengths: tl.tensor, mask: None, key_mask: None,
    T: tl.int32, S: tl.int32, window: tl.int32, splits: tl.int32, n_pages: tl.int32,
    scale: tl.float32, plan: Plan, PAGE_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """k and v are the pools, and S is the most tokens that a row of the table holds."""
    n_tiles = tl.cdiv(T * plan.group, plan.B_r)
    part, _, _ = locate(n_tiles, plan.H // plan.group)
    b = part // splits
    # Python checks the lengths too, but not when a CUDA graph is replayed.
    length = tl.minimum(tl.maximum(tl.load(lengths + b), 0), S).to(tl.int32)
    pages = (block_table + b * (S // PAGE_SIZE), length - T + 1 - window, n_pages)
    decode_kernel(
        q,
        View(k.ptr, k.stride_b, k.stride_h, k.stride_row, k.stride_col,
             k.d, k.d_padded, k.needs_int64, PAGE_SIZE, pages),
        View(v.ptr, v.stride_b, v.stride_h, v.stride_row, v.stride_col,
             v.d, v.d_padded, v.needs_int64, PAGE_SIZE, pages),
        part_out, part_lse, mask, key_mask, T, length, window, splits, scale, plan,
    )  # fmt: skip
