"""The Triton exercises, graded with no GPU.

    grading              the order of a check: read this first
    exercises, models    each one's contract and inputs; its answer, with mistakes
    trial                run a solution on one input, and record every access
    pytorch_work         see that PyTorch does not do the kernel's job
    accesses             what the record shows: masks, strides and races
    diagnosis            name the mistake
    traffic, build       count the bytes; compile what was launched

Triton is imported only when one of these exercises is checked.
"""

from importlib.util import find_spec

from mha_book.grader.kernels.exercises import KernelExercise
from mha_book.grader.report import Finding

NO_TRITON = (
    "This exercise needs Triton, which is not installed. On Linux run `pip install "
    "triton`; it needs no GPU. There is none for macOS, so use Colab there."
)


def grade(task: KernelExercise) -> list[Finding]:
    """Everything that is wrong with a solution: nothing, if it is right."""
    if find_spec("triton") is None:
        return [Finding(None, NO_TRITON)]
    from mha_book.grader.kernels.grading import examine

    return examine(task)
