"""Causal FlashAttention, whole, in one kernel. Read this one first (chapter 11).

One program takes B_r queries of one head, and walks the keys B_c at a time, up to the
diagonal. `forward.py` is the same loop with strides, GQA, masks and optimizations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mha_lab.backends.kernels.runner import launch


@triton.jit
def causal_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor,
    T: tl.int32, scale: tl.float32,
    B_r: tl.constexpr, B_c: tl.constexpr, d_h: tl.constexpr,
) -> None:  # fmt: skip
    """q, k, v and out point to contiguous [B·H,T,d_h] tensors."""
    tile, head = tl.program_id(0), tl.program_id(1)
    # Move the pointers past the earlier heads, which may hold over 2³¹ numbers.
    earlier = head.to(tl.int64) * T * d_h
    q, k, v, out = q + earlier, k + earlier, v + earlier, out + earlier

    rows = tile * B_r + tl.arange(0, B_r)[:, None]  # [B_r,1]: our queries
    features = tl.arange(0, d_h)[None, :]  # [1,d_h]
    # The last tile may overhang the end, so every load and store has a mask.
    q_tile = tl.load(q + rows * d_h + features, mask=rows < T, other=0.0)

    m = tl.full([B_r], float("-inf"), tl.float32)  # running max of the scores
    l = tl.zeros([B_r], tl.float32)  # running sum of p
    acc = tl.zeros([B_r, d_h], tl.float32)  # running sum of p · value

    stop = tl.minimum((tile + 1) * B_r, T)  # none of our queries sees a later key
    for start in range(0, stop, B_c):
        cols = start + tl.arange(0, B_c)  # [B_c]: this step's keys
        at, real = cols[:, None] * d_h + features, cols[:, None] < T
        k_tile = tl.load(k + at, mask=real, other=0.0)  # [B_c,d_h]
        v_tile = tl.load(v + at, mask=real, other=0.0)  # [B_c,d_h]

        scores = tl.dot(q_tile, tl.trans(k_tile)) * scale  # [B_r,B_c]
        # This hides the overhang too, which is later than every real query.
        scores = tl.where(cols[None, :] <= rows, scores, float("-inf"))

        # The online softmax. Every query sees key 0, so m_new is never -inf.
        m_new = tl.maximum(m, tl.max(scores, axis=1))
        alpha = tl.exp(m - m_new)  # rescales the old sums
        p = tl.exp(scores - m_new[:, None])  # [B_r,B_c]
        l = alpha * l + tl.sum(p, axis=1)
        acc = alpha[:, None] * acc + tl.dot(p.to(v_tile.dtype), v_tile)
        m = m_new

    tl.store(out + rows * d_h + features, acc / l[:, None], mask=rows < T)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The forward pass alone. q, k, v and the result are [B,H,T,d_h]."""
    _check(q, k, v)
    (B, H, T, d_h), B_r, B_c = q.shape, 64, 32
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = torch.empty_like(q)
    grid = (triton.cdiv(T, B_r), B * H)  # a program for each tile of each head
    # On a GPU this is causal_kernel[grid](q, ...). CPU tensors are interpreted.
    launch(causal_kernel, grid, q, k, v, out, T, d_h**-0.5, B_r, B_c, d_h)
    return out


def _check(*qkv: Tensor) -> None:
    """A kernel sees only addresses, so it cannot tell that a tensor is wrong."""
    q, fix = qkv[0], 'For anything else, use attention(..., backend="triton").'
    alike = all((x.shape, x.dtype) == (q.shape, q.dtype) for x in qkv)
    half = q.dtype in (torch.float16, torch.bfloat16)
    if not (alike and half and q.ndim == 4 and q.shape[3] in (16, 32, 64, 128)):
        raise ValueError(
            "Expected one shape [B,H,T,d_h], with d_h 16, 32, 64 or 128, and one "
            f"16-bit dtype, got {[(list(x.shape), x.dtype) for x in qkv]}. {fix}"
        )
    if torch.is_grad_enabled() and any(x.requires_grad for x in qkv):
        raise NotImplementedError(f"Expected tensors that need no gradient. {fix}")
