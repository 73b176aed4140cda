"""What ShapeFlow records, and that recording it changes nothing."""

import copy
import random
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from IPython.core.compilerop import CachingCompiler
from torch import nn

from mha_lab import KVCache, MultiHeadAttention
from mha_lab.widgets import ShapeFlow
from mha_lab.widgets.shape_flow.tracing.shape_trace import MAX_STEPS
from tests.widgets.layers import Whiteboard


def ops(widget):
    return [step["op"] for step in widget.steps]


def test_steps_read_like_the_code():
    widget = ShapeFlow(Whiteboard(8, 2), torch.randn(2, 3, 8))
    assert ops(widget)[:3] == ["w_q(x)", ".view(B, T, H, d_h)", ".transpose(1, 2)"]
    before, call, after = widget.steps[1]["source"]
    assert (before, call) == ("q = self.w_q(x)", ".view(B, T, H, d_h)")
    assert after.startswith(".transpose(1, 2)")
    assert [t["variable"] for t in widget.steps[13]["inputs"]] == ["weights", "v"]
    assert not any(step["note"] for step in widget.steps)


def test_the_mask_and_the_softmax_are_steps_like_any_other():
    mask = torch.ones(3, 3).tril().bool()
    widget = ShapeFlow(Whiteboard(8, 2), torch.randn(2, 3, 8), mask)
    assert ops(widget)[12:15] == [
        "~mask",
        "scores.masked_fill(~mask, -math.inf)",
        "scores.softmax(dim=-1)",
    ]
    inputs = [(t["variable"], t["from"]) for t in widget.steps[13]["inputs"]]
    assert inputs == [("scores", 12), (None, 13)]


def test_source_from_a_notebook_cell():
    cell = "def f(x):\n    é = x + 1; return é.t().contiguous()\n"
    scope = {}
    exec(compile(cell, CachingCompiler().cache(cell), "exec"), scope)
    widget = ShapeFlow(scope["f"], torch.ones(2, 3))
    assert ops(widget) == ["x + 1", "é.t()", ".contiguous()"]


def test_source_that_spans_lines():
    def f(x, H=2, d_h=2):
        # fmt: off
        y = (
            x
            .view(
                3, d_h, H,
            )
            .mT.neg()
        )
        # fmt: on
        return H * y

    sizes = {"H": 2, "d_h": 2}
    steps = ShapeFlow(f, torch.ones(3, 4), axes="T d_model", sizes=sizes).steps
    assert [step["source"] for step in steps] == [
        ["", ".view(\n    3, d_h, H,\n)", ""],
        ["", ".mT", ".neg()"],
        [".mT", ".neg()", ""],
        ["return ", "H * y", ""],
    ]
    assert steps[0]["outputs"][0]["names"] == ["T", "d_h", "H"]
    assert [step["inputs"][0]["variable"] for step in steps] == ["x", None, None, "y"]


def test_unpacking_shows_its_line():
    def f(qk):
        q, k = qk

    (step,) = ShapeFlow(f, torch.ones(2, 3)).steps
    assert (step["op"], step["source"]) == ("qk.unbind(0)", ["", "q, k = qk", ""])


def test_two_lambdas_on_one_line_are_told_apart():
    pair = (lambda x: x + 1, lambda x: x * 2)
    assert [ops(ShapeFlow(f, torch.ones(2))) for f in pair] == [["x + 1"], ["x * 2"]]


@pytest.mark.parametrize("text", ["", "def f(x):\n    return x.sum(1,0)\n#", "def f(x"])
def test_a_file_that_has_changed_since_it_ran(tmp_path, text):
    (file := tmp_path / "edited.py").write_text("def f(x):\n    return x.view(3,2)\n")
    f = runpy.run_path(str(file))["f"]
    file.write_text(text)
    assert ops(ShapeFlow(f, torch.ones(6))) == ["x.view(3, 2)"]


def test_without_source_the_operation_is_spelled_out():
    widget = ShapeFlow(eval("lambda x: x.view(3, 2).T[:, 1:]"), torch.ones(2, 3))
    assert ops(widget) == ["x.view(3, 2)", ".T", "…[:, 1:]"]
    assert ops(ShapeFlow(nn.Sequential(nn.ReLU()), torch.ones(2))) == ["ReLU(…)"]


@pytest.mark.parametrize(
    "function, kind",
    [
        (lambda x: x.reshape(6), "view"),
        (lambda x: x.t().reshape(6), "copy"),
        (lambda x: x.contiguous(), "view"),
        (lambda x: x.t().contiguous(), "copy"),
        (lambda x: x[:, 1:], "view"),
        (lambda x: x[:, [1, 2]], "copy"),
        (lambda x: x.expand(4, 2, 3), "view"),
        (lambda x: x.repeat(4, 1, 1), "copy"),
        (lambda x: x.chunk(2), "view"),
        (lambda x: x * 1, "new"),
        (lambda x: x.add_(1), "in place"),
        (lambda x: F.relu(x, inplace=True), "in place"),
        (lambda x: x.__setitem__(0, 1), "in place"),
        (lambda x: torch.neg(x, out=x), "in place"),
    ],
)
def test_views_and_copies_come_from_the_storage(function, kind):
    step = ShapeFlow(function, torch.randn(2, 3)).steps[-1]
    assert step["kind"] == kind
    shared = step["outputs"][0]["storage"] == step["inputs"][0]["storage"]
    assert shared == (kind in ("view", "in place"))


