"""Whatever is handed in, and however Triton is set up, `check` leaves no trace."""

import os
import subprocess
import sys
from functools import partial

import pytest
import triton
import triton.language as tl
from triton.runtime import Autotuner

from mha_book.grader.kernels import trial
from mha_lab import attention
from mha_lab.practice import check, contract
from tests.practice.catalog import KERNEL_EXERCISES
from tests.practice.kernels import plain
from tests.practice.kernels.wrong import FLASH, LOAD, SUMS_LAUNCH, build, cell, edited


def run_python(code, **environment):
    command, env = [sys.executable, "-c", code], os.environ | environment
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("exercise", KERNEL_EXERCISES)
def test_an_untouched_triton_template_gets_the_task(exercise):
    def template(*args):
        raise NotImplementedError

    report = check(exercise, template)
    assert report.message.startswith(f"{exercise}: not written yet")
    assert contract(exercise).split("\n\n")[1] in report.message


def test_an_empty_triton_kernel_is_not_written_yet():
    empty = "@triton.jit\ndef sums_kernel(x, out, N, stride, C: tl.constexpr): ...\n"
    assert check(LOAD, cell(edited() + empty)[LOAD]).bugs == ["not_implemented"]


def test_the_triton_kernel_itself_or_the_packages_is_no_solution():
    assert "Pass the function that launches" in check(LOAD, plain.sums_kernel).message
    assert check(FLASH, partial(attention, backend="triton")).bugs == ["no_kernel"]


@pytest.mark.parametrize(
    ("launch", "bug", "words"),
    [
        ("sums_kernel[M](x, out, N, N, 64)", "exception", "such as (n,)"),
        ("sums_kernel.warmup(x, out, N, N, 64, grid=(1,))", "exception", "needs a GPU"),
        ("sums_kernel[(M,)](x, out, N)", "does_not_compile", "'stride'"),
        (f"{SUMS_LAUNCH}; return", "returns_none", "return missing"),
    ],
)
def test_a_wrong_triton_launch_is_explained(launch, bug, words):
    report = check(LOAD, build(LOAD, SUMS_LAUNCH, launch))
    assert report.bugs == [bug] and words in report.message, report


def test_a_stray_triton_access_is_reported_at_its_line_and_not_made():
    edits = ("out + row, ", "out + row + 2**30, ", SUMS_LAUNCH)
    caught = f"try: {SUMS_LAUNCH}\n    except Exception: pass"
    report = check(LOAD, build(LOAD, *edits, caught))
    number = plain.sums_kernel.fn.__code__.co_firstlineno + 7
    assert report.bugs == ["out_of_bounds"]
    assert f"In sums_kernel, line {number} (tl.store(out + row" in report.message


def test_an_endless_triton_kernel_is_stopped(monkeypatch):
    monkeypatch.setattr(trial, "MAX_OPERATIONS", 300)
    forever = "start = 0\n    while start < N:"
    report = check(LOAD, build(LOAD, "for start in range(0, N, C):", forever))
    assert report.status == "undecided" and "never ends" in report.message


@pytest.mark.slow
def test_a_triton_helper_that_a_notebook_redefines_is_compiled_afresh():
    helper = """
@triton.jit
def add_up(x):
    for _ in range(1):
        {}
    return tl.sum(x)
"""
    names = cell(edited("tl.sum(total)", "add_up(total)") + helper.format("pass"))
    assert check(LOAD, names[LOAD])
    names["add_up"] = cell(edited() + helper.format("break"))["add_up"]
    report = check(LOAD, names[LOAD])
    assert report.bugs == ["does_not_compile"] and "In add_up, line" in report.message


@pytest.mark.slow
def test_triton_is_left_as_it_was():
    owners = (
        tl,
        tl.core,
        tl.tensor,
        triton.JITFunction,
        Autotuner,
        triton.runtime.driver,
    )
    assert check(LOAD, plain.triton_load)  # Triton sets some things up on first use
    before = [dict(vars(owner)) for owner in owners]
    assert check(LOAD, plain.triton_load)
    assert not check(LOAD, build(LOAD, "out + row, ", "out - 1, "))
    assert [dict(vars(owner)) for owner in owners] == before
    assert triton.JITFunction.run.__module__.startswith("triton.")
    assert Autotuner.run.__module__.startswith("triton.")


@pytest.mark.slow
def test_with_triton_interpret_set_the_kernel_is_still_compiled(tmp_path):
    code = """
import os, torch
from mha_lab.practice import check
from tests.practice.kernels import plain, styles
from tests.practice.kernels.wrong import DO_NOT_COMPILE, build
x = torch.randn(3, 5)
plain.triton_softmax(x)  # the reader tries it out first, which patches tl.core
report = check("triton_softmax", styles.softmax_in_two_kernels)
assert "compiles for an A100" in report.message, report
exercise, _, reason, *edits = DO_NOT_COMPILE[2]
assert reason in check(exercise, build(exercise, *edits)).message
torch.testing.assert_close(plain.triton_softmax(x), x.softmax(1))
assert os.environ["TRITON_INTERPRET"] == "1"
"""
    run_python(code, TRITON_INTERPRET="1", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
def test_only_the_triton_exercises_need_triton(tmp_path):
    code = """
import sys
from unittest import mock
from mha_lab.practice import check, contract
assert check("softmax", lambda x: x.softmax(-1)) and contract("triton_flash")
assert "triton" not in sys.modules
with mock.patch.dict(sys.modules, triton=None):
    report = check("triton_softmax", lambda x: x)
assert report.status == "undecided" and "pip install triton" in report.message, report

# It calls Python's max, which must compile though the interpreter ran first.
from tests.practice.kernels.styles import softmax_in_two_kernels
report = check("triton_softmax", softmax_in_two_kernels)
assert report.passed, report
"""
    run_python(code, TRITON_CACHE_DIR=str(tmp_path))
