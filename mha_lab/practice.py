"""Exercises with a grader that names the mistake.

`check("softmax", my_softmax)` grades a solution in PyTorch or in NumPy, and
`contract("softmax")` says exactly what the exercise asks for. Both also take the path
of a folder that holds an exercise of your own.
"""

from mha_book.grader import Report, check, contract

__all__ = ["Report", "check", "contract"]
