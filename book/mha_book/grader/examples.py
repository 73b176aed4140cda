"""Lay out an input with its expected and actual results, narrow enough for a phone."""

import math
import textwrap
from typing import Any

import numpy as np

from mha_book.grader.cases import Array, Case, Outcome, Values, close, same, to_float64

MAX_NUMBERS = 64  # more than this, and nobody would read them


def example(
    case: Case, names: tuple[str, ...], expected: Values, outcome: Outcome
) -> str:
    """The inputs, then each result that is wrong beside what it should be."""
    lines = inputs(case)
    if outcome.values is None:
        lines += [
            show(f"expected {n}", x) for n, x in zip(names, expected, strict=True)
        ]
        lines.append(no_result(outcome))
    else:
        for name, wanted, actual in zip(names, expected, outcome.values, strict=True):
            if not same((actual,), (wanted,), case.tolerance):
                lines += contrast(name, wanted, actual, case.tolerance)
    return "\n".join(lines + printout(outcome))


def no_result(outcome: Outcome) -> str:
    error = outcome.call.error
    return f"actual: {'no usable result' if error is None else type(error).__name__}"


def printout(outcome: Outcome) -> list[str]:
    """What the solution printed during this call, for those who debug that way."""
    printed = outcome.call.printed.strip()[:600]
    return ["your code printed", textwrap.indent(printed, "  ")] if printed else []


def inputs(case: Case) -> list[str]:
    return [
        f"{name} = {case.captions[name]}" if name in case.captions else show(name, x)
        for name, x in case.inputs.items()
        if x is not None
    ]


def contrast(name: str, wanted: Array, actual: Array, tolerance: float) -> list[str]:
    """Both arrays or, if they are large, the first row in which they differ."""
    if wanted.shape == actual.shape and wanted.size > MAX_NUMBERS // 2:
        *row, _ = np.argwhere(~close(actual, wanted, tolerance))[0].tolist()
        if row:
            name, wanted, actual = f"{name}{row}", wanted[*row], actual[*row]
    return [show(f"expected {name}", wanted), show(f"actual {name}", actual)]


def show(name: str, x: Any) -> str:
    if not hasattr(x, "shape"):
        return f"{name} = {x}"
    head = f"{name}, shape {list(x.shape)}"
    if not 0 < math.prod(x.shape) <= MAX_NUMBERS:
        return head
    x = to_float64(x).squeeze()  # the heading has the shape
    cells = [f"{round(number, 4) + 0:.6g}" for number in x.flatten().tolist()]
    width, columns = max(map(len, cells)), x.shape[-1] if x.ndim else 1
    per_matrix = columns * (x.shape[-2] if x.ndim > 1 else 1)
    lines = [head]
    for start in range(0, len(cells), columns):
        if start and start % per_matrix == 0:
            lines.append("")  # between the matrices of a stack
        row = cells[start : start + columns]
        lines.append("  " + " ".join(cell.rjust(width) for cell in row))
    return "\n".join(lines)
