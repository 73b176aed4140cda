"""What the grader can say about one mistake."""

from typing import NamedTuple


class Mistake(NamedTuple):
    chapter: int | None  # None: the chapter of the exercise
    title: str
    explanation: str
