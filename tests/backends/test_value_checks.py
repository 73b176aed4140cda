"""A check of a tensor's values holds in every mode, and lets valid values through."""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from mha_lab import (
    KVCache,
    MultiHeadAttention,
    MultiHeadAttentionFromScratch,
    attention,
    paged_attention,
)
from mha_lab._torch import tracing
from tests.backends.harness import random_qkv

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning"),
]
ADDITIVE = nn.Transformer.generate_square_subsequent_mask(4)
CAUSAL = torch.ones(4, 4).tril()


class WithArgument(nn.Module):
    """A layer or `attention`, as a function of x and of one more argument."""

    def __init__(self, name, layer=None):
        super().__init__()
        self.name, self.layer = name, layer

    def forward(self, x, given):
        if self.layer is None:
            return attention(x, x, x, **{self.name: given})
        return self.layer(x, **{self.name: given})


def cases(x):
    """The call, a valid argument, wrong ones of its shape, and the error's words."""
    ints = torch.tensor
    return {
        "mask": (WithArgument("mask"), CAUSAL, [ADDITIVE, 0 * CAUSAL], "score_bias="),
        "whiteboard": (
            WithArgument("mask", MultiHeadAttentionFromScratch(8, 2)),
            CAUSAL,
            [ADDITIVE],
            "score_bias=",
        ),
        "key_mask": (
            WithArgument("key_mask", MultiHeadAttention(8, 2)),
            ints([[0, 1, 1, 1]]),
            [ints([[-10000, 0, 0, 0]]), ints([[1, 1, 2, 2]])],
            "key_mask must hold only",
        ),
        "cu_seqlens": (
            WithArgument("cu_seqlens"),
            ints([0, 2, 4]),
            [ints([2, 3, 4]), ints([0, 2, 3]), ints([0, 5, 4])],
            "cumulative sum",
        ),
        "cross": (
            WithArgument("key", MultiHeadAttention(8, 2, rope_base=1e4)),
            x.clone(),
            [-x],
            "Cross-attention",
        ),
    }


def mapped(f):
    def call(x, given):
        both = torch.stack([given, given], dim=1)
        return torch.vmap(lambda one: f(x, one), in_dims=1)(both)[1]

    return call


def compiled(f, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend=backend)


