"""The grader: it runs a solution, and names the mistake in a wrong one.

    harness             `check` and `contract`: read this first
    folders             find an exercise's folder, and load its two files
    exercise            what the harness asks of every exercise
    cases, switches     the inputs; the mistakes that a model is told to make
    report, examples    what the reader is shown

    functions/          exercises that ask for a function on arrays
    layers/             those that also take a class, whose weights are found by probing
    kernels/            those that ask for a Triton kernel

    running/            call a reader's code, and survive whatever it does
    models/, mistakes/  the steps and the mistakes that several exercises share

Grading NumPy imports neither PyTorch nor `mha_lab`, so it runs in a browser.
"""

from mha_book.grader.cases import Case
from mha_book.grader.functions.exercise import FunctionExercise
from mha_book.grader.harness import check, contract
from mha_book.grader.mistakes.mistake import Mistake
from mha_book.grader.report import Report

__all__ = ["Case", "FunctionExercise", "Mistake", "Report", "check", "contract"]
