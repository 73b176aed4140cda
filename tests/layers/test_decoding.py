"""A layer and its cache in real decoding loops, and in the hands of habit."""

import copy
import gc
import math
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mha_lab import KVCache, MultiHeadAttention
from mha_lab.measure import peak_bytes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BACKENDS = ["naive", "tiled", "sdpa"]
VOCABULARY = 11


def make_layer(backend="naive"):
    return MultiHeadAttention(16, 4, 2, rope_base=1e4, backend=backend)


class Model(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.layers = nn.ModuleList(make_layer(backend) for _ in range(2))

    def forward(self, ids, caches=(None, None)):
        x = self.embed(ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = x + 4 * layer(x, causal=True, cache=cache)
        return self.head(x).log_softmax(dim=-1)


@pytest.mark.parametrize("max_len", [None, 12])
@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_beam_search_equals_full_passes(backend, max_len):
    model, caches = Model(backend), [KVCache(max_len), KVCache(max_len)]
    ids = new = torch.randint(VOCABULARY, (1, 4))
    scores, parents = torch.zeros(1), []
    for _ in range(8):
        log_p = model(new, caches)[:, -1]
        assert_close(log_p, model(ids)[:, -1])
        scores, best = (scores[:, None] + log_p).flatten().topk(3)
        parent, new = best // VOCABULARY, best[:, None] % VOCABULARY
        ids = torch.cat([ids[parent], new], dim=1)
        parents.append(parent.tolist())
        for cache in caches:
            cache.reorder(parent)
    assert any(parent != [0, 1, 2] for parent in parents[1:])


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_rolling_back_rejected_drafts_equals_a_full_pass(backend):
    model, caches = Model(backend), [KVCache(), KVCache()]
    ids, kept = torch.zeros(2, 0, dtype=torch.int64), []
    for accepted in (0, 4, 1, 0, 3, 2):
        draft = torch.randint(VOCABULARY, (2, 4))
        kept.append(model(draft, caches)[:, :accepted])
        ids = torch.cat([ids, draft[:, :accepted]], dim=1)
        for cache in caches:
            cache.crop(ids.shape[1])
    assert_close(torch.cat(kept, dim=1), model(ids))


def pickled(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize("second", [lambda _: make_layer(), copy.deepcopy, pickled])
def test_a_cache_refuses_any_layer_but_its_first(second):
    layer, cache, x = make_layer(), KVCache(), torch.randn(1, 6, 16)
    layer(x[:, :4], causal=True, cache=cache)
    with pytest.raises(ValueError, match="each layer its own"):
        second(layer)(x[:, 4:], causal=True, cache=cache)
    step = layer(x[:, 4:], causal=True, cache=cache)
    assert_close(step, layer(x, causal=True)[:, 4:])


def test_even_when_that_layer_is_gone_or_its_tokens_are():
    cache, x = KVCache(), torch.randn(1, 3, 16)
    make_layer()(x, cache=cache)
    gc.collect()
    cache.crop(0)
    with pytest.raises(ValueError, match="another layer"):
        make_layer()(x, cache=cache)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copied_or_reset_cache_takes_a_new_owner(duplicate):
    layer, cache, x = make_layer(), KVCache(), torch.randn(1, 6, 16)
    with pytest.raises(ValueError, match="window"):  # a failed call claims nothing
        make_layer()(x, window=2, cache=cache)
    layer(x[:, :4], causal=True, cache=cache)
    twin, fork = copy.deepcopy(layer), duplicate(cache)
    step = twin(x[:, 4:], causal=True, cache=fork)
    assert_close(step, layer(x, causal=True)[:, 4:])
    with pytest.raises(ValueError, match="another layer"):
        layer(x[:, 4:], causal=True, cache=fork)
    cache.reset()
    other = make_layer()
    assert_close(other(x, causal=True, cache=cache), other(x, causal=True))


@pytest.mark.parametrize("release", ["first", "second"])
def test_what_each_release_pickled_goes_on_decoding(release):
    file = Path(__file__).with_name("released") / f"{release}.pt"
    saved = torch.load(file, weights_only=False)
    layer, cache, x, out = (saved[key] for key in ("layer", "cache", "x", "out"))
    assert (cache.length, cache.max_len) == (4, 8)
    assert_close(layer(x[:, 4:], causal=True, cache=cache), out[:, 4:])
    assert_close(layer(x, causal=True, cache=saved["empty"]), out)
    with pytest.raises(ValueError, match="another layer"):
        copy.deepcopy(layer)(x[:, :1], causal=True, cache=cache)


@pytest.mark.parametrize("backend", BACKENDS)
@given(data=st.data(), max_len=st.sampled_from([None, 40]))
@torch.no_grad()
def test_padding_stays_hidden_through_any_history(backend, data, max_len):
    layer, cache = make_layer(backend), KVCache(max_len)
    x, real = torch.zeros(2, 0, 16), torch.zeros(2, 0, dtype=torch.bool)
    steps = st.sampled_from(["masked", "step", "step", "crop", "reorder", "pickle"])
    for step in ["masked", *data.draw(st.lists(steps, max_size=7)), "step"]:
        B, S = real.shape
        if step == "crop":
            cache.crop(length := data.draw(st.integers(0, S)))
            x, real = x[:, :length], real[:, :length]
        elif step == "reorder":
            rows = data.draw(st.lists(st.integers(0, B - 1), min_size=1, max_size=3))
            cache.reorder(rows)
            x, real = x[rows], real[rows]
        elif step == "pickle":
            cache = pickled(cache)
        else:
            new = torch.randn(B, T := data.draw(st.integers(1, 4)), 16)
            real, key_mask = nn.functional.pad(real, (0, T), value=True), None
            if step == "masked":
                real &= torch.rand(B, S + T) < 0.7  # it may hide cached tokens too
                new[~real[:, S:]] = math.nan
                key_mask = real.clone()
            out = layer(new, key_mask=key_mask, causal=True, cache=cache)
            if key_mask is not None:
                key_mask.fill_(True)  # the caller's to reuse
            x = torch.cat([x, new.nan_to_num()], dim=1)
            assert_close(out, layer(x, key_mask=real, causal=True)[:, S:])


def test_a_key_mask_over_all_the_tokens_has_the_last_word():
    layer, cache, x = make_layer(), KVCache(), torch.randn(1, 5, 16)
    layer(x[:, :3], key_mask=[[0, 1, 1]], causal=True, cache=cache)
    with pytest.raises(ValueError, match="window"):
        layer(x[:, 3:4], key_mask=[[0, 0, 0, 1]], window=2, cache=cache)
    assert cache.key_mask.tolist() == [[False, True, True]]
    step = layer(x[:, 3:], key_mask=torch.ones(1, 5), causal=True, cache=cache)
    assert_close(step, layer(x, causal=True)[:, 3:])


def test_another_batch_size_is_named_whatever_the_cache_remembers():
    layer, cache = make_layer(), KVCache()
    layer(torch.randn(2, 2, 16), key_mask=[[0, 1], [1, 1]], cache=cache)
    with pytest.raises(ValueError, match=r"reset\(\)"):
        layer(torch.full((3, 1, 16), math.nan), cache=cache)


def test_passing_the_whole_sequence_again_is_told():
    layer, cache, x = make_layer(), KVCache(), torch.randn(1, 6, 16)
    layer(x[:, :5], causal=True, cache=cache)
    with pytest.warns(UserWarning, match=r"x\[:, cache.length:\]"):
        layer(x, causal=True, cache=cache)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_first_call_has_true_gradients_and_a_later_one_raises(backend):
    layer, cache = make_layer(backend), KVCache()
    x = torch.randn(2, 5, 16, requires_grad=True)
    outs = [layer(x, causal=True, cache=c) for c in (cache, None)]
    step = layer(x[:, :1], causal=True, cache=cache)  # must not disturb them
    inputs = x, *layer.parameters()
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs))
    with pytest.raises(NotImplementedError, match=r"cache.detach\(\)"):
        step.sum().backward()


@pytest.mark.parametrize("way", ["no_grad", "detach", "crop"])
def test_constant_tokens_need_no_warning(way):
    layer, cache = make_layer(), KVCache()
    prompt, new = torch.randn(1, 4, 16), torch.randn(1, 2, 16, requires_grad=True)
    with torch.set_grad_enabled(way == "detach"):
        layer(prompt, causal=True, cache=cache)
    if way == "detach":
        cache.detach()
    elif way == "crop":
        layer(-new, causal=True, cache=cache)
        cache.crop(4)
    step = layer(new, causal=True, cache=cache)
    whole = layer(torch.cat([prompt, new], dim=1), causal=True)[:, 4:]
    inputs = new, layer.w_q.weight  # neither reaches the prompt's keys and values
    assert_close(
        *(torch.autograd.grad(x.square().sum(), inputs) for x in (step, whole))
    )


@pytest.mark.parametrize("duplicate", [None, copy.deepcopy])
def test_a_learned_prefix_in_a_frozen_layer_loses_no_gradient_in_silence(duplicate):
    layer, cache = make_layer().requires_grad_(False), KVCache()
    prefix = torch.randn(1, 3, 16, requires_grad=True)
    first = layer(prefix, causal=True, cache=cache)
    cache = duplicate(cache) if duplicate else cache
    loss = first.sum() + layer(torch.randn(1, 1, 16), causal=True, cache=cache).sum()
    with pytest.raises(NotImplementedError, match="earlier call"):
        loss.backward() if duplicate else torch.autograd.grad(loss, prefix)


def test_decoding_with_gradients_on_keeps_no_graph_of_later_steps():
    layer, cache = make_layer(), KVCache()
    layer(torch.randn(1, 3, 16), causal=True, cache=cache)
    token = torch.randn(1, 1, 16, requires_grad=True)
    layer(token, causal=True, cache=cache)
    token = weakref.ref(token)
    assert token() is None


@pytest.mark.parametrize("chunks", [([0] * 4, [0] * 4), ([0], [0, 1, 2])])
def test_padding_or_a_separator_may_come_again(chunks):
    layer, cache, tokens = make_layer(), KVCache(), torch.randn(1, 3, 16)
    steps = [layer(tokens[:, ids], causal=True, cache=cache) for ids in chunks]
    assert_close(torch.cat(steps, 1), layer(tokens[:, sum(chunks, [])], causal=True))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_func_grad_and_forward_mode_pass_through_a_cache():
    layer, (x, tangent) = make_layer(), torch.randn(2, 1, 4, 16)

    def derivatives(new_cache):
        def loss(x):
            return layer(x, causal=True, cache=new_cache()).square().sum()

        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent)))
            return torch.func.grad(loss)(x), dual.tangent

    assert_close(derivatives(KVCache), derivatives(lambda: None))

    def in_two_calls(x):
        cache = KVCache()
        return sum(layer(y, causal=True, cache=cache).sum() for y in x.chunk(2, dim=1))

    with pytest.raises(NotImplementedError, match="earlier call"):
        torch.func.grad(in_two_calls)(x)
    with pytest.raises(NotImplementedError, match="earlier call"):
        torch.func.jvp(in_two_calls, (x,), (tangent,))


