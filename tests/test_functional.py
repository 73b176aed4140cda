import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mha_lab import attention, attention_weights, merge_attention
from tests.backends.harness import random_qkv
from tests.reference import reference


def test_weights_match_the_reference():
    q, k, v = random_qkv()
    options = {"causal": True, "window": 4, "scale": 0.5}
    options |= {"key_mask": torch.rand(2, 9) < 0.5, "score_bias": torch.randn(7, 9)}
    options["mask"] = torch.arange(7)[:, None] > 0
    weights = attention_weights(q, k, **options)
    assert_close(weights, reference(q, k, v, **options)[2].float())
    assert not weights[:, :, 0].any()


def test_weights_keep_the_axes_and_dtype_of_q():
    q, k, _ = random_qkv(dtype=torch.bfloat16)
    assert attention_weights(q[:, 0], k[:, 0]).shape == (2, 7, 9)
    assert attention_weights(q[0, 0], k[0, 0]).shape == (7, 9)
    assert attention_weights(q, k).dtype == torch.bfloat16


@given(st.lists(st.integers(0, 9), max_size=4), st.randoms())
def test_merging_any_split_in_any_order_gives_the_whole(cuts, random):
    q, k, v = random_qkv(dtype=torch.float64)
    pieces = zip(*(x.tensor_split(sorted(cuts), dim=2) for x in (k, v)), strict=True)
    parts = [attention(30 * q, *kv, return_lse=True) for kv in pieces]
    random.shuffle(parts)
    while len(parts) > 1:
        parts.append(merge_attention(*parts.pop(0), *parts.pop(0)))
    assert_close(parts[0], reference(30 * q, k, v)[:2])


def test_merging_two_empty_parts_has_zero_gradients():
    out = torch.zeros(1, 2, dtype=torch.float16, requires_grad=True)
    lse = torch.full((1,), -math.inf, requires_grad=True)
    merged, merged_lse = merge_attention(out, lse, out, lse)
    assert merged.dtype == torch.float16 and not merged.any()
    assert merged_lse.item() == -math.inf
    (merged.sum() + merged_lse.sum()).backward()
    assert not out.grad.any() and not lse.grad.any()


@pytest.mark.parametrize(
    ("mark", "left"), [(math.inf, 0.0), (-math.inf, 0.0), (-math.inf, math.nan)]
)
def test_merging_ignores_a_part_with_no_keys_however_it_is_marked(mark, left):
    qkv = random_qkv(requires_grad=True)
    part = attention(*qkv, return_lse=True)
    empty = torch.full_like(part[0], left), torch.full_like(part[1], mark)
    for merged in (merge_attention(*part, *empty), merge_attention(*empty, *part)):
        assert_close(merged, part)
        grads = [
            torch.autograd.grad(out.sum() + lse.sum(), qkv, retain_graph=True)
            for out, lse in (merged, part)
        ]
        assert_close(*grads)
    out, lse = merge_attention(*empty, *empty)
    assert not out.any() and lse.isneginf().all()


def test_merge_names_the_shapes_it_wants():
    out, lse = torch.zeros(2, 3, 4), torch.zeros(2, 3)
    with pytest.raises(ValueError, match="in that order"):
        merge_attention(lse, out, lse, out)


Z = torch.zeros


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [[1.0]]}, TypeError, "torch.as_tensor"),
        ({"q": Z(2, 4, 7, 8).long()}, TypeError, r"q.float\(\)"),
        ({"v": Z(2, 2, 9, 8).half()}, TypeError, "v is torch.float16"),
        ({"k": Z(2, 2, 9, 8, device="meta")}, ValueError, "k is on meta"),
        ({"q": Z(4, 7, 8)}, ValueError, "unsqueeze"),
        ({"k": Z(2, 2, 8, 9)}, ValueError, "not transposed"),
        ({"q": Z(3, 4, 7, 8)}, ValueError, "first axis is B"),
        ({"q": Z(2, 7, 4, 8)}, ValueError, r"H=7 .* H_kv=2.*transpose\(1, 2\)"),
        ({"v": Z(2, 2, 5, 8)}, ValueError, "every key needs one value"),
        ({"backend": "flash"}, ValueError, "tiled"),
        ({"window": 3}, ValueError, "causal=True"),
        ({"window": 0, "causal": True}, ValueError, "1 or more"),
        ({"window": 2.5, "causal": True}, TypeError, "whole number"),
        ({"window": (4, 0), "causal": True}, TypeError, r"window=n \+ 1"),
        ({"window": -1, "causal": True}, ValueError, "its -1 is None"),
        ({"causal": torch.ones(7, 9)}, TypeError, "mask="),
        ({"causal": "yes"}, TypeError, "True or False"),
        ({"scale": math.nan}, ValueError, "finite"),
        ({"scale": torch.tensor(1.0)}, TypeError, "Python number"),
        ({"dropout_p": 10}, ValueError, "from 0 to 1"),
        ({"mask": "causal"}, TypeError, "rectangular list"),
        ({"mask": [[1, 0], [1]]}, TypeError, "rectangular list"),
        ({"mask": torch.full((7, 9), math.nan)}, ValueError, "holds nan"),
        ({"mask": torch.ones(7, 7)}, ValueError, r"\[T,S\] = \[7, 9\]"),
        ({"mask": torch.ones(1, 2, 4, 7, 9)}, ValueError, r"\[B,H,T,S\]"),
        ({"mask": True}, ValueError, r"got \[\]"),
        ({"key_mask": torch.ones(2, 1)}, ValueError, "cached tokens"),
        ({"score_bias": Z(7, 9).bool()}, TypeError, "mask="),
        ({"score_bias": Z(4, 7, 9)}, ValueError, r"score_bias\[None\]"),
    ],
)
def test_errors_teach(change, error, message):
    arguments = dict(zip("qkv", random_qkv(), strict=True))
    with pytest.raises(error, match=message):
        attention(**arguments | change)


@pytest.mark.slow
def test_the_core_needs_only_torch_and_einops_and_checks_survive_python_O():
    program = """
import sys
for name in ("numpy", "matplotlib", "IPython", "anywidget", "triton", "transformers"):
    sys.modules[name] = None  # importing it now raises
import torch, mha_lab
for layer in (mha_lab.MultiHeadAttention, mha_lab.MultiHeadAttentionFromScratch):
    print(list(layer(8, 2)(torch.ones(1, 3, 8), mask=[[1, 1, 0]]).shape))
    for heads in (0, -2, 3):
        try:
            layer(8, heads)
        except ValueError:
            print("refused")
"""
    run = subprocess.run([sys.executable, "-O", "-c", program], capture_output=True)
    lines = run.stdout.decode().splitlines()
    assert lines == 2 * ["[1, 3, 8]", "refused", "refused", "refused"], run.stderr
