"""Compile what a solution launched, as a GPU would have before running it."""

import triton

from mha_book.grader.exercise import Verdict
from mha_book.grader.kernels.trial import KernelTrial, Launch
from mha_book.grader.running.sandbox import describe
from mha_lab.backends.kernels import compiler
from mha_lab.backends.kernels.table import CARDS, KIB

GPU = "A100"
SHARED_MEMORY = CARDS[GPU].shared_memory or 0


def type_check(launch: Launch) -> None:
    """End the grading if the compiler's front end rejects this launch."""
    _compile(launch, front_end_only=True)


def build(
    measured: list[KernelTrial], trials: list[KernelTrial]
) -> tuple[KernelTrial, list[compiler.Compiled]]:
    """The first measured config that fits the GPU, with its machine code.

    Args:
        measured: The large input, under each autotune config that was checked.
        trials: Every input. Triton recompiles for other constants and for an
            integer that equals 1, so each must at least get through the front end.
    """
    for trial in trials:
        _refuse_whole_sequence(trial)
        for launch in trial.launches:
            type_check(launch)
    built = [(trial, _machine_code(trial)) for trial in measured]
    # An autotuner passes over a config that does not fit.
    best, kernels = min(built, key=lambda pair: _shared(pair[1]) > SHARED_MEMORY)
    widest = max((t for t in trials if t.config == best.config), key=_largest_tile)
    needed = _shared(kernels)
    if _largest_tile(widest) > _largest_tile(best):  # tiles that grow with the input
        needed = max(needed, _shared(_machine_code(widest)))
    if needed > SHARED_MEMORY:  # compiling does not enforce the limit; a launch would
        raise Verdict(
            "too_much_shared_memory",
            f"{best.launches[0].place}: a program needs {needed / KIB:.0f} KiB, and an "
            f"{GPU} allows {SHARED_MEMORY // KIB}.",
        )
    return best, kernels


def summary(code: compiler.Compiled) -> str:
    text = (
        f"{code.name} compiles for an {GPU}, with {code.registers} registers per "
        f"thread and {code.shared_memory / KIB:.0f} of {SHARED_MEMORY // KIB} KiB of "
        "shared memory."
    )
    if code.spilled_bytes:
        text += f" It spills {code.spilled_bytes} bytes per thread: try smaller tiles."
    return text


def _refuse_whole_sequence(trial: KernelTrial) -> None:
    """One tile for all the keys cannot fit, and would take minutes to compile."""
    for event in trial.events if trial.task.attends else ():
        size = event.offsets.size * event.buffer.tensor.element_size()
        if size > SHARED_MEMORY:
            raise Verdict(
                "too_much_shared_memory",
                f"{event.place}: this tile alone is {size / KIB:.0f} KiB, and an {GPU} "
                f"allows {SHARED_MEMORY // KIB}. Loop over tiles of a fixed size.",
            )


def _machine_code(trial: KernelTrial) -> list[compiler.Compiled]:
    return [code for launch in trial.launches if (code := _compile(launch))]


def _shared(kernels: list[compiler.Compiled]) -> int:
    return max(code.shared_memory for code in kernels)


def _largest_tile(trial: KernelTrial) -> int:
    return max((event.offsets.size for event in trial.events), default=0)


def _compile(launch: Launch, front_end_only: bool = False) -> compiler.Compiled | None:
    run = compiler.type_check if front_end_only else compiler.compile_launch
    try:
        return run(CARDS[GPU], launch.kernel, launch.grid, launch.args, launch.kwargs)
    except triton.CompilationError as error:
        reason = compiler.explain(error, launch.kernel)
    except Exception as error:  # about the launch as a whole, so it has no line
        reason = f"{launch.place}: {describe(error.with_traceback(None))}"
    raise Verdict("does_not_compile", reason)
