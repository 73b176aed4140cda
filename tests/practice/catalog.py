"""The book's exercises, by kind."""

from mha_book.grader import FunctionExercise
from mha_book.grader.folders import load, specs

ALL = {name: load(name).exercise for name in specs()}
EXERCISES = {n: x for n, x in ALL.items() if issubclass(x, FunctionExercise)}
KERNEL_EXERCISES = {n: x for n, x in ALL.items() if n not in EXERCISES}