def test_freed_storage_is_not_mistaken_for_the_next():
    steps = ShapeFlow(lambda x: [(x + 1).shape for _ in range(9)], torch.ones(2)).steps
    assert len({step["outputs"][0]["storage"] for step in steps}) == 9


def test_inputs_keep_their_strides_and_may_be_anything():
    def f(scale, x, options):
        return x * scale, x.split(options["size"])

    x = torch.randn(4, 6, requires_grad=True)[:, ::2]
    steps = ShapeFlow(f, 2.0, x, {"size": 2}, axes="T").steps
    seen = steps[0]["inputs"][0]
    assert (seen["strides"], seen["names"]) == ([6, 2], ["T", None])
    assert [t["shape"] for t in steps[1]["outputs"]] == [[2, 3], [2, 3]]


class Restless(nn.Module):
    """Changes everything that it can reach."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))
        self.calls, self.log = 0, []

    def forward(self, x, others, fail):
        self.calls += 1
        self.log.append(random.random() + np.random.rand())
        self.last = F.dropout(self.norm(x.mul_(2)))
        self.linear.weight[0] += 1
        self.total.add_(1).unsqueeze_(0)
        others[0].zero_()
        others.append(x)
        return x.view(7) if fail else x


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_tracing_changes_nothing(fail, wrapped):
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    module, x, others = Restless(), torch.randn(4, 3), [torch.ones(2)]
    before = copy.deepcopy([module.state_dict(), x, others])
    seed()
    expected = draws()
    seed()
    target = (lambda *args: module(*args)) if wrapped else module
    assert (ShapeFlow(target, x, others, fail).error is not None) == fail
    assert draws() == expected
    torch.testing.assert_close([module.state_dict(), x, others], before, rtol=0, atol=0)
    assert (module.calls, module.log, hasattr(module, "last")) == (0, [], False)
    assert module.training and torch.is_grad_enabled()
    assert not nn.modules.module._global_forward_pre_hooks
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("max_len", [None, 8])
def test_a_cache_and_a_generator_are_left_alone(max_len):
    layer, cache = MultiHeadAttention(8, 2), KVCache(max_len)
    generator, x = torch.Generator(), torch.randn(1, 3, 8)
    layer(x, cache=cache)
    state = generator.get_state()

    def decode(x):
        return layer(x + torch.rand(8, generator=generator), cache=cache)

    widget = ShapeFlow(decode, x)
    assert widget.error is None
    assert [1, 2, 3, 6] in [step["outputs"][0]["shape"] for step in widget.steps]  # S=6
    assert cache.length == 3
    assert torch.equal(generator.get_state(), state)


def test_a_lazy_layer_is_refused_before_it_makes_weights():
    layer = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="Call the module once"):
        ShapeFlow(layer, torch.ones(2))
    assert layer.has_uninitialized_params()


def test_a_failed_operation_is_the_last_step():
    widget = ShapeFlow(lambda x: x.t().view(6), torch.ones(2, 3))
    assert isinstance(widget.error, RuntimeError)
    assert (ops(widget), widget.step) == (["x.t()", ".view(6)"], 1)
    assert not widget.steps[1]["inputs"][0]["contiguous"]
    assert "view size is not compatible" in widget.steps[1]["note"]
    assert "view size is not compatible" in repr(widget)


def test_other_errors():
    def f(x):
        return (x + 1).no_such_method()

    widget = ShapeFlow(f, torch.ones(2))
    assert [step["kind"] for step in widget.steps] == ["new", "error"]
    assert "no_such_method" in widget.steps[1]["source"][1]
    with pytest.raises(ValueError, match="not enough values"):  # before any step
        ShapeFlow(Whiteboard(8, 2), torch.ones(3, 8))


def test_an_error_that_the_reader_catches_is_not_shown():
    def f(x):
        try:
            return x.t().view(6)
        except RuntimeError:
            return x.reshape(6)

    widget = ShapeFlow(f, torch.ones(2, 3))
    assert (ops(widget), widget.error) == (["x.t()", "x.reshape(6)"], None)


def test_the_limit_stops_an_endless_pass():
    def endless(x):
        while True:
            x = x + 1

    widget = ShapeFlow(endless, torch.ones(2))
    assert widget.cut_short and len(widget.steps) == MAX_STEPS
    assert f"{MAX_STEPS} steps" in ShapeFlow.__doc__


@pytest.mark.slow
def test_a_compiled_module_shows_its_operations():
    layer = torch.compile(Whiteboard(8, 2), backend="eager")
    assert ".view(B, T, H, d_h)" in ops(ShapeFlow(layer, torch.randn(2, 3, 8)))
