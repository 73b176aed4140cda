"""The kernel to read first. test_compiler.py compiles it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mha_lab import attention
from mha_lab.backends.kernels.minimal import causal_attention


@pytest.mark.parametrize(
    ("T", "d_h", "dtype"),
    [
        (1, 16, torch.float16),
        (64, 128, torch.float16),
        (150, 32, torch.float16),
        (97, 64, torch.bfloat16),
    ],
)
def test_it_matches_float64_on_views_of_any_length(device, T, d_h, dtype):
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        dtype = torch.float16  # a T4
    qkv = torch.randn(3, 2, T, 3, d_h, device=device).to(dtype).transpose(2, 3)
    exact = F.scaled_dot_product_attention(*qkv.double(), is_causal=True)
    eps = torch.finfo(dtype).eps
    assert_close(causal_attention(*qkv).double(), exact, atol=eps, rtol=eps)


@pytest.mark.parametrize("shape", [(0, 2, 5, 16), (1, 2, 0, 16)])
def test_no_tokens_give_no_output(shape):
    q = torch.empty(shape).half()
    assert causal_attention(q, q, q).shape == shape


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q[:, :, 1:], k, v),
        lambda q, k, v: (q, k[:, :1], v[:, :1]),
        lambda q, k, v: (q, k, v[..., :16]),
        lambda *qkv: [x[..., :24] for x in qkv],
        lambda *qkv: [x.float() for x in qkv],
        lambda q, k, v: (q.requires_grad_(), k, v),
    ],
    ids=["T < S", "GQA", "d_v", "d_h 24", "float32", "gradient"],
)
def test_what_it_cannot_do_is_refused_and_the_advice_works(change):
    qkv = change(*(torch.randn(1, 2, 20, 32).half() for _ in range(3)))
    with pytest.raises((ValueError, NotImplementedError), match='backend="triton"'):
        causal_attention(*qkv)
    assert attention(*qkv, causal=True, backend="triton").isfinite().all()
