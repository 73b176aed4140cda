"""What the grader can say about one mistake."""

from typing import NamedTuple


class Mistake(NamedTuple):
    """What a report says about one mistake.

    Attributes:
        title: What is wrong, in a few words.
        explanation: What the code does and where to look, with no code.
        chapter: The chapter to reread, if it is not the exercise's own.
        repeats_task: Whether the reader may have misread the task, so that the report
            should show it again.
    """

    title: str
    explanation: str
    chapter: int | None = None
    repeats_task: bool = False
