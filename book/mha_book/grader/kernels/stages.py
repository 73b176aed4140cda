"""The stages of a kernel's check: small inputs, then a large one, then machine code."""

from mha_book.grader.cases import Case
from mha_book.grader.exercise import Exercise, Verdict
from mha_book.grader.kernels import build, traffic
from mha_book.grader.kernels.diagnosis import diagnose
from mha_book.grader.kernels.trial import KernelTrial
from mha_book.grader.report import Finding
from mha_book.grader.running.sandbox import describe, is_blank

MAX_CONFIGS = 4  # of an autotuner's, since each takes a second or two

REFUSES_VIEWS = (
    "Warning: it refuses some inputs that are not contiguous, so it was not checked on "
    "those. Pass the strides to the kernel, and it can take them."
)


def run_small(task: Exercise, cases: list[Case]) -> list[KernelTrial]:
    trials = [run(task, cases[0])]
    for launch in trials[0].launches:  # a GPU would get no further than this
        build.type_check(launch)
    trials += [run(task, case) for case in cases[1:]]
    if any(map(_refused_a_view, trials)):
        trials = [trial for trial in trials if not _refused_a_view(trial)]
        task.notes.append(REFUSES_VIEWS)
    return trials


def run_large(task: Exercise, trials: list[KernelTrial], large: Case) -> list[Finding]:
    """Count the bytes and compile, given the right trials of the small cases."""
    # On a GPU any config may win. The first has been tried on everything.
    offered = max(1, *(trial.configs for trial in trials))
    n = min(offered, MAX_CONFIGS)
    measured = []
    for config in (i * offered // n for i in range(n)):
        again = [trials[1].case, large] if config else [large]
        new = [run(task, case, config) for case in again]
        if findings := diagnose(new) or traffic.waste(new[-1]):
            return findings
        trials += new
        measured.append(new[-1])

    best, kernels = build.build(measured, trials)
    task.notes += [traffic.summary(best), *map(build.summary, kernels)]
    task.notes.append("It was interpreted and compiled, not run on a GPU.")
    if n < offered:
        task.notes.append(f"Only {n} of the {offered} autotune configs were checked.")
    if best.edits_inputs:
        task.notes.append("Warning: your kernel overwrites its input.")
    return []


def run(task: Exercise, case: Case, config: int = 0) -> KernelTrial:
    """A trial, unless it shows that there is no kernel of the reader's to grade."""
    trial = KernelTrial(task, case, config)
    launches = trial.launches
    functions = [launch.kernel.fn for launch in launches]
    blank = functions and all(map(is_blank, functions)) and not trial.right
    if blank or trial.outcome.unwritten:
        raise Verdict("not_implemented")
    if any(function.__module__.startswith("mha_lab.") for function in functions):
        raise Verdict("no_kernel", "The kernel that it launches is the package's.")
    if trial.actual is not None and not launches:
        raise Verdict("no_kernel", "No kernel was launched.")
    if trial.pytorch.used:
        raise Verdict("no_kernel", f"It uses numbers from {trial.pytorch.used}.")
    for launch in launches:
        if launch.error and not isinstance(launch.error, AssertionError):
            build.type_check(launch)  # the compiler's reason is the better one
            raise Verdict(
                None,
                "The compiler accepts this kernel, but Triton's interpreter cannot run "
                "it, so write it another way. For one thing, the interpreter has no "
                "libdevice: use tl.exp, tl.log and the like. " + describe(launch.error),
            )
    return trial


def _refused_a_view(trial: KernelTrial) -> bool:
    """Insisting on contiguous inputs is common, and gives nobody a wrong answer."""
    refusal = isinstance(trial.outcome.call.error, AssertionError | ValueError)
    return refusal and trial.strided and not trial.launches