def test_a_backward_pass_through_overwritten_slots_raises():
    layer, cache, x = make_layer("tiled"), KVCache(), torch.randn(1, 5, 16)
    out = layer(x, causal=True, cache=cache)
    cache.crop(2)
    layer(x[:, :1], causal=True, cache=cache)
    with pytest.raises(RuntimeError, match="modified"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_would_append_twice_so_it_is_refused(reentrant):
    layer, cache, x = make_layer(), KVCache(), torch.randn(1, 3, 16).requires_grad_()
    out = checkpoint(lambda x: layer(x, cache=cache), x, use_reentrant=reentrant)
    with pytest.raises(NotImplementedError, match="checkpointing"):
        out.sum().backward()
    assert cache.length == 3


def test_reorder_spares_a_backward_pass_that_is_still_to_come():
    layer, cache, x = make_layer(), KVCache(10**6), torch.randn(2, 3, 16)
    outs = [layer(x.requires_grad_(), causal=True, cache=c) for c in (cache, None)]
    assert peak_bytes(lambda: cache.reorder([1, 0])) < 4 * cache.nbytes
    assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))
    longer = torch.cat([x.flip(0), torch.randn(2, 9, 16)], dim=1)
    step = layer(longer[:, 3:], causal=True, cache=cache)
    assert_close(step, layer(longer, causal=True)[:, 3:])


def test_an_interrupted_call_can_be_repeated():
    def interrupt(*_):
        raise KeyboardInterrupt

    layer, cache, x = make_layer(), KVCache(), torch.randn(1, 9, 16)
    layer(x[:, :2], causal=True, cache=cache)
    with layer.w_o.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        layer(x[:, 2:], causal=True, cache=cache)
    again = layer(x[:, 2:], causal=True, cache=cache)
    assert_close(again, layer(x, causal=True)[:, 2:])


@pytest.mark.parametrize("cache", [KVCache, [KVCache()], {}, True], ids=str)
def test_what_is_not_a_cache_is_refused(cache):
    with pytest.raises(TypeError, match=r"KVCache\(\)"):
        make_layer()(torch.randn(1, 2, 16), cache=cache)
