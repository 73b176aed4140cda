"""Solutions in NumPy, with PyTorch at hand and without it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mha_lab.practice import check
from tests.practice.catalog import EXERCISES
from tests.practice.in_numpy import MAX, WRONG, build

PYTORCH_ONLY = r"keepdim=|dim=|masked_fill|\.view\(|contiguous|detach|torch\."


def python(program):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], check=True, cwd=root)


@pytest.mark.parametrize("exercise", EXERCISES)
def test_a_right_solution_passes(exercise):
    report = check(exercise, build(exercise))
    assert report.passed and "Warning" not in report.message, report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exercise", "bugs", "edits"),
    WRONG,
    ids=[f"{e}-{'+'.join(b)}" for e, b, _ in WRONG],
)
def test_a_wrong_solution_fails_for_exactly_its_mistakes(exercise, bugs, edits):
    report = check(exercise, build(exercise, *edits))
    assert (report.status, sorted(report.bugs)) == ("failed", sorted(bugs)), report
    assert not re.search(PYTORCH_ONLY, report.message)


@pytest.mark.parametrize(
    ("edit", "advice"),
    [
        (("keepdims", "keepdim"), "axis= and keepdims="),
        (("k.swapaxes", "k.transpose"), "use swapaxes"),
        (("np.where(mask, scores,", "scores.masked_fill(~mask,"), "np.where"),
        (("q.shape[-1]", "q.size(-1)"), "x.shape[axis]"),
        (("mask is not None", "mask"), "is not None"),
    ],
)
def test_a_habit_from_pytorch_gets_numpys_spelling(edit, advice):
    report = check("single_head", build("single_head", edit))
    assert "exception" in report.bugs and advice in report.message, report


def test_a_dot_t_on_four_axes_is_explained():
    report = check("multi_head", build("multi_head", (".swapaxes(-1, -2)", ".T")))
    assert "exception" in report.bugs and "swapaxes(-1, -2)" in report.message, report


def test_tiling_only_the_queries_gets_a_warning():
    attend = build("single_head")

    def flash(q, k, v, block_size):
        starts = range(0, q.shape[2], block_size)
        return np.concatenate(
            [attend(q[:, :, i : i + block_size], k, v) for i in starts], 2
        )

    report = check("flash", flash)
    assert report.passed and "all the keys at once" in report.message, report


def test_a_cache_that_holds_more_than_the_kv_heads_gets_a_warning():
    solution = build("decoder_attention", ("w_o, cache\n", "w_o, (*cache, k)\n"))
    report = check("decoder_attention", solution)
    assert report.passed and "by 40 numbers a token, where 16" in report.message


@pytest.mark.slow
def test_grading_numpy_needs_no_other_library():
    python(f"""
import sys
class Absent:
    def find_spec(name, *args):
        if name in ("torch", "triton", "mha_lab", "IPython", "matplotlib"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
from mha_book.grader import check, contract
from tests.practice.in_numpy import SOURCES, build
for name in SOURCES:
    assert check(name, build(name))._repr_html_().count(": passed") and contract(name)
assert check("softmax", build("softmax", ({MAX!r}, ""))).bugs == ["softmax_overflow"]
assert check("softmax", lambda x: x.softmax(-1)).bugs == ["exception"]

from einops import rearrange
from tests.practice.in_numpy import edited
merge = "y.transpose(0, 2, 1, 3).reshape(B, T, H * d_h)"
edit = merge, "rearrange(y, 'b h t d -> b t (h d)')"
scope = dict(np=sys.modules["numpy"], rearrange=rearrange)
assert check("multi_head", edited(SOURCES["multi_head"], [edit], scope))
""")


@pytest.mark.slow
def test_pytorch_loads_only_when_something_needs_it():
    python("""
import sys
from mha_book.grader import check
from tests.practice.in_numpy import build
assert check("gqa", build("gqa")) and not check("gqa", build("gqa", ("@ v", "@ w")))
assert not {"torch", "mha_lab"} & sys.modules.keys()
assert check("softmax", lambda x: x.softmax(-1))
""")
