"""Attention in float64, written plainly and sharing no code with the package."""

import math

import torch


def reference(
    q,
    k,
    v,
    *,
    mask=None,
    key_mask=None,
    score_bias=None,
    causal=False,
    window=None,
    scale=None,
    softcap=None,
    sinks=None,
    cu_seqlens=None,
    dtype=torch.float64,
):
    """Return (out, lse, weights) for four-axis inputs and bool masks.

    With a half `dtype` this is plain PyTorch in that precision, whose error is the
    baseline for ours.
    """
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    (_, H, T, d_h), (_, H_kv, S, _) = q.shape, k.shape
    kv_head = [h // (H // H_kv) for h in range(H)]
    scale = d_h**-0.5 if scale is None else scale
    scores = torch.einsum("bhtd,bhsd->bhts", q * scale, k[:, kv_head])
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if score_bias is not None:
        scores = scores + with_head_axis(score_bias).to(dtype)

    allowed = scores > -math.inf
    slots = torch.arange(S, device=q.device)
    distance = torch.arange(S - T, S, device=q.device)[:, None] - slots
    if causal:
        allowed = allowed & (distance >= 0)
    if window is not None:
        allowed = allowed & (distance < window)
    if mask is not None:
        allowed = allowed & with_head_axis(mask)
    if key_mask is not None:
        allowed = allowed & key_mask[:, None, None, :]
    if cu_seqlens is not None:
        lengths = torch.as_tensor(cu_seqlens).diff().tolist()
        blocks = torch.block_diag(*(torch.ones(n, n) for n in lengths))
        allowed = allowed & blocks.to(allowed)

    if sinks is not None:  # one more key, which every query sees
        column = sinks.to(dtype).view(1, H, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, column], dim=-1)
        allowed = torch.cat([allowed, column > -math.inf], dim=-1)

    sees_a_key = allowed.any(dim=-1, keepdim=True)
    scores = torch.where(sees_a_key, torch.where(allowed, scores, -math.inf), 0)
    weights = scores.softmax(dim=-1)[..., :S] * sees_a_key
    lse = torch.where(sees_a_key[..., 0], scores.logsumexp(dim=-1), -math.inf)
    return torch.einsum("bhts,bhsd->bhtd", weights, v[:, kv_head]), lse, weights


def with_head_axis(x):
    return x[:, None] if x.ndim == 3 else x
