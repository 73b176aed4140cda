"""Whatever the reader hands in, `check` returns a report and leaves no trace."""

import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mha_book.grader.layers.exercise import LayerExercise
from mha_book.grader.running import sandbox
from mha_lab.practice import check, contract
from tests.practice.catalog import EXERCISES
from tests.practice.wrong import SOURCES, WRONG, build

every_exercise = pytest.mark.parametrize("exercise", EXERCISES)


def hand_in(exercise, body):
    """`body` as a solution: itself, or a layer with it as the forward pass."""
    if not issubclass(EXERCISES[exercise], LayerExercise):
        return body

    class Layer(nn.Module):
        def __init__(self, d_model, num_heads, num_kv_heads=None):
            super().__init__()

        forward = body

    return Layer


def raises_not_implemented(*args):
    raise NotImplementedError


def only_dots(*args): ...


def only_a_docstring(*args):
    """Your code here."""


def returns_dots(*args):
    out = ...
    return out


@every_exercise
@pytest.mark.parametrize(
    "body", [raises_not_implemented, only_dots, only_a_docstring, returns_dots]
)
def test_an_untouched_template_gets_the_task_and_no_scolding(exercise, body):
    report = check(exercise, hand_in(exercise, body))
    assert report.bugs == ["not_implemented"] and not report.passed
    assert contract(exercise).split("\n\n")[1] in report.message
    assert "failed" not in report.message


def test_a_template_whose_constructor_is_blank_too():
    class Layer(nn.Module):
        def __init__(self, d_model, num_heads):
            raise NotImplementedError

        def forward(self, x, mask=None):
            raise NotImplementedError

    assert check("multi_head", Layer).bugs == ["not_implemented"]


def test_pytorchs_own_not_implemented_error_is_no_template():
    report = check("softmax", lambda x: torch.softmax(x.long(), -1))
    assert report.bugs == ["exception"]


def forgets_to_return(*args):
    len(args)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def raises_something_unprintable(*args):
    raise Unprintable


@every_exercise
def test_none_and_an_error_are_reported(exercise):
    assert check(exercise, hand_in(exercise, forgets_to_return)).bugs == [
        "returns_none"
    ]
    assert check(exercise, hand_in(exercise, lambda *args: 1 / 0)).bugs == ["exception"]


# One result, several results, and a class: the three ways of reading a return value.
@pytest.mark.parametrize("exercise", ["softmax", "merge", "multi_head"])
@pytest.mark.parametrize(
    ("body", "bugs"),
    [
        (lambda *args: sys.exit(1), {"exception"}),
        (raises_something_unprintable, {"exception"}),
        (lambda *args: "attention", {"wrong_type"}),
        (lambda *args: {"out": args}, {"wrong_type"}),
        (lambda *args: (), {"wrong_type", "wrong_shape"}),
        (lambda *args: 0, {"wrong_type", "wrong_shape"}),
        (lambda *args: [[1], [1, 2]], {"wrong_type", "wrong_shape"}),
        (lambda *args: torch.ones(2, dtype=torch.cfloat), {"wrong_type"}),
        (lambda *args: torch.ones(2, device="meta"), {"wrong_type"}),
        (lambda *args: torch.ones(11, 0, 3), {"wrong_type", "wrong_shape"}),
    ],
)
def test_nonsense_is_reported_by_its_symptom(exercise, body, bugs):
    report = check(exercise, hand_in(exercise, body))
    assert report.status == "failed" and set(report.bugs) <= bugs, report
    assert "Traceback" not in report.message and "mha_book" not in report.message


@pytest.mark.parametrize("exercise", SOURCES)
def test_nan_everywhere_is_called_nan(exercise):
    right = build(exercise)
    if exercise == "multi_head":
        spoilt = build(exercise, ("self.w_o(out)", "self.w_o(out) * math.nan"))
    else:

        def spoilt(*args):
            out = right(*args)
            many = isinstance(out, tuple)
            return tuple(x * torch.nan for x in out) if many else out * torch.nan

    assert check(exercise, spoilt).bugs == ["nan"]


def test_an_error_is_shown_with_the_readers_own_line():
    def attend(q, k, v, mask=None):
        return q @ k @ v

    message = check("single_head", attend).message
    assert "return q @ k @ v" in message and "RuntimeError" in message


def test_a_numpy_error_is_not_hidden_behind_the_attempt_with_tensors():
    def softmax(x):
        top = np.max(x, axis=-1, keepdims=True)
        return np.exp(x - top) / undefined  # noqa: F821

    assert "NameError" in check("softmax", softmax).message


def test_results_that_change_from_call_to_call():
    report = check("softmax", lambda x: x.softmax(-1) + torch.rand(x.shape))
    assert report.bugs == ["not_repeatable"]


def test_an_endless_loop_is_stopped():
    def flash(q, k, v, block_size):
        start = 0
        while start < q.shape[2]:
            pass

    report = check("flash", flash)
    assert report.status == "undecided" and "never ends" in report.message


