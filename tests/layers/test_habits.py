"""What PyTorch users do to any layer: each is right, or tells them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mha_lab import (
    MultiHeadAttention,
    MultiHeadAttentionFromScratch,
    SingleHeadAttention,
)

LAYERS = {
    "full": lambda: MultiHeadAttention(16, 4, 2, rope_base=1e4),
    "whiteboard": lambda: MultiHeadAttentionFromScratch(16, 4),
    "single": lambda: SingleHeadAttention(16),
}


@pytest.mark.parametrize("way", ["hook", "checkpoint", "cast"])
def test_x_three_times_stays_self_attention(way):
    layer, x = LAYERS["full"](), torch.randn(2, 5, 16, requires_grad=True)
    expected = layer(x)
    if way == "hook":
        layer.register_full_backward_hook(lambda *_: None)
        out = layer(x, x, x)
    elif way == "checkpoint":
        out = checkpoint(layer, x, x, x, use_reentrant=True)
    else:
        out = layer(*(x.double().float() for _ in range(3)))
    out.sum().backward()
    assert_close((out, x.grad), (expected, *torch.autograd.grad(expected.sum(), x)))


@pytest.mark.parametrize("kind", LAYERS)
def test_token_ids_and_other_dtypes_are_named(kind):
    layer, x = LAYERS[kind](), torch.randn(2, 5, 16).double()
    with pytest.raises(TypeError, match=r"^(x|query) .*token ids.*nn\.Embedding"):
        layer(torch.randint(9, (2, 5)))
    with pytest.raises(TypeError, match=r"^(x|query) is torch.float64.*torch.float32"):
        layer(x)
    assert_close(layer(x.to("cpu", torch.float32)), layer.double()(x).float())


def test_positions_without_rope_are_told():
    layer, x = MultiHeadAttention(16, 4), torch.randn(1, 3, 16)
    with pytest.warns(UserWarning, match="rope_base=") as caught:
        layer(x, positions=torch.arange(3))
    assert caught[0].filename == __file__


class Logged(nn.MultiheadAttention):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def test_a_subclass_is_copied_only_if_it_computes_the_same():
    quantizable = torch.ao.nn.quantizable.MultiheadAttention(16, 4, batch_first=True)
    with pytest.raises(ValueError, match="forward of its own"):
        MultiHeadAttention.from_torch(quantizable)
    theirs, x = Logged(16, 4, batch_first=True), torch.randn(2, 5, 16)
    assert_close(MultiHeadAttention.from_torch(theirs)(x), theirs(x, x, x)[0])


class SelfOnly(nn.MultiheadAttention):
    def forward(self, x):
        return 2 * super().forward(x, x, x)[0]


def test_a_subclass_that_cannot_be_tried_is_refused():
    with pytest.raises(ValueError, match="load its state_dict into a plain"):
        MultiHeadAttention.from_torch(SelfOnly(16, 4, batch_first=True))
