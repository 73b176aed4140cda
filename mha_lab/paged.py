"""Attention over a KV cache that is kept in pages, as in chapter 17."""

import math
from typing import Any

import torch
from torch import Tensor

from mha_lab import _checks
from mha_lab._checks import paged_input
from mha_lab._checks.mask_input import MaskLike, read_window
from mha_lab._torch import tracing
from mha_lab.backends import triton
from mha_lab.backends.naive import check_scores_fit
from mha_lab.functional import attention


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: MaskLike,
    lengths: MaskLike,
    *,
    window: int | None = None,
    scale: float | None = None,
    backend: str = "naive",
) -> Tensor:
    """Causal attention from each sequence's last T tokens to its pages. Forward only.

    Token `j` of sequence `b` is in page `block_table[b, j // page_size]`, at slot
    `j % page_size`. Write the new tokens' keys and values there before the call.
    Sequences may share pages. Unused table entries and unfilled slots may hold
    anything, NaN too, and so may those that the window has left behind.

    Args:
        q: Queries `[B,H,T,d_h]`, with any strides.
        k_pages: The pool of keys, `[N,H_kv,page_size,d_h]`. The page size is a power
            of two, 16 or more.
        v_pages: The pool of values, `[N,H_kv,page_size,d_v]`.
        block_table: `[B,max_pages]` integers: each sequence's pages, in order.
        lengths: `[B]` integers: each sequence's tokens, counting the T new ones. Below
            T, the first queries are padding and give zeros, so 0 is an idle row.
        window: A query sees itself and the `window - 1` tokens before it.
        scale: Multiplies the scores. The default is `1 / sqrt(d_h)`.
        backend: `"naive"` gathers a copy of each sequence. `"triton"` reads the pages
            in place, with split-KV, and takes no float64 or head dimensions over 256.

    Returns:
        The output `[B,H,T,d_v]`.

    Raises:
        ValueError: A length is more than the table holds, or an entry that is in use
            names no page.
    """
    paged_input.check_pages(q, k_pages, v_pages)
    paged_input.check_backend(backend, q, v_pages)
    block_table, lengths = paged_input.read_table(block_table, lengths, q)
    paged_input.check_untransformed(q, k_pages, v_pages, block_table, lengths)
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    options = read_window(window), _checks.finite_number("scale", scale), backend
    run = _operator if tracing.is_tracing() else _ForwardOnly.apply
    return run(q, k_pages, v_pages, block_table, lengths, *options)


def naive(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    window: int | None,
    scale: float,
) -> Tensor:
    """The reference: gather each sequence's keys and values, and attend as usual."""
    T, page_size = q.shape[2], k_pages.shape[2]
    out = q.new_empty(*q.shape[:3], v_pages.shape[3])
    most = max(lengths.tolist(), default=0)
    most = most if window is None else min(most, window + T - 1)
    triton_lacks = paged_input.triton_lacks(q, v_pages)
    check_scores_fit(q[:1], most, use=None if triton_lacks else 'backend="triton"')
    for b, S in enumerate(lengths.tolist()):
        oldest = 0 if window is None else max(S - T + 1 - window, 0)
        j = torch.arange(oldest, S, device=q.device)  # the tokens that a query sees
        page, slot = block_table[b, j // page_size], j % page_size
        # [N,H_kv,page_size,d] → [S,H_kv,d] → [1,H_kv,S,d]
        k, v = (x[page, :, slot].transpose(0, 1)[None] for x in (k_pages, v_pages))
        out[b] = attention(q[b, None], k, v, causal=True, window=window, scale=scale)
    return out


def _attend(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    window: int | None,
    scale: float,
    backend: str,
) -> Tensor:
    """All that reads the table's values, which a compiler cannot trace."""
    paged_input.check_table(block_table, lengths, k_pages, q.shape[2], window)
    attend = naive if backend == "naive" else triton.host().paged
    return attend(q, k_pages, v_pages, block_table, lengths, window, scale)


def _refuse_gradients(ctx: Any, *grad_outputs: Any) -> Any:
    raise NotImplementedError(
        "paged_attention is forward only: it has no gradients. Train with "
        "attention(), whose cu_seqlens= takes sequences of different lengths."
    )


class _ForwardOnly(torch.autograd.Function):
    """Without this, `backward()` would leave attention out, and say nothing."""

    forward = staticmethod(lambda ctx, *inputs: _attend(*inputs))
    backward = staticmethod(_refuse_gradients)


_operator = torch.library.custom_op("mha_lab::paged", _attend, mutates_args=())
_operator.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]))
_operator.register_autograd(_refuse_gradients)
