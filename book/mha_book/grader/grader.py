"""`check`: run a solution, compare it with the right answer, and report."""

import importlib
from contextlib import suppress
from typing import Any

from mha_book.exercises import EXERCISES
from mha_book.exercises.base import Exercise, Verdict
from mha_book.grader.diagnosis import diagnose
from mha_book.grader.report import Contract, Finding, Report
from mha_book.grader.sandbox import describe, isolated, pytorch

# These need PyTorch, so they are imported only when one is asked for.
TRITON_EXERCISES = tuple(
    f"triton_{name}" for name in ("load", "softmax", "matmul", "flash", "causal")
)


def check(exercise: str, solution: Any) -> Report:
    """Grade a solution and, if it is wrong, name the likely mistake.

    The solution runs in this process, on small float32 inputs: CPU tensors or NumPy
    arrays, whichever it is written for. Whatever it raises goes into the report, and
    an endless loop is stopped. The random state of PyTorch, NumPy and Python is left
    as it was, and so are PyTorch's default dtype, device and threads.

    A `triton_*` solution is a function that launches Triton kernels. They are
    interpreted on the CPU and compiled for an A100, so no GPU is needed.

    Args:
        exercise: `"softmax"`, `"single_head"`, `"multi_head"`, `"causal_mask"`,
            `"causal_layer"`, `"sliding_window"`, `"cross_attention"`, `"rope"`,
            `"kv_cache"`, `"gqa"`, `"decoder_attention"`, `"flash"`, `"backward"`,
            `"merge"`, `"block"`, `"sampling"`, `"modern_attention"`,
            `"linear_attention"`, `"paged"`, `"triton_load"`, `"triton_softmax"`,
            `"triton_matmul"`, `"triton_flash"` or `"triton_causal"`.
            `contract(exercise)` says what each one asks for.
        solution: Your function or, for a whole layer, your class. Pass the thing
            itself, without calling it.

    Returns:
        A `Report`. Leave it as the last line of a cell, or print it.

    Raises:
        ValueError: There is no such exercise.
    """
    make = _find(exercise)
    had_pytorch = pytorch() is not None
    task = make(solution)
    report = _grade(task)
    if had_pytorch:
        return report
    # Code that calls only a tensor's methods need never have imported PyTorch.
    if task.runner.may_need_tensors and not report.passed:
        with suppress(ImportError):
            importlib.import_module("torch")
    return _grade(make(solution)) if pytorch() else report


def contract(exercise: str) -> str:
    """Say exactly what an exercise asks for: signature, shapes and rules.

    Returns:
        A string, which displays readably as the last line of a cell.

    Args:
        exercise: A name that `check` accepts.
    """
    task = _find(exercise)
    return Contract(f"{task.signature}\n\n{task.contract}")


def _find(exercise: str) -> Any:
    """The exercise's class: an `Exercise`, or a `KernelExercise`."""
    names = ", ".join(map(repr, [*EXERCISES, *TRITON_EXERCISES]))
    if not isinstance(exercise, str):
        raise TypeError(
            f"exercise must be a name, got {type(exercise).__name__}. The name comes "
            f'first, as in check("softmax", my_softmax). Choose from {names}.'
        )
    if exercise in TRITON_EXERCISES:
        from mha_book.grader.kernels.exercises import KERNEL_EXERCISES

        return KERNEL_EXERCISES[exercise]
    if exercise not in EXERCISES:
        raise ValueError(f"There is no exercise {exercise!r}. Choose from {names}.")
    return EXERCISES[exercise]


def _grade(task: Any) -> Report:
    with isolated():
        try:
            if isinstance(task, Exercise):
                task.prepare()
                findings = diagnose(task)
            else:
                from mha_book.grader import kernels

                findings = kernels.grade(task)
        except Verdict as verdict:
            findings = [verdict.finding]
        except Exception as error:  # inspecting a strange object can run its code
            if (torch := pytorch()) and isinstance(error, torch.UnsupportedTorchError):
                raise  # no fault of the solution
            need = (
                f"The grader could not examine this solution ({describe(error)}). "
                "It needs plain code that works on NumPy arrays or CPU tensors."
            )
            findings = [Finding(None, need)]
    # An open question matters only while nothing is known to be wrong.
    findings = [finding for finding in findings if finding.bug] or findings[:1]
    return Report(
        exercise=task.name,
        _chapter=task.chapter,
        _contract=contract(task.name),
        _findings=tuple(findings),
        _notes=() if findings else tuple(dict.fromkeys(task.notes)),
    )
