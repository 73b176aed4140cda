"""PyTorch's scaled_dot_product_attention, given this package's meanings."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mha_lab._checks.memory import check_fits
from mha_lab._torch import tracing
from mha_lab._torch.precision import score_dtype
from mha_lab.backends import padding
from mha_lab.backends.call import Call, with_positive_scale

LACKS = ("lse", "weights", "softcap", "sinks", "cu_seqlens")


@padding.ignored_by
def attend(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, None]:
    if call.bias is not None:
        # GPU kernels want the bias in q's dtype, and rounding it would move scores.
        q, k, v = (x.to(score_dtype(x.dtype)) for x in (q, k, v))
    q, scale = with_positive_scale(q, call.scale)
    if _falls_back_to_the_formula(q, k, v, call):
        shape = *q.shape[:3], k.shape[2]
        check_fits("score matrix", shape, q, share=2, use=call.in_linear_memory)

    is_causal = _is_plain_causal(call)
    mask, empty = (None, None) if is_causal else _one_mask(q, call)
    if _gqa_would_materialize(q, k, mask):
        group = q.shape[1] // k.shape[1]
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))  # O(S), not O(T·S)
    sdpa = partial(
        F.scaled_dot_product_attention,
        attn_mask=mask,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=not tracing.statically_true(q.shape[1] == k.shape[1]),
    )
    out = sdpa(q, k, v, dropout_p=call.dropout_p)

    # SDPA hides a key by adding -inf, and NaN - inf is NaN, so one broken key can
    # spoil rows that never see it. On a GPU, looking would stall every call.
    if tracing.is_cheap_to_read(out) and out.sum().isnan():
        broken = ~k.isfinite()
        out = sdpa(q, k.masked_fill(broken, 0), v, dropout_p=call.dropout_p)
        # With equal scores, each query averages `broken` over the keys that it sees.
        seen = sdpa(torch.zeros_like(q), torch.zeros_like(k), broken.to(k.dtype))
        out = out.masked_fill(seen.any(dim=-1, keepdim=True), math.nan)
    return out if empty is None else out.masked_fill(empty, 0), None


def _is_plain_causal(call: Call) -> bool:
    """Whether SDPA's `is_causal` says it all.

    That lines up the first query with the first key, and we line up the last ones, so
    the two agree only when T == S.
    """
    rules = call.rules
    others = rules.mask, rules.key_mask, rules.window, call.bias
    only_causal = rules.causal and all(x is None for x in others)
    return only_causal and tracing.statically_true(rules.T == rules.S)


def _one_mask(q: Tensor, call: Call) -> tuple[Tensor | None, Tensor | None]:
    """SDPA's single mask, and the rows that see no key.

    Kernels disagree about such rows, so we open them here and zero them afterwards.
    """
    rules, bias = call.rules, call.bias
    shapes = [x.shape for x in (rules.mask, rules.key_mask, bias) if x is not None]
    if not (shapes or rules.causal):
        return None, None
    if not tracing.is_recording():
        shapes.append(torch.Size((1, 1, rules.T if rules.causal else 1, rules.S)))
        shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        # SDPA turns our bools into floats.
        check_fits("mask", shape, q, share=2, use=call.in_linear_memory)

    allowed = rules.allowed()
    if bias is not None:
        bias = bias.to(q.dtype)
        mask = bias if allowed is None else torch.where(allowed, bias, -math.inf)
        empty = mask.isneginf().all(dim=-1, keepdim=True)
        mask = mask.masked_fill(empty, 0)
        if not tracing.statically_true(rules.S == 0):
            # A shift leaves the softmax alone. Without it, a row of -1e9 would round
            # the logsumexp that SDPA's backward pass recomputes the weights from.
            mask = mask - mask.detach().amax(dim=-1, keepdim=True)
    elif allowed is not None:
        empty = ~allowed.any(dim=-1, keepdim=True)
        mask = allowed | empty
    else:  # one new token, which sees the whole cache
        return None, None
    # GPU kernels read the key axis with stride 1, so it may not be broadcast.
    return mask.expand(-1, -1, -1, rules.S).contiguous(), empty


def _gqa_would_materialize(q: Tensor, k: Tensor, mask: Tensor | None) -> bool:
    """On CUDA, the flash kernel alone has GQA. It takes no mask, float32 or T4."""
    if not q.is_cuda or q.shape[1] == k.shape[1]:
        return False
    too_old = torch.cuda.get_device_capability(q.device)[0] < 8
    return too_old or mask is not None or q.dtype not in (torch.float16, torch.bfloat16)


def _falls_back_to_the_formula(q: Tensor, k: Tensor, v: Tensor, call: Call) -> bool:
    """Whether PyTorch has no fused CPU kernel for this, and materializes the scores."""
    learned_bias = call.bias is not None and call.bias.requires_grad
    odd_layout = q.shape[3] != v.shape[3] or any(x.stride(3) != 1 for x in (q, k, v))
    return q.is_cpu and (call.dropout_p > 0 or learned_bias or odd_layout)
