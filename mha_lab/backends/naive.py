"""Attention as the formula reads: softmax(scale · Q Kᵀ + bias) V."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mha_lab._checks.memory import check_fits
from mha_lab._torch.precision import score_dtype
from mha_lab.backends import padding, strict_zeros
from mha_lab.backends.call import Call

LACKS: tuple[str, ...] = ()  # the features that this backend refuses: none


@padding.ignored_by
def attend(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor | None]:
    check_scores_fit(q, k.shape[2], use=call.in_linear_memory)
    weights, lse = weights_and_lse(q, k, call)  # [B,H,T,S] and [B,H,T]
    weights = F.dropout(weights, call.dropout_p)
    return grouped_matmul(weights, v, call), lse  # [B,H,T,d_v]


def weights_and_lse(q: Tensor, k: Tensor, call: Call) -> tuple[Tensor, Tensor | None]:
    """softmax(softcap(scale · Q Kᵀ) + bias), with 0 where a query may not look."""
    q = q.to(score_dtype(q.dtype))
    scores = grouped_matmul(q * call.scale, k.mT, call)  # [B,H,T,S]
    allowed, packed = call.rules.allowed(), call.rules.spans is not None
    if call.softcap is not None:
        if packed and allowed is not None:  # a hidden NaN would return in tanh's slope
            scores = scores.masked_fill(~allowed, 0)
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.bias is not None:
        scores = scores + call.bias.to(q.dtype)
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -math.inf)
    weights = softmax(scores)
    if packed and allowed is not None:
        weights = weights.masked_fill(~allowed, 0)  # one NaN score fills its whole row
    return weights, logsumexp(scores) if call.needs_lse else None


def grouped_matmul(x: Tensor, shared: Tensor, call: Call) -> Tensor:
    """[B,H,T,m] @ [B,H_kv,m,n] → [B,H,T,n], without copying `shared` per head.

    The g query heads of a group all meet the same matrix, so einsum stacks their rows
    and multiplies once.
    """
    groups = x.unflatten(1, (shared.shape[1], -1))  # [B,H_kv,g,T,m]
    shared = shared.to(x.dtype)
    if call.rules.spans is not None:  # a packed sequence keeps its NaN to itself
        each = shared[:, :, None].expand(-1, -1, groups.shape[2], -1, -1)
        return strict_zeros.matmul(groups, each).flatten(1, 2)
    return torch.einsum("bhgtm,bhmn->bhgtn", groups, shared).flatten(1, 2)


def softmax(scores: Tensor) -> Tensor:
    """Softmax over the keys; a row that is all -inf gives zeros rather than NaN."""
    empty = scores.isneginf().all(dim=-1, keepdim=True)
    # Fill the row before the softmax too, or the NaN returns in the gradient.
    return scores.masked_fill(empty, 0).softmax(dim=-1).masked_fill(empty, 0)


def logsumexp(scores: Tensor) -> Tensor:
    """Logsumexp over the keys; a row of -inf gets a zero gradient rather than NaN."""
    empty = scores.isneginf().all(dim=-1, keepdim=True)
    lse = scores.masked_fill(empty, 0).logsumexp(dim=-1)
    return lse.masked_fill(empty.squeeze(-1), -math.inf)


def check_scores_fit(q: Tensor, S: int, use: str | None) -> None:
    # With the weights, masked copies, dropout and gradients, up to eight are alive.
    like = q.new_empty((), dtype=score_dtype(q.dtype))
    check_fits("score matrix", (*q.shape[:3], S), like, share=8, use=use)
