"""FlashAttention in plain PyTorch: exact attention, one tile of scores at a time.

Chapter 9 builds the plain version, with the same names. This one adds masks, shared
key/value heads and a backward pass, and works in place to stay in the CPU's cache.
On a CPU it first tries to do without the running max: see shortcut.py.

A tile's axes are N (sequences × H_kv), R (the rows of a group's query heads) and C
(keys). Scores, and with them `m` and the saved `lse`, are held multiplied by
`Workspace.unit`. workspace.py gives the reasons for both.
"""

from typing import Any

import torch
from torch import Tensor

from mha_lab import checks
from mha_lab.backends import shortcut
from mha_lab.backends.products import bmm_into
from mha_lab.backends.workspace import Workspace, view_as_scores
from mha_lab.masks import MaskRules, cut
from mha_lab.precision import no_autocast


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: MaskRules,
    bias: Tensor | None,
    scale: float,
    dropout_p: float,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    if dropout_p:
        raise NotImplementedError(
            f'backend="tiled" has no dropout (got {dropout_p}). '
            'Use backend="sdpa" or backend="naive", or set dropout to 0.'
        )
    out, lse = _TiledAttention.apply(q, k, v, bias, rules, scale)
    return out.to(q.dtype), lse


def forward(
    q: Tensor, k: Tensor, v: Tensor, work: Workspace
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, each row's logsumexp, and the `fix` for its rounding."""
    out = work.buffer.new_empty(*q.shape[:3], v.shape[3])  # [B,H,T,d_v]
    out[:, :, : work.plan.first_row] = 0  # no tile will write these rows
    row_m, row_l = work.zeros(2, *q.shape[:3], 1)  # [B,H,T,1] each
    # Only a row with no key has l = 0. Dividing by this instead gives it 0, not NaN.
    tiny = torch.finfo(out.dtype).tiny
    hopeful = shortcut.worth_trying(work)

    for batch, rows in work.plan.query_tiles():
        tile = q, k, v, work, batch, rows
        sums = shortcut.sums_without_max(*tile) if hopeful else None
        if sums is None:
            hopeful = False  # later tiles would probably fail too
            sums = online_softmax(*tile)
        m, l, acc = (work.by_head(x, rows) for x in sums)
        row_m[batch, :, rows], row_l[batch, :, rows] = m, l
        torch.div(acc, l.clamp(min=tiny), out=out[batch, :, rows])

    lse = row_m + row_l.log() * work.unit
    # The true weights are exp(score - lse) · fix, and fix is normally 1. But beside a
    # huge max, as from a bias of -1e9, log(l) is rounded away, and fix becomes 1/l.
    fix = work.exp_(lse - row_m) / row_l.clamp(min=tiny)
    return out, lse.squeeze(-1), fix


def online_softmax(
    q: Tensor, k: Tensor, v: Tensor, work: Workspace, batch: slice, rows: slice
) -> tuple[Tensor, Tensor, Tensor]:
    """Walk one tile of queries past its keys, and return their m, l and acc."""
    # The running max starts at the lowest finite number: from -inf, a row with no key
    # so far would compute -inf - (-inf), which is NaN.
    m = work.buffer.new_full((), torch.finfo(work.dtype).min)
    for n, (scores, v_tile) in enumerate(work.score_tiles(q, k, v, batch, rows)):
        m_new = torch.maximum(m, scores.amax(dim=-1, keepdim=True))  # [N,R,1]
        p = work.exp_(scores.sub_(m_new))  # [N,R,C]
        # l is the running sum of p, and acc that of p · value.
        if n == 0:  # nothing to rescale yet
            l, acc = p.sum(dim=-1, keepdim=True), p.bmm(v_tile)  # acc: [N,R,d_v]
        else:
            alpha = work.exp_(m.sub_(m_new))  # restates old sums against m_new
            l = p.sum(dim=-1, keepdim=True).addcmul_(alpha, l)  # += alpha * l
            bmm_into(acc.mul_(alpha), p, v_tile, add=True)
        m = m_new
    return m, l, acc


def backward(
    saved: tuple[Tensor, ...],
    d_out: Tensor,
    d_lse: Tensor,
    rules: MaskRules,
    scale: float,
    bias_needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return dq, dk, dv and d_bias, recomputing each tile's weights from `lse`."""
    q, k, v, bias, out, lse, fix = saved
    work = Workspace(q, k, bias, rules, scale)
    dq, dk, dv = (work.zeros(*x.shape) for x in (q, k, v))
    d_bias = work.zeros(*bias.shape) if bias_needs_grad else None
    dp_buffer = torch.empty_like(work.buffer)

    empty = lse.isneginf()  # rows with no key: make their p exp(-inf - 0) = 0
    lse, d_lse = (x.masked_fill(empty, 0).unsqueeze(-1) for x in (lse, d_lse))

    for batch, rows in work.plan.query_tiles():
        q_tile = work.load(q, batch, rows)  # [N,R,d_h]
        o, do, lse_tile, d_lse_tile, fix_tile = (
            work.load(x, batch, rows) for x in (out, d_out, lse, d_lse, fix)
        )
        # Softmax's gradient needs Σ p·dp over a whole row. That equals Σ dO·O, which
        # needs no scores at all. And ∂lse/∂score is p, so d_lse joins the same term.
        delta = (do * o).sum(dim=-1, keepdim=True) - d_lse_tile  # [N,R,1]
        do, delta = do * fix_tile, delta * fix_tile  # cheaper than mending every p
        dq_tile = work.zeros(*q_tile.shape)

        for cols in work.plan.key_tiles(rows):
            k_tile, v_tile = work.load(k, batch, cols), work.load(v, batch, cols)
            scores = work.scores(q_tile, k_tile, batch, rows, cols)  # [N,R,C]
            p = work.exp_(scores.sub_(lse_tile))
            dp = view_as_scores(dp_buffer, q_tile, k_tile)  # [N,R,C]
            ds = bmm_into(dp, do, v_tile.mT).sub_(delta).mul_(p)
            bmm_into(dq_tile, ds, k_tile, scale, add=True)
            # Summing over R also sums over the query heads that share these keys.
            work.add(dk, batch, cols, ds.mT @ q_tile)  # [N,C,d_h]
            work.add(dv, batch, cols, p.mT @ do)  # [N,C,d_v]
            if d_bias is not None:
                target = cut(d_bias, batch, rows, cols)
                target += work.by_head(ds, rows).sum_to_size(target.shape)

        dq[batch, :, rows] = work.by_head(dq_tile, rows)
    return dq, dk.mul_(scale), dv, d_bias  # dk takes its scale once, here


class _TiledAttention(torch.autograd.Function):
    """Plain autograd would keep every tile of p, which is the T×S matrix again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        rules: MaskRules,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        work = Workspace(q, k, bias, rules, scale)
        out, lse, fix = forward(q, k, v, work)
        # Saving the masks makes autograd object if they change before backward.
        ctx.save_for_backward(q, k, v, bias, out, lse, fix, rules.mask, rules.key_mask)
        ctx.rules, ctx.scale = rules, scale
        return out, lse / work.unit

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        checks.first_derivative_only('backend="tiled"')
        saved, bias_needs_grad = ctx.saved_tensors[:-2], ctx.needs_input_grad[3]
        with no_autocast(d_out.device):
            grads = backward(saved, d_out, d_lse, ctx.rules, ctx.scale, bias_needs_grad)
        return *grads, None, None
