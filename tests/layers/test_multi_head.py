import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mha_lab import KVCache, MultiHeadAttention, apply_rope
from tests.reference import reference


def test_grouped_heads_with_rope_match_the_reference():
    layer = MultiHeadAttention(10, 6, 2, head_dim=4, bias=True, rope_base=50.0).double()
    x, bias = torch.randn(2, 5, 10).double(), torch.randn(1, 6, 5, 5)
    q, k, v = (
        w(x).unflatten(2, (-1, 4)).transpose(1, 2)
        for w in (layer.w_q, layer.w_k, layer.w_v)
    )
    q, k = (apply_rope(y, torch.arange(5), base=50.0) for y in (q, k))
    heads, _, weights = reference(q, k, v, causal=True, score_bias=bias)
    expected = layer.w_o(torch.cat(heads.unbind(dim=1), dim=-1))
    result = layer(x, causal=True, score_bias=bias, return_weights=True)
    assert_close(result, (expected, weights))


def test_a_decoded_token_is_rotated_by_its_place_after_the_cache():
    layer, x = MultiHeadAttention(8, 2, rope_base=1e4), torch.randn(1, 5, 8)
    cache = KVCache()
    layer(x[:, :4], causal=True, cache=cache)
    last = layer(x[:, 4:], causal=True, cache=cache)
    assert_close(last, layer(x, causal=True)[:, 4:])


@pytest.mark.parametrize("backend", ["naive", "sdpa"])
def test_dropout_only_in_training(backend):
    layer = MultiHeadAttention(8, 2, dropout=0.5, backend=backend)
    x = torch.randn(2, 6, 8)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


def test_returned_weights_come_before_dropout_and_only_from_naive():
    layer, x = MultiHeadAttention(8, 2, dropout=0.5), torch.randn(2, 6, 8)
    assert_close(layer(x, return_weights=True)[1].sum(dim=-1), torch.ones(2, 2, 6))
    layer.backend = "tiled"
    with pytest.raises(NotImplementedError, match='"naive"'):
        layer.eval()(x, return_weights=True)


@pytest.mark.parametrize("prefill", [0, 2])
def test_a_failed_call_changes_no_cache(prefill):
    layer, x, cache = MultiHeadAttention(8, 2), torch.randn(1, 9, 8), KVCache()
    if prefill:
        layer(x[:, :prefill], causal=True, cache=cache)
    for wrong in ({"mask": torch.ones(3, 3)}, {"window": 2}, {"key": x}):
        with pytest.raises(ValueError):
            layer(-x[:, prefill:], cache=cache, **wrong)
        assert cache.length == prefill
    out = layer(x[:, prefill:], causal=True, cache=cache)
    assert_close(out, layer(x, causal=True)[:, prefill:])


def test_cross_attention_reads_values_from_key_and_refuses_rope():
    x, memory = torch.randn(2, 3, 8), torch.randn(2, 5, 8)
    layer = MultiHeadAttention(8, 2)
    assert torch.equal(layer(x, memory), layer(x, memory, memory))
    with pytest.raises(ValueError, match="Cross-attention"):
        MultiHeadAttention(8, 2, rope_base=1e4)(x, memory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_heads": 3}, r"\[1, 2, 4\]"),
        ({"num_kv_heads": 0}, "1 or more"),
        ({"head_dim": 3, "rope_base": 1e4}, "even head_dim"),
        ({"dropout": 1.5}, "from 0 to 1"),
        ({"backend": "cuda"}, "naive"),
    ],
)
def test_wrong_options_fail_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        MultiHeadAttention(8, 4, **options)


def test_from_torch_copies_dtype_mode_and_dropout():
    theirs = nn.MultiheadAttention(8, 2, 0.3, batch_first=True).double().eval()
    ours = MultiHeadAttention.from_torch(theirs)
    assert (ours.dropout, ours.training) == (0.3, False)
    assert all(p.dtype == torch.float64 and p.requires_grad for p in ours.parameters())
    nn.init.zeros_(ours.w_q.weight)
    assert theirs.in_proj_weight.all()


def test_from_torch_refuses_time_first_with_advice_that_works():
    theirs, x = nn.MultiheadAttention(8, 2), torch.randn(5, 3, 8)
    expected = theirs(x, x, x)[0]
    with pytest.raises(ValueError, match="module.batch_first = True"):
        MultiHeadAttention.from_torch(theirs)
    theirs.batch_first = True
    ours = MultiHeadAttention.from_torch(theirs)
    assert_close(ours(x.transpose(0, 1)).transpose(0, 1), expected)


@pytest.mark.parametrize(
    "option", [{"kdim": 4}, {"vdim": 4}, {"add_bias_kv": True}, {"add_zero_attn": True}]
)
def test_from_torch_refuses_what_it_cannot_match(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        MultiHeadAttention.from_torch(nn.MultiheadAttention(8, 2, **option))


@pytest.mark.parametrize("method", ["mean", "first"])
def test_to_gqa_pools_neighbouring_heads(method):
    layer = MultiHeadAttention(8, 4, bias=True, backend="tiled").double().eval()
    grouped = layer.to_gqa(2, method)
    assert (grouped.num_kv_heads, layer.num_kv_heads) == (2, 4)
    assert (grouped.backend, grouped.w_k.training) == ("tiled", False)
    # Write the pooled heads back into the original: it must then be the same layer.
    with torch.no_grad():
        for p in (*layer.w_k.parameters(), *layer.w_v.parameters()):
            for a, b in ((p[0:2], p[2:4]), (p[4:6], p[6:8])):
                a[:] = b[:] = (a + b) / 2 if method == "mean" else a.clone()
    x = torch.randn(2, 5, 8).double()
    assert_close(grouped(x), layer(x))


def test_to_gqa_random_keeps_only_the_queries_and_output():
    layer = MultiHeadAttention(8, 4)
    fresh = layer.to_gqa(4, "random")
    assert torch.equal(fresh.w_q.weight, layer.w_q.weight)
    assert fresh.w_q.weight is not layer.w_q.weight
    assert not torch.equal(fresh.w_k.weight, layer.w_k.weight)
    assert 0 < fresh.w_k.weight.abs().max() <= 8**-0.5
    with pytest.raises(ValueError, match="present num_kv_heads=2"):
        layer.to_gqa(2).to_gqa(4)
    with pytest.raises(ValueError, match='"mean", "first" or "random"'):
        layer.to_gqa(2, "median")


def test_to_gqa_leaves_a_frozen_layer_frozen():
    grouped = MultiHeadAttention(8, 4).requires_grad_(False).to_gqa(2)
    assert not any(p.requires_grad for p in grouped.parameters())


def test_a_mask_in_the_place_of_key_is_named():
    with pytest.raises(TypeError, match="mask="):
        MultiHeadAttention(8, 2)(torch.zeros(1, 3, 8), torch.ones(3, 3).bool())
