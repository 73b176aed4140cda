"""Padding and other packed sequences have no influence, whatever they hold."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mha_lab import MultiHeadAttention, attention, attention_weights
from mha_lab._torch import tracing
from mha_lab.measure import peak_bytes
from tests.backends.harness import (
    LACKS,
    backend_results,
    random_qkv,
    reference_results,
    supporting,
)
from tests.reference import reference

JUNK = [math.nan, math.inf, -math.inf, 3e38]
CLOSE = {"atol": 3e-5, "rtol": 3e-5, "check_dtype": False}


@pytest.fixture(params=["looking first", "as on a GPU"])
def either_way(request, monkeypatch):
    if request.param == "as on a GPU":
        monkeypatch.setattr(tracing, "is_cheap_to_read", lambda x: False)


def padded_rows(S, device="cpu"):
    """Padded on the left, and on the right."""
    at = torch.arange(S, device=device)
    return torch.stack([at >= S // 3, at < S - S // 3])


@pytest.mark.parametrize("junk", JUNK)
@pytest.mark.parametrize(("T", "causal"), [(1, True), (20, False), (40, True)])
def test_hidden_keys_and_values(
    backend, device, tile_size, either_way, junk, T, causal
):
    tile_size(16, 16)
    (q, k, v), real = random_qkv(T=T, S=40, device=device), padded_rows(40, device)
    options = {"key_mask": real, "causal": causal}
    if "softcap" not in LACKS[backend]:
        options["softcap"] = 2.0
    expected = reference_results(backend, (q, k, v), options)
    k, v = (x.masked_fill(~real[:, None, :, None], junk) for x in (k, v))
    assert_close(backend_results(backend, (q, k, v), options), expected, **CLOSE)
    assert_close(
        attention(q, k, v, **options, backend=backend), expected["out"], **CLOSE
    )


def test_a_mask_that_is_the_same_for_every_query_is_padding_too(backend):
    (q, k, v), real = random_qkv(), padded_rows(9)
    expected = reference_results(backend, (q, k, v), {"key_mask": real})
    k, v = (x.masked_fill(~real[:, None, :, None], math.nan) for x in (k, v))
    for mask in (real[:, None], real[:, None, None].expand(2, 4, 7, 9)):
        ours = backend_results(backend, (q, k, v), {"mask": mask})
        assert_close(ours, expected, **CLOSE)


def test_the_weights_and_their_gradients():
    (q, k, v), real = random_qkv(requires_grad=True), padded_rows(9)
    spoiled = k.masked_fill(~real[:, None, :, None], math.nan)
    both = (
        attention_weights(q, spoiled, key_mask=real),
        reference(q, k, v, key_mask=real)[2],
    )
    ours, expected = ([x, *torch.autograd.grad(x.square().sum(), (q, k))] for x in both)
    assert_close(ours, expected, **CLOSE)


@pytest.mark.parametrize("junk", JUNK)
@pytest.mark.parametrize("causal", [False, True])
def test_padded_queries_spoil_no_gradient(backend, junk, causal):
    qkv, real = random_qkv(T=9, S=9, requires_grad=True), padded_rows(9)
    pad, options = ~real[:, None, :, None], {"key_mask": real, "causal": causal}
    spoiled = [x.masked_fill(pad, junk) for x in qkv]
    both = (
        attention(*spoiled, **options, backend=backend),
        reference(*qkv, **options)[0],
    )
    outs = [x.masked_fill(pad, 0) for x in both]
    ours, expected = ([x, *torch.autograd.grad(x.square().sum(), qkv)] for x in outs)
    assert_close(ours, expected, **CLOSE)


def test_a_nan_in_a_real_token_is_not_hidden(backend):
    (q, k, v), real = random_qkv(T=9, S=9), padded_rows(9)
    v[0, :, 8] = math.nan
    out = attention(q, k, v, key_mask=real, backend=backend)
    assert out[0].isnan().all() and out[1].isfinite().all()


def test_nor_in_a_query_from_another_sequence_of_the_same_length(backend):
    layer, real = MultiHeadAttention(8, 2, backend=backend), padded_rows(9)
    x, memory = torch.randn(2, 2, 9, 8)
    x[0, 0] = math.nan
    assert layer(x, memory, key_mask=real).isnan().any(dim=2).nonzero().tolist() == [
        [0, 0]
    ]


def test_padding_that_autocast_would_overflow(backend):
    layer, real = MultiHeadAttention(8, 2, backend=backend), padded_rows(9)

    def gradients(x):
        with torch.autocast("cpu", torch.float16):
            out = layer(x, key_mask=real)[real]
        return torch.autograd.grad(out.float().sum(), list(layer.parameters()))

    x = torch.randn(2, 9, 8)
    assert_close(gradients(x.masked_fill(~real[..., None], 1e5)), gradients(x))


@pytest.mark.parametrize("junk", [math.nan, 3e38])
@pytest.mark.parametrize("kind", ["self", "copies", "causal", "cross"])
def test_a_layers_padded_tokens(backend, either_way, junk, kind):
    layer, real = MultiHeadAttention(8, 2, bias=True, backend=backend), padded_rows(9)
    x, others = torch.randn(2, 9, 8, requires_grad=True), torch.randn(2, 4, 8)

    def results(x):
        inputs = {"cross": (others, x), "copies": (x, x.clone())}.get(kind, (x,))
        out = layer(*inputs, key_mask=real, causal=kind == "causal")
        assert out.isfinite().all()
        out = out if kind == "cross" else out[real]
        return out, torch.autograd.grad(out.square().sum(), leaves)

    leaves = x, *layer.parameters()
    assert_close(results(x.masked_fill(~real[..., None], junk)), results(x))


@pytest.mark.parametrize("backend", ["naive", "tiled", "sdpa"])
def test_a_step_with_harmless_padding_copies_no_cache(backend):
    (q, k, v), real = random_qkv(2, 4, 2, 1, 2048, 128), padded_rows(2048)
    peak = peak_bytes(lambda: attention(q, k, v, key_mask=real, backend=backend))
    assert peak < k.nbytes / 2


def assert_only_one_sequence_is_spoiled(run, offsets, token, where, junk, **options):
    """The junk is in q, k or v, or in the gradient that comes back."""
    T, device = offsets[-1], options.pop("device", "cpu")
    qkv = random_qkv(1, 2, 1, T, T, device=device)
    given = dict(zip("qkv", qkv, strict=True), d_out=torch.randn_like(qkv[0]))
    given[where][:, :, token] = junk
    out = run(*(x.requires_grad_() for x in qkv), cu_seqlens=offsets, **options)
    ours = out, *torch.autograd.grad(out, qkv, given["d_out"])
    for start, stop in pairwise(offsets):
        part = [x[:, :, start:stop] for x in ours]
        if not start <= token < stop:
            alone = [x[:, :, start:stop] for x in qkv]
            out = reference(*alone, **options)[0]
            grads = torch.autograd.grad(out, alone, given["d_out"][:, :, start:stop])
            assert_close(part, [out, *grads], **CLOSE)
        elif math.isnan(junk):
            assert part[0].isnan().any() == (where != "d_out")
            assert part[1].isnan().any()


@pytest.mark.parametrize("backend", supporting("cu_seqlens"))
@settings(max_examples=25)
@given(
    data=st.data(),
    lengths=st.lists(st.integers(1, 24), min_size=2, max_size=5),
    where=st.sampled_from(["q", "k", "v", "d_out"]),
    junk=st.sampled_from(JUNK),
    options=st.sampled_from(
        [{}, {"causal": True}, {"causal": True, "window": 5}, {"softcap": 2.0}]
    ),
)
def test_one_packed_sequence_spoils_no_other(
    backend, device, tile_size, data, lengths, where, junk, options
):
    def run(*qkv, **options):
        return attention(*qkv, **options, backend=backend)

    tile_size(16, 16)
    offsets = [sum(lengths[:n]) for n in range(len(lengths) + 1)]
    token = data.draw(st.integers(0, offsets[-1] - 1))
    assert_only_one_sequence_is_spoiled(
        run, offsets, token, where, junk, device=device, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", supporting("cu_seqlens"))
def test_nor_when_compiled(backend):
    def run(*qkv, **options):
        return attention(*qkv, **options, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for where in ("q", "k", "v", "d_out"):
        assert_only_one_sequence_is_spoiled(
            compiled, [0, 3, 7, 12], 4, where, math.nan, softcap=2.0
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_packed_naive_keeps_every_kind_of_derivative():
    def packed(*qkv):
        return attention(*qkv, cu_seqlens=[0, 1, 3], causal=True)

    qkv = random_qkv(1, 2, 1, 3, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(packed, qkv, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(packed, qkv)

    def loss(a):
        return packed(*(a * x.detach() for x in qkv)).square().sum()

    one, func = torch.ones((), dtype=torch.float64), torch.func
    assert_close(func.jacfwd(func.jacfwd(loss))(one), func.grad(func.grad(loss))(one))
    batches = [torch.stack([x, -x]) for x in qkv]
    grads = torch.vmap(torch.func.grad(lambda *x: packed(*x).square().sum()))(*batches)
    assert_close(grads[0], torch.autograd.grad(packed(*qkv).square().sum(), qkv)[0])


@pytest.mark.slow
def test_packed_naive_compiles_under_transforms_and_exports_for_any_count():
    class Packed(torch.nn.Module):
        def forward(self, x, offsets):
            return attention(x, x, x, cu_seqlens=offsets).square().sum()

    f, x, offsets = Packed(), torch.randn(3, 1, 6, 4), torch.tensor([0, 2, 3, 6])
    each = torch.vmap(torch.func.grad(lambda x: f(x, offsets)))
    assert_close(torch.compile(each, fullgraph=True, backend="aot_eager")(x), each(x))
    shapes = None, {0: torch.export.Dim("n", min=2)}
    program = torch.export.export(f, (x[0], offsets), dynamic_shapes=shapes).module()
    assert_close(program(x[0], torch.tensor([0, 6])), f(x[0], [0, 6]))