def traced(f, example):
    torch.jit.save(torch.jit.trace(f, example), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


MODES = {  # how to build each, and what it raises
    "compile": (lambda f, _: compiled(f), ValueError),
    "vmap": (lambda f, _: mapped(f), ValueError),
    "compiled vmap": (lambda f, _: compiled(mapped(f)), ValueError),
    "make_fx": (lambda f, example: make_fx(f)(*example), ValueError),
    "export": (lambda f, x: torch.export.export(f, x).module(), RuntimeError),
    "strict export": (
        lambda f, x: torch.export.export(f, x, strict=True).module(),
        RuntimeError,
    ),
    "trace": (traced, torch.jit.Error),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", cases(torch.zeros(1)))
def test_each_check_in_each_mode(mode, case):
    x, (build, error) = torch.randn(1, 4, 8), MODES[mode]
    call, valid, wrong, words = cases(x)[case]
    built = build(call, (x, valid))
    assert_close(built(x, valid), call(x, valid))
    for given in wrong:
        with pytest.raises(ValueError, match=words) as eager:
            call(x, given)
        with pytest.raises(error, match=words) as ours:
            built(x, given)
        assert error is not ValueError or str(ours.value) == str(eager.value)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_a_trace_checks_a_mask_of_another_dtype_than_its_example(dtype):
    x, call = torch.randn(1, 4, 8), WithArgument("mask")
    built = traced(call, (x, CAUSAL.to(dtype)))
    for valid in (CAUSAL, CAUSAL.bool(), 0 * CAUSAL.long()):
        assert_close(built(x, valid), call(x, valid))
    for wrong in (ADDITIVE, 0 * CAUSAL):
        with pytest.raises(torch.jit.Error, match="score_bias="):
            built(x, wrong)


def test_a_cache_that_lives_only_inside_the_graph_has_an_owner_too():
    layers = MultiHeadAttention(8, 2), MultiHeadAttention(8, 2)

    def stack(x):
        cache = KVCache()
        return layers[1](layers[0](x, cache=cache), cache=cache)

    with torch.no_grad(), pytest.raises(ValueError, match="each layer its own"):
        compiled(stack)(torch.randn(1, 4, 8))


def test_inductor_keeps_the_checks():
    def call(x, mask, offsets):
        return attention(x, x, x, mask=mask, cu_seqlens=offsets, backend="tiled")

    x, fast = torch.randn(1, 4, 8), compiled(call, "inductor")
    offsets = torch.tensor([0, 4])
    assert_close(fast(x, CAUSAL, offsets), call(x, CAUSAL, offsets))
    with pytest.raises(ValueError, match="holds -inf"):
        fast(x, ADDITIVE, offsets)
    with pytest.raises(ValueError, match="runs from 2 to 4"):
        fast(x, CAUSAL, torch.tensor([2, 4]))


def test_a_compiled_reorder_checks_its_rows():
    cache, (_, k, v) = KVCache(9), random_qkv()
    cache.update(k, v)
    reorder = compiled(lambda index: cache.reorder(index))
    reorder(torch.tensor([1, 0]))
    with pytest.raises(ValueError, match="rows are 0 to 1"):
        reorder(torch.tensor([-1, 0]))
    assert_close(cache.keys, k.flip(0))


def test_a_saved_program_checks_without_the_package(tmp_path):
    example = torch.randn(1, 4, 8), CAUSAL
    torch.export.save(
        torch.export.export(WithArgument("mask"), example), tmp_path / "a.pt2"
    )
    torch.jit.save(torch.jit.trace(WithArgument("mask"), example), tmp_path / "b.pt")
    script = """
import sys, torch
x, mask = torch.ones(1, 4, 8), torch.nn.Transformer.generate_square_subsequent_mask(4)
for f in (torch.export.load("a.pt2").module(), torch.jit.load("b.pt")):
    torch.testing.assert_close(f(x, mask.exp()), x)
    try:
        f(x, mask)
    except Exception as error:
        print("score_bias=" in str(error), "mha_lab" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stdout=-1)
    assert run.stdout.split() == 2 * [b"True", b"False"]


def test_a_mock_cuda_graph_checks_on_the_device(monkeypatch):
    """During capture no value can be read. On a CPU, the assertion raises at once."""
    pytest.importorskip("triton")
    x, pool = torch.randn(1, 4, 8), torch.randn(2, 1, 16, 8)

    def paged(table):
        return paged_attention(x[None], pool, pool, table, [9], backend="triton")

    expected = attention(x, x, x, mask=CAUSAL, cu_seqlens=[0, 4]), paged([[1]])
    monkeypatch.setattr(tracing, "has_values", lambda x: False)
    ours = attention(x, x, x, mask=CAUSAL, cu_seqlens=[0, 4]), paged([[1]])
    assert_close(ours, expected)
    for call, words in [
        (lambda: attention(x, x, x, mask=ADDITIVE), "score_bias="),
        (lambda: attention(x, x, x, cu_seqlens=[2, 4]), "cumulative sum"),
        (lambda: paged([[2]]), "name a page"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()


@pytest.mark.gpu
def test_a_cuda_graph_checks_on_the_device():
    """In a process of its own, since a failed assertion ends the CUDA context."""
    script = """
import torch, mha_lab
x, mask = torch.ones(1, 4, 8, device="cuda"), torch.ones(4, 4, device="cuda")
mha_lab.attention(x, x, x, mask=mask)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = mha_lab.attention(x, x, x, mask=mask)
graph.replay()
print(torch.allclose(out, x), flush=True)
mask.fill_(-1e9)
graph.replay()
torch.cuda.synchronize()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.startswith("True") and "device-side assert" in run.stderr


def test_paged_attention_refuses_vmap():
    q, pool = torch.randn(3, 1, 1, 1, 8), torch.randn(2, 1, 16, 8)
    with pytest.raises(NotImplementedError, match="whole batch"):
        torch.vmap(lambda q: paged_attention(q, pool, pool, [[1]], [9]))(q)
