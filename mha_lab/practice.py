"""Exercises with a grader that names the mistake.

`check("softmax", my_softmax)` grades a solution in PyTorch or in NumPy, and
`contract("softmax")` says exactly what the exercise asks for. Grading NumPy needs
no other library.
"""

from mha_book.grader.grader import check, contract
from mha_book.grader.report import Report

__all__ = ["Report", "check", "contract"]
