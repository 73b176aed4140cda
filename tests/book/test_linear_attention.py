"""Chapter 16's chunked forms, against its recurrent forms in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.book.pages import run_cells

T = 21
RULES = pytest.mark.parametrize("rule", ["decay", "delta"])


@pytest.fixture(scope="module")
def chapter():
    linear = "parallel", "add-token", "2be56686", "scan"  # the third holds upcast
    gated = "decay-token", "decay-mask", "decay-chunk", "delta-token", "delta-chunk"
    name = "16_linear_and_sparse.ipynb"
    return run_cells(name, *linear, *gated, "top-k", math=math, torch=torch)


def draw(rule, T=T):
    """q, k, v, log_alpha, and for the delta rule beta."""
    torch.manual_seed(0)
    q, k = F.normalize(torch.randn(2, 2, 3, T, 4), dim=-1)
    v, (rate, beta) = torch.randn(2, 3, T, 5), torch.rand(2, 2, 3, T, 1)
    return [q, k, v, -rate, beta][: 4 if rule == "decay" else 5]


def with_gradients(chapter, step, size, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    out, state = chapter.scan(getattr(chapter, step), size, *inputs)
    gradients = torch.autograd.grad(out.sin().sum() + state.sin().sum(), inputs)
    return [x.float() for x in (out, state, *gradients)]


@RULES
@pytest.mark.parametrize("log_alpha", [-math.inf, -3e38, -1e9, -1e4])
@pytest.mark.parametrize("tokens", [[3], [0, 7, 8, T - 1], [9, 10, 13], [*range(T)]])
def test_a_gate_may_clear_the_state(chapter, rule, log_alpha, tokens):
    inputs = draw(rule)
    inputs[3][:, 1:, tokens] = log_alpha
    expected = with_gradients(chapter, f"{rule}_token", 1, [x.double() for x in inputs])
    for size in (1, 8, 64):
        assert_close(with_gradients(chapter, f"{rule}_chunk", size, inputs), expected)


@RULES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_only_the_result(chapter, rule, dtype):
    inputs = draw(rule, T=100)
    inputs[3] /= 1000  # in bfloat16, such a decay rounds to 1
    inputs = [x.to(dtype) for x in inputs]
    token, chunk = getattr(chapter, f"{rule}_token"), getattr(chapter, f"{rule}_chunk")
    expected = [
        x.to(dtype) for x in chapter.scan(token, 1, *(x.double() for x in inputs))
    ]
    close = {"atol": 1e-5, "rtol": torch.finfo(dtype).eps}
    assert_close(chapter.scan(token, 1, *inputs), expected, **close)
    assert_close(chapter.scan(chunk, 16, *inputs), expected, **close)

    out, _ = chunk(torch.zeros_like(expected[1]), *(x[:, :, :4] for x in inputs))
    assert_close(out, expected[0][:, :, :4], atol=4 * close["rtol"], rtol=0)


@RULES
def test_a_call_that_would_broadcast_wrongly_is_refused(chapter, rule):
    q, k, v, *gates = draw(rule)
    token = getattr(chapter, f"{rule}_token")
    with pytest.raises(ValueError, match="use size=1"):
        chapter.scan(token, 4, q, k, v, *gates)
    with pytest.raises(ValueError, match=r"pass gate\[..., None\]"):
        chapter.scan(token, 1, q, k, v, *(gate[..., 0] for gate in gates))


def test_top_k_may_exceed_the_keys(chapter):
    assert torch.equal(
        chapter.choose(torch.zeros(3, 5), 9), torch.ones(3, 5).tril(2) > 0
    )
