"""Softmax with no running max: right when it is taken, and dropped when unsafe."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from mha_lab import attention
from mha_lab.backends import shortcut
from tests.backends.harness import (
    assert_error_at_most_twice_plain_pytorchs,
    assert_matches_reference,
    backend_results,
    random_qkv,
    reference_results,
)
from tests.reference import reference

T = 16  # four tiles of four queries


@pytest.fixture(autouse=True)
def tries(monkeypatch, tile_size):
    """For each try at the shortcut, whether its result was kept."""
    tile_size(4, 4)
    kept, real = [], shortcut.sums_without_max

    def spy(*arguments):
        sums = real(*arguments)
        kept.append(sums is not None)
        return sums

    monkeypatch.setattr(shortcut, "sums_without_max", spy)
    return kept


def raised_by(offset, dtype=torch.float32):
    """q, k and v whose scores, at scale 1, are small numbers plus `offset`."""
    q, k, v = random_qkv(1, 2, 1, T, T, 4, dtype=dtype)
    q[..., 0], k[..., 0] = offset, 1
    return q, k, v


def assert_as_exact_as_its_scores(qkv, offset):
    """A score near `offset` is rounded by about eps · offset, on any backend."""
    ours = backend_results("tiled", qkv, {"scale": 1.0})
    allowed = 2 * torch.finfo(qkv[0].dtype).eps * (abs(offset) + 10)
    for name, exact in reference_results("tiled", qkv, {"scale": 1.0}).items():
        assert (ours[name] - exact).norm() <= allowed * exact.norm(), name


def causal(q, k, v):
    return attention(q, k, v, causal=True, backend="tiled")


@pytest.mark.parametrize(
    ("dtype", "offset", "safe"),
    [(torch.float32, x, True) for x in (-10, 0, 55)]
    + [(torch.float32, x, False) for x in (-120, -95, -25, 80, 100)]
    + [(torch.float64, x, True) for x in (-30, 600)]
    + [(torch.float64, x, False) for x in (-740, 720)],
)
def test_it_is_kept_only_while_the_sums_are_in_range(tries, dtype, offset, safe):
    assert_as_exact_as_its_scores(raised_by(offset, dtype), offset)
    assert tries == ([True] * 4 if safe else [False])


@pytest.mark.parametrize("offset", [-100, 100])
def test_one_bad_row_ends_it_for_the_rest_of_the_call(tries, offset):
    q, k, v = raised_by(0)
    q[0, 1, 6, 0] = offset
    assert_as_exact_as_its_scores((q, k, v), offset)
    assert tries == [True, False]


def test_a_row_with_no_key_is_still_zeros(tries):
    real = torch.arange(T) >= 2
    qkv = random_qkv(1, 2, 1, T, T)
    assert_matches_reference("tiled", qkv, causal=True, key_mask=real[None])
    assert tries == [False]


def test_huge_values_do_not_overflow_under_a_finite_sum(tries):
    q, k, v = raised_by(50)
    out = attention(q, k, v * 1e30, scale=1.0, backend="tiled")
    assert_close(out / 1e30, reference(q, k, v, scale=1.0)[0].float())
    assert tries == [False]


def test_a_sum_at_the_top_of_the_range_has_a_gradient():
    # Eight terms of about 2¹²⁵: the sum is just finite, but its log₂ rounds up to 128.
    q, k, v = random_qkv(1, 1, 1, T, 8, 1)
    q[:], k[:] = 1, 125
    k[0, 0, 0] -= 2**-16
    ours = backend_results("tiled", (q, k, v * 1e-3), {"scale": math.log(2)})
    assert all(x.isfinite().all() for x in ours.values())


@settings(max_examples=60)
@given(offset=st.integers(-130, 130), size=st.integers(-25, 35), seed=st.integers(0, 9))
def test_any_size_of_scores_and_values(offset, size, seed):
    torch.manual_seed(seed)
    q, k, v = raised_by(offset)
    out = attention(q, k, v * 10.0**size, scale=1.0, backend="tiled") / 10.0**size
    assert_close(out, reference(q, k, v, scale=1.0)[0].float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_get_the_range_of_float32(tries, dtype):
    assert_error_at_most_twice_plain_pytorchs("tiled", raised_by(20, dtype), scale=1.0)
    assert tries == [True] * 4


@pytest.mark.parametrize("queries", [1, T - 1])
def test_a_short_call_never_risks_doing_its_work_twice(tries, queries):
    causal(*random_qkv(T=queries, S=T))
    assert tries == []


def exported(inputs):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return causal(q, k, v)

    return torch.export.export(Model(), inputs).module()


@pytest.mark.parametrize("record", [exported, lambda inputs: make_fx(causal)(*inputs)])
def test_a_graph_recorded_on_small_scores_serves_large_ones(record):
    graph, large = record(raised_by(0)), raised_by(200)
    expected = reference(*large, causal=True)[0].float()
    assert_close(graph(*large), expected, atol=1e-4, rtol=0)


def test_tensors_that_hold_no_numbers_still_pass_through():
    with FakeTensorMode():
        assert causal(*raised_by(0)).shape == (1, 2, T, 4)


def test_it_adds_no_graph_break():
    qkv = random_qkv(1, 1, 1, T, T)
    whole = torch.compile(causal, fullgraph=True, backend="eager")
    assert_close(whole(*qkv), reference(*qkv, causal=True)[0].float())
