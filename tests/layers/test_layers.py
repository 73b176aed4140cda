"""What the three layers share."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mha_lab import (
    MultiHeadAttention,
    MultiHeadAttentionFromScratch,
    SingleHeadAttention,
)


@pytest.fixture(
    params=[SingleHeadAttention, MultiHeadAttentionFromScratch, MultiHeadAttention]
)
def make(request):
    """Builds a layer whose output is as wide as its input."""
    if request.param is SingleHeadAttention:
        return lambda d_model, num_heads: SingleHeadAttention(d_model)
    return request.param


def test_single_head_matches_pytorch():
    layer, x = SingleHeadAttention(8, head_dim=3), torch.randn(2, 5, 8)
    q, k, v = layer.w_q(x), layer.w_k(x), layer.w_v(x)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_close(layer(x, torch.ones(5, 5).tril()), expected)


@pytest.mark.parametrize("H", [1, 2, 12])
def test_from_scratch_matches_pytorch_and_the_full_layer(H):
    theirs = nn.MultiheadAttention(12, H, bias=False, batch_first=True)
    scratch, full = MultiHeadAttentionFromScratch(12, H), MultiHeadAttention(12, H)
    scratch.load_state_dict(MultiHeadAttention.from_torch(theirs).state_dict())
    full.load_state_dict(scratch.state_dict())
    x = torch.randn(2, 5, 12, requires_grad=True)
    mask = (torch.rand(2, 5, 5) < 0.5) | torch.eye(5, dtype=torch.bool)  # [B,T,S]
    expected, _ = theirs(x, x, x, attn_mask=~mask.repeat_interleave(H, dim=0))
    (expected_grad,) = torch.autograd.grad(expected.square().sum(), x)
    for layer in (scratch, full):
        out = layer(x, mask=mask)
        assert_close(out, expected)
        assert_close(torch.autograd.grad(out.square().sum(), x)[0], expected_grad)
    assert sum(p.numel() for p in scratch.parameters()) == 4 * 12**2


def test_left_padding_gives_zeros_and_finite_gradients(make):
    layer, x = make(8, 2), torch.randn(1, 4, 8, requires_grad=True)
    out = layer(x, mask=torch.ones(4, 4).tril() * torch.tensor([0, 0, 1, 1]))
    out.sum().backward()
    assert not out[:, :2].any() and out[:, 2:].all()
    assert all(p.grad.isfinite().all() for p in (x, *layer.parameters()))


def test_float16_does_not_overflow(make):
    layer, x = make(64, 1).half(), torch.full((1, 3, 64), 32.0).half()
    for weight in layer.parameters():
        nn.init.eye_(weight)
    assert_close(layer(x), x)


def test_mask_rules_are_shared(make):
    layer, x = make(8, 2), torch.randn(3, 4, 8)
    lower = torch.ones(4, 4).tril()
    for spelling in (lower.numpy(), lower.int().tolist(), lower.expand(3, 1, 4, 4)):
        assert_close(layer(x, mask=spelling), layer(x, mask=lower.bool()))
    with pytest.raises(ValueError, match="score_bias="):
        layer(x, mask=lower.log())
    with pytest.raises(ValueError, match="key_mask="):
        layer(x, mask=torch.ones(3, 4))


def test_wrong_inputs_are_named(make):
    with pytest.raises(ValueError, match=r"\[None\]"):
        make(8, 2)(torch.zeros(4, 8))
    with pytest.raises(ValueError, match="d_model=8"):
        make(8, 2)(torch.zeros(1, 8, 4))


@pytest.mark.parametrize(
    "layer",
    [MultiHeadAttention, MultiHeadAttentionFromScratch],
    ids=["full", "scratch"],
)
@pytest.mark.parametrize("H", [0, -2, 3])
def test_impossible_head_counts(layer, H):
    with pytest.raises(ValueError, match="num_heads"):
        layer(8, H)


def test_deepcopy_and_saved_state_dict(make):
    layer, other, x = make(8, 2), make(8, 2), torch.randn(1, 3, 8)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    other.load_state_dict(state)
    assert torch.equal(other(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_version_1_state_dicts_load():
    """Readers have these on disk: a new layout needs a migration, not a new test."""

    def weights(**shapes):
        return {f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}

    square = weights(w_q=(8, 8), w_k=(8, 8), w_v=(8, 8), w_o=(8, 8))
    grouped = weights(w_q=(12, 8), w_k=(6, 8), w_v=(6, 8), w_o=(8, 12))
    grouped |= {n.replace("weight", "bias"): w[:, 0] for n, w in grouped.items()}
    for layer, state in [
        (SingleHeadAttention(8, 3), weights(w_q=(3, 8), w_k=(3, 8), w_v=(3, 8))),
        (MultiHeadAttentionFromScratch(8, 2), square),
        (MultiHeadAttention(8, 2, rope_base=1e4), square),
        (MultiHeadAttention(8, 4, 2, head_dim=3, bias=True), grouped),
    ]:
        layer.load_state_dict(state)
        assert_close(dict(layer.state_dict()), state)


def test_trains_under_autocast(make):
    layer, x, losses = make(16, 2), torch.randn(2, 4, 16), []
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.03)
    for _ in range(60):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(layer(x, mask=torch.ones(4, 4).tril()), x)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.3 * losses[0]
