import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mha_lab import KVCache
from mha_lab.measure import peak_bytes


def new(T, B=2, **like):
    return torch.randn(B, 3, T, 4, **like), torch.randn(B, 3, T, 5, **like)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=8), st.sampled_from([None, 48]))
def test_holds_what_was_appended_and_earlier_views_stay_true(lengths, max_len):
    cache, chunks = KVCache(max_len), [new(T) for T in lengths]
    returned = [cache.update(*chunk) for chunk in chunks]
    for n, (k, v) in enumerate(returned, start=1):
        expected = [torch.cat(parts, dim=2) for parts in zip(*chunks[:n], strict=True)]
        assert_close([k, v], expected, atol=0, rtol=0)
    assert cache.length == sum(lengths)
    assert cache.nbytes == 2 * 3 * sum(lengths) * (4 + 5) * 4


@pytest.mark.parametrize(("max_len", "most_copied"), [(None, 2000), (1000, 0)])
def test_appending_does_not_copy_the_history_at_each_token(max_len, most_copied):
    cache, token = KVCache(max_len), new(1)
    last, copied = cache.update(*token)[0], 0
    for _ in range(999):
        k, _ = cache.update(*token)
        copied += last.shape[2] if k.data_ptr() != last.data_ptr() else 0
        last = k
    assert copied <= most_copied


def test_gradients_reach_the_new_tokens_and_are_refused_for_earlier_ones():
    cache, (k, v) = KVCache(), new(2, requires_grad=True)
    cache.update(*new(3))
    keys, values = cache.update(k, v)
    grads = torch.autograd.grad(keys.square().sum() + values.square().sum(), (k, v))
    assert_close(grads, (2 * k, 2 * v))
    assert not cache.keys.requires_grad
    with pytest.raises(NotImplementedError, match="no_grad"):
        cache.update(*new(1))[0].sum().backward()


@pytest.mark.parametrize("rows", [[1, 1, 0, 2], [2, 0]])
def test_reorder_works_in_proportion_to_the_tokens_held(rows):
    cache, (k, _) = KVCache(max_len=20480), (first := new(100, B=4))
    cache.update(*first)
    assert peak_bytes(lambda: cache.reorder(rows)) < 2 * cache.nbytes
    assert_close(cache.keys, k[rows])


def test_a_refused_update_changes_nothing():
    cache, first = KVCache(max_len=3), new(2)
    cache.update(*first)
    for chunk, message in [
        (new(2), "max_len=3"),
        (new(1, B=1), "reset"),
        (new(1, dtype=torch.float64), "float64"),
        ((new(1)[0], new(2)[1]), "every key needs one value"),
        ((torch.zeros(2, 1, 4),) * 2, r"\[B,H_kv,T,d\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.update(*chunk)
    assert_close(cache.update(*new(0)), first)


def test_reset_takes_a_new_shape_and_spares_old_views():
    cache, first = KVCache(), new(2)
    held = cache.update(*first)
    cache.reset()
    assert (cache.length, cache.nbytes) == (0, 0)
    assert cache.update(*new(1, B=5))[0].shape == (5, 3, 1, 4)
    assert_close(held, first)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way_and_inference_mode_may_end(duplicate):
    cache, ours = KVCache(max_len=4), new(1)
    with torch.inference_mode():
        cache.update(*new(2))
        fork = duplicate(cache)
    k, _ = cache.update(*ours)
    forked, _ = fork.update(*new(1))
    assert_close(forked[:, :, :2], k[:, :, :2])
    assert_close(k[:, :, 2:], ours[0])


@given(st.data(), st.sampled_from([None, 40]))
def test_any_order_of_updates_crops_and_reorders_equals_plain_tensors(data, max_len):
    cache, expected = KVCache(max_len), new(3)
    cache.update(*expected)
    for step in data.draw(st.lists(st.sampled_from("ucr"), max_size=8)):
        B, _, S, _ = expected[0].shape
        if step == "u":
            chunk = new(data.draw(st.integers(0, 4)), B)
            cache.update(*chunk)
            expected = [torch.cat(x, dim=2) for x in zip(expected, chunk, strict=True)]
        elif step == "c":
            cache.crop(length := data.draw(st.integers(0, S)))
            expected = [x[:, :, :length] for x in expected]
        else:
            rows = st.lists(st.integers(0, B - 1), min_size=1, max_size=4)
            cache.reorder(index := data.draw(rows))
            expected = [x[index] for x in expected]
        assert_close([cache.keys, cache.values], list(expected), atol=0, rtol=0)
        assert cache.length == expected[0].shape[2]


def test_keys_and_values_are_views_and_crop_copies_nothing():
    cache = KVCache()
    assert cache.keys.numel() == cache.values.numel() == 0
    k, v = cache.update(*new(5))
    cache.crop(torch.tensor(2))
    assert (cache.keys.data_ptr(), cache.values.data_ptr()) == (
        k.data_ptr(),
        v.data_ptr(),
    )
    assert cache.keys.shape == (2, 3, 2, 4)


@pytest.mark.parametrize("form", [list, np.array, lambda x: torch.tensor(x).int()])
def test_reorder_takes_any_sequence_of_integers(form):
    cache, (k, _) = KVCache(), (first := new(2))
    cache.update(*first)
    cache.reorder(form([1, 1, 0]))
    assert_close(cache.keys, k[[1, 1, 0]])


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("crop", -1, r"cache\.length - n"),  # as transformers would take it
        ("crop", 4, "from 0 to the 3"),
        ("crop", 1.5, "whole number"),
        ("crop", torch.tensor([1, 2]), "key_mask="),
        ("reorder", [0, 2], "rows are 0 to 1"),
        ("reorder", [-1], "rows are 0 to 1"),
        ("reorder", [True, False], "nonzero"),
        ("reorder", torch.tensor([0, 2]) / 2, "use //"),
        ("reorder", [[0, 1]], "flatten"),
    ],
)
def test_a_bad_crop_or_reorder_says_why_and_changes_nothing(method, argument, message):
    cache, first = KVCache(), new(3)
    cache.update(*first)
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(cache, method)(argument)
    assert_close((cache.keys, cache.values), first)


def test_a_pickle_holds_only_the_filled_slots():
    cache, first = KVCache(max_len=10_000), new(2)
    cache.update(*first)
    assert len(saved := pickle.dumps(cache)) < 5000
    loaded = pickle.loads(saved)
    assert_close((loaded.keys, loaded.values), first)
    assert loaded.update(*new(9_998))[0].shape[2] == 10_000