@pytest.mark.parametrize(
    "loop",
    [
        "while True: pass",
        "while True:\n  try: x = x + 1\n  except: pass",
        "while True:\n  try:\n    while True: pass\n  except BaseException: pass",
    ],
)
def test_no_loop_escapes(loop, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0)
    tracer = sys.gettrace()
    report = check("softmax", build("softmax", ("top = ", f"{loop}\ntop = ")))
    assert report.status == "undecided" and "never ends" in report.message
    assert sys.gettrace() is tracer and torch.is_grad_enabled()


def test_endless_recursion_is_an_error_like_any_other():
    def softmax(x):
        return softmax(x)

    assert "RecursionError" in check("softmax", softmax).message


def test_an_interrupt_reaches_the_reader():
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check("softmax", interrupted)


@pytest.mark.parametrize(
    ("exercise", "solution", "need"),
    [
        ("softmax", torch.ones(3), "without calling it"),
        ("gqa", nn.Linear, "needs a function"),
        ("multi_head", nn.MultiheadAttention(8, 2), "the class itself"),
    ],
)
def test_the_wrong_kind_of_thing_is_undecided(exercise, solution, need):
    report = check(exercise, solution)
    assert (report.status, report.bugs, report.passed) == ("undecided", [], False)
    assert need in report.message


NORM = ("self.H = H", "self.H, self.norm = H, nn.LayerNorm(D)")


@pytest.mark.parametrize(
    ("edits", "need"),
    [
        ([NORM, ("self.w_o(out)", "self.norm(x + self.w_o(out))")], "norm.weight"),
        ([NORM, ("self.w_q(x)", "self.norm(self.w_q(x))")], "norm.weight"),
        (
            [
                ("o = nn.Linear(D, D)", "o = nn.Linear(D * H, D)"),
                ("Linear(D, D)", "Linear(D, D * H)"),
                ("D // self.H", "D"),
                ("reshape(B, T, D)", "reshape(B, T, -1)"),
            ],
            "head dimension d_model / num_heads",
        ),
        (
            [("nn.Linear(D, D)", "lambda x, f=nn.Linear(D, D): f(x)")],
            "could not be found",
        ),
    ],
)
def test_a_layer_that_the_grader_cannot_read_is_undecided(edits, need):
    report = check("multi_head", build("multi_head", *edits))
    assert (report.status, report.bugs) == ("undecided", []), report
    assert need in report.message and "The grader needs" in report.message


def test_an_unknown_exercise_is_the_callers_error():
    with pytest.raises(ValueError, match="no exercise 'mha'.*'multi_head'"):
        check("mha", len)
    with pytest.raises(TypeError, match="name comes first"):
        check(len, "softmax")


def random_state():
    return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()


@pytest.mark.parametrize("exercise", ["softmax", "multi_head", "flash"])
def test_a_solution_that_meddles_leaves_no_trace(exercise, capsys):
    def meddle(*args):
        torch.manual_seed(7), np.random.seed(7), random.seed(7)
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        print("debugging")
        return torch.rand(np.random.randint(1, 3))

    before, tracer = random_state(), sys.gettrace()
    report = check(exercise, hand_in(exercise, meddle))
    assert random_state() == before and sys.gettrace() is tracer
    assert torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled()
    assert not tracemalloc.is_tracing()
    assert capsys.readouterr().out == "" and "debugging" in report.message


def test_the_default_device_and_the_threads_are_put_back():
    threads = torch.get_num_threads()

    def meddle(x):
        torch.set_default_device("meta")
        torch.set_num_threads(threads + 1)
        return x.softmax(-1)

    check("softmax", meddle)
    assert torch.ones(1).device.type == "cpu" and torch.get_num_threads() == threads


@pytest.mark.parametrize(
    "setting",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_readers_settings_do_not_change_the_verdict(setting):
    before = random_state()
    with setting():
        reports = [check(name, build(name)) for name in ("multi_head", "flash")]
    assert all(reports), reports
    assert random_state() == before


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_two_slips_at_once_never_pass(data):
    exercise = data.draw(st.sampled_from(list(SOURCES)))
    slips = [(bugs, edits) for name, bugs, edits in WRONG if name == exercise]
    first_bugs, first = data.draw(st.sampled_from(slips))
    _, second = data.draw(st.sampled_from([s for s in slips if s[0] != first_bugs]))
    try:
        solution = build(exercise, *first, *second)
    except (LookupError, SyntaxError):  # the second edit's line is gone
        solution = build(exercise, *first)
    assert check(exercise, solution).status == "failed"


@pytest.mark.slow
def test_no_check_loads_the_compiler():
    """Importing it takes seconds, which would be most of a reader's first check."""
    program = (
        "import sys; from mha_lab.practice import check;"
        "from tests.practice.wrong import SOURCES, build;"
        "assert all(check(name, build(name)) for name in SOURCES);"
        "assert not {'torch._dynamo', 'sympy'} & sys.modules.keys()"
    )
    root = __file__.rsplit("tests", 1)[0]
    subprocess.run([sys.executable, "-c", program], check=True, cwd=root)
