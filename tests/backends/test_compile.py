"""The layer under torch.compile, torch.export, torch.jit.trace and torch.func."""

import copy
import io
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from mha_lab import (
    KVCache,
    MultiHeadAttention,
    MultiHeadAttentionFromScratch,
    SingleHeadAttention,
    attention,
    backends,
)
from tests.backends.harness import LACKS, random_qkv, supporting
from tests.reference import reference

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


def make_layer(backend, device="cpu", **options):
    layer = MultiHeadAttention(16, 4, 2, rope_base=1e4, backend=backend, **options)
    return layer.to(device)


def batch(T, B=2, device="cpu"):
    """Tokens, and a tokenizer's int64 mask with the last row padded on the left."""
    real = torch.ones(B, T, dtype=torch.int64, device=device)
    real[-1, : T // 3] = 0
    return torch.randn(B, T, 16, device=device, requires_grad=True), real


def with_gradients(out, *inputs):
    return out, torch.autograd.grad(out.square().sum(), inputs)


class Causal(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.options = layer, options

    def forward(self, x, real=None):
        return self.layer(x, key_mask=real, causal=True, **self.options)


def assert_trains_as_eager(layer, compiled, lengths, device="cpu", **options):
    for T in lengths:
        x, real = batch(T, device=device)
        given = {"key_mask": real, "causal": True} | options
        ours, eager = (
            with_gradients(f(x, **given), x, *layer.parameters())
            for f in (compiled, layer)
        )
        assert_close(ours, eager, atol=3e-5, rtol=3e-5)


def test_one_graph_trains_at_every_later_length(backend, device):
    layer = make_layer(backend, device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    assert_trains_as_eager(layer, compiled, [5], device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_as_eager(layer, compiled, [9, 19, 70], device)


@pytest.mark.parametrize(
    ("backend", "options"),
    [(name, {"window": 6}) for name in backends.NAMES] + [("sdpa", {"key_mask": None})],
    ids=str,
)
def test_the_second_length_makes_the_graph_dynamic(backend, options):
    layer, counter = make_layer(backend), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    assert_trains_as_eager(layer, compiled, [5, 9, 3, 16, 40], **options)
    assert counter.frame_count == 2


def test_attention_compiles_with_a_mask_and_all_that_the_backend_has(backend):
    def call(q, k, v, mask, bias):
        lse = "lse" not in LACKS[backend]
        bias = None if "score_bias" in LACKS[backend] else bias
        options = {"mask": mask, "score_bias": bias, "scale": -0.4, "causal": True}
        if "softcap" not in LACKS[backend]:
            options |= {"softcap": 1.5, "sinks": q[0, :, 0, 0]}
        result = attention(q, k, v, **options, return_lse=lse, backend=backend)
        return result[0] + result[1][..., None].exp() if lse else result

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for T, S in [(7, 9), (5, 12), (11, 6)]:
        qkv = random_qkv(T=T, S=S, d_v=5, requires_grad=True)
        mask, bias = torch.randint(2, (2, T, S)), torch.randn(T, S, requires_grad=True)
        learned = qkv if "score_bias" in LACKS[backend] else [*qkv, bias]
        assert_close(
            *(with_gradients(f(*qkv, mask, bias), *learned) for f in (compiled, call))
        )


def test_it_compiles_under_autocast(backend):
    layer, (x, real) = Causal(make_layer(backend)), batch(7)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        outs = [f(x, real) for f in (compiled, layer)]
    assert_close(*(with_gradients(out, x) for out in outs), atol=0.01, rtol=0.02)


@pytest.mark.parametrize(
    "layer", [SingleHeadAttention(16), MultiHeadAttentionFromScratch(16, 4)], ids=type
)
def test_the_teaching_layers_compile_and_export(layer):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    T = Dim("T")
    example = batch(6)[0], torch.ones(6, 6).tril()
    exported = export(layer, example, dynamic_shapes=({1: T}, {0: T, 1: T})).module()
    for n in (5, 9, 12):
        inputs = batch(n)[0], torch.ones(n, n).tril(-1)
        assert_close([compiled(*inputs), exported(*inputs)], [layer(*inputs)] * 2)


@pytest.mark.parametrize(
    ("strict", "padded", "window"),
    [(False, True, None), (False, False, None), (True, True, 6)],
)
def test_an_exported_layer_takes_any_length(backend, strict, padded, window):
    layer, T = make_layer(backend), Dim("T")

    def options(real):
        return {"key_mask": real if padded else None, "causal": True, "window": window}

    x, real = batch(5)
    shapes = {"query": {1: T}} | options({1: T}) | {"causal": None, "window": None}
    program = export(layer, (x,), options(real), dynamic_shapes=shapes, strict=strict)
    for n in (1, 2, 9, 40):
        x, real = batch(n)
        assert_close(program.module()(x, **options(real)), layer(x, **options(real)))


def test_queries_and_keys_export_with_lengths_of_their_own(backend):
    class Attend(nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, causal=True, backend=backend)

    T, S = {2: Dim("T")}, {2: Dim("S")}
    program = export(Attend(), tuple(random_qkv()), dynamic_shapes=(T, S, S)).module()
    for T, S in [(3, 12), (6, 6), (8, 4)]:
        qkv = random_qkv(T=T, S=S)
        assert_close(program(*qkv), reference(*qkv, causal=True)[0].float())


def test_a_saved_program_runs_in_a_new_process_after_importing_the_package(tmp_path):
    pytest.importorskip("triton")
    model = nn.Sequential(*(Causal(make_layer(name)) for name in ("tiled", "triton")))
    program = export(model, (batch(5)[0],), dynamic_shapes=({1: Dim("T")},))
    torch.export.save(program, tmp_path / "model.pt2")
    x = batch(9)[0]
    torch.save((x, model(x)), tmp_path / "expected.pt")
    script = """
import sys, torch, mha_lab
x, expected = torch.load(sys.argv[1] + "/expected.pt")
model = torch.export.load(sys.argv[1] + "/model.pt2").module()
torch.testing.assert_close(model(x), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("backend", ["tiled", "triton"])
@pytest.mark.parametrize(
    ("T", "dtype", "masked"), [(20, torch.float32, True), (2, torch.float16, False)]
)
def test_opcheck(backend, device, T, dtype, masked):
    like = {"device": device, "dtype": dtype}
    q, k, v = (x.mT.contiguous().mT for x in random_qkv(T=T, S=20, d_v=5, **like))
    bias = torch.randn(1, 4, T, 20, **like) if masked and backend == "tiled" else None
    mask, key_mask = (
        torch.rand(shape, device=device) < 0.8 if masked else None
        for shape in [(1, 1, T, 20), (2, 1, 1, 20)]
    )
    options = mask, key_mask, True, 7 if masked else None, 0.3
    forward, backward = (
        getattr(torch.ops.mha_lab, f"{backend}_{part}").default
        for part in ("forward", "backward")
    )
    results = list(forward(q, k, v, bias, *options))
    upstream = [torch.randn_like(x) for x in results[:2]]
    inputs = q, k, v, bias, *options
    torch.library.opcheck(backward, (results, *upstream, bias is not None, *inputs))
    leaves = [x if x is None else x.requires_grad_() for x in (q, k, v, bias)]
    torch.library.opcheck(forward, (*leaves, *options))


class Decoder(nn.Module):
    """Holds its caches, where torch.compile would take a plain int for a constant."""

    def __init__(self, backend, max_len):
        super().__init__()
        self.layers = nn.ModuleList(make_layer(backend) for _ in range(2))
        self.caches = [KVCache(max_len) for _ in self.layers]

    def forward(self, x, real, cached=True):
        for layer, cache in zip(self.layers, self.caches, strict=True):
            cache = cache if cached else None
            x = x + layer(x, key_mask=real, causal=True, cache=cache)
        return x


@pytest.mark.parametrize(
    ("backend", "max_len"), [(name, 48) for name in backends.NAMES] + [("sdpa", None)]
)
@torch.no_grad()
def test_compiled_decoding_stops_compiling(backend, max_len):
    model, counter = Decoder(backend, max_len), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    x, real = batch(24)
    steps = [compiled(x[:, :3].clone(), real[:, :3].clone())]
    for t in range(3, 24):
        steps.append(compiled(x[:, [t]], real[:, : t + 1].clone()))
    assert_close(torch.cat(steps, dim=1), model(x, real, cached=False))
    assert counter.frame_count <= 3  # the prompt, one step, and any step

    for cache in model.caches:
        cache.crop(10)
        cache.reorder([1, 0])
    again = compiled(x.flip(0)[:, [10]], real.flip(0)[:, :11].clone())
    assert_close(again, steps[8].flip(0))


@pytest.mark.parametrize(
    ("backend", "mode", "max_len"),
    [("tiled", torch.inference_mode, 12), ("sdpa", torch.enable_grad, None)],
)
def test_inductor_decodes_up_to_the_last_slot(backend, mode, max_len):
    layer, cache, x = make_layer(backend), KVCache(max_len), batch(12)[0].detach()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with mode():
        steps = [layer(x[:, :4], causal=True, cache=cache)]  # an eager prompt
        steps += [compiled(x[:, [t]], causal=True, cache=cache) for t in range(4, 12)]
    assert_close(torch.cat(steps, dim=1), layer(x, causal=True))
    assert cache.length == 12 and not cache.keys.requires_grad


def test_a_compiled_backward_pass_through_a_cache_is_right_or_raises():
    layer, cache, x = make_layer("naive"), KVCache(), batch(6)[0]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours = with_gradients(compiled(x, causal=True, cache=cache), x)
    assert_close(ours, with_gradients(layer(x, causal=True), x))
    step = compiled(batch(1)[0], causal=True, cache=cache)
    with pytest.raises(NotImplementedError, match="earlier call"):
        step.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("max_len", [None, 12])
def test_compiled_steps_remember_padding_and_share_graphs_between_layers(mode, max_len):
    def step(layer, x, cache):
        return layer(x, causal=True, cache=cache)

    counter, (x, real) = CompileCounterWithBackend("aot_eager"), batch(10)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for n, layer in enumerate([make_layer("naive") for _ in range(3)]):
        cache = KVCache(max_len)
        with mode():
            layer(x[:, : 4 + n], key_mask=real[:, : 4 + n], causal=True, cache=cache)
            steps = [compiled(layer, x[:, [t]], cache) for t in range(4 + n, 10)]
            whole = layer(x, key_mask=real, causal=True)
        assert_close(torch.cat(steps, dim=1), whole[:, 4 + n :])
    # One step, any step, and with no max_len, the first after an eager prompt.
    assert counter.frame_count == (2 if max_len else 3)


@torch.no_grad()
def test_a_compiled_stack_that_shares_one_cache_is_refused():
    model, (x, _) = Decoder("naive", 8), batch(3)
    model.layers[1] = copy.deepcopy(model.layers[0])
    model.caches[1] = cache = model.caches[0]
    with pytest.raises(ValueError, match="each layer its own"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(x, None)
    assert cache.length == 0


def test_a_failed_compiled_call_says_why_and_changes_no_cache():
    layer, cache, x = make_layer("naive"), KVCache(), batch(6)[0].detach()
    compiled = torch.compile(layer, backend="aot_eager")
    compiled(x[:, :4], causal=True, cache=cache)
    with pytest.raises(ValueError, match="cached tokens"):
        compiled(x[:, 4:], causal=True, cache=cache, key_mask=torch.ones(2, 2))
    assert cache.length == 4


@pytest.mark.parametrize("record", [export, torch.jit.trace])
def test_a_cache_cannot_be_recorded(record):
    with pytest.raises(NotImplementedError, match="torch.compile"):
        record(Causal(make_layer("naive"), cache=KVCache()), batch(3))


def test_nor_mapped():
    with pytest.raises(NotImplementedError, match="whole batch"):
        torch.vmap(Causal(make_layer("naive"), cache=KVCache()))(batch(3)[0][None])


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("padded", [False, True])
def test_a_layer_traced_on_one_token_is_causal_on_nine(backend, window, padded):
    model, file = Causal(make_layer(backend), window=window), io.BytesIO()
    x, _ = batch(1, B=1)
    ones = torch.ones(1, dtype=torch.int64).expand(1, 1)
    torch.jit.save(torch.jit.trace(model, (x, ones)[: 1 + padded]), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    inputs = batch(9)[: 1 + padded]
    assert_close(traced(*inputs), model(*inputs))


def test_a_trace_forgets_that_T_was_S(backend):
    def call(q, k, v):
        return attention(q, k, v, causal=True, backend=backend)

    traced, qkv = torch.jit.trace(call, tuple(random_qkv(T=4, S=4))), random_qkv()
    assert_close(traced(*qkv), reference(*qkv, causal=True)[0].float())


@pytest.mark.parametrize("backend", ["naive", "tiled", "sdpa"])
def test_make_fx_and_fake_tensors_need_no_values(backend):
    def call(q, k, v, real):
        return attention(q, k, v, key_mask=real, causal=True, backend=backend)

    graph = make_fx(call)(*random_qkv(), torch.ones(2, 9, dtype=torch.int64))
    qkv, real = random_qkv(), batch(9)[1]
    assert_close(graph(*qkv, real), call(*qkv, real))
    with FakeTensorMode():
        assert call(*random_qkv(), torch.ones(2, 9).long()).shape == (2, 4, 7, 8)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("backend", supporting("torch.func"))
def test_vmap_gives_per_sample_gradients_with_an_integer_mask(backend):
    layer, (x, real) = make_layer(backend), batch(6, B=3)
    masks = torch.randint(2, (3, 6, 6))

    def loss(weights, x, real, mask):
        options = {"key_mask": real[None], "mask": mask, "causal": True}
        tokens = (x[None], x[None], x[None])
        return torch.func.functional_call(layer, weights, tokens, options).sum()

    weights = dict(layer.named_parameters())
    per_sample = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))
    ours = per_sample(weights, x, real, masks)
    for i in range(3):
        one = loss(weights, x[i], real[i], masks[i])
        expected = torch.autograd.grad(one, list(weights.values()))
        assert_close([grad[i] for grad in ours.values()], list(expected))


@pytest.mark.parametrize("backend", ["tiled", "triton"])
def test_transforms_are_refused_rather_than_wrong(backend):
    q, k, v = random_qkv()

    def call(q, mask=None):
        return attention(q, k, v, mask=mask, backend=backend).sum()

    for transformed in (
        lambda: torch.vmap(call)(q[None]),
        lambda: torch.vmap(call, (None, 0))(q, torch.ones(3, 7, 9).long()),
        lambda: torch.func.grad(call)(q),
        lambda: torch.func.jvp(call, (q,), (q,)),
    ):
        with pytest.raises(NotImplementedError, match='"naive"'):
            transformed()
