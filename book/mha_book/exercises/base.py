"""What every exercise provides, and the parts that they share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product
from typing import Any, ClassVar

import numpy as np

from mha_book.grader.cases import (
    TIGHT,
    Array,
    Case,
    Inputs,
    Outcome,
    Trial,
    Values,
    first_result,
    read,
    to_float64,
)
from mha_book.grader.examples import example, inputs
from mha_book.grader.report import Finding
from mha_book.grader.runner import Runner
from mha_book.grader.sandbox import Call, is_blank, pytorch
from mha_book.grader.signatures import bind

# The switches that are on: each a key of MISTAKES, with its variant or "". In a
# family, "name:variant" is one of several ways to make the same mistake.
Bugs = dict[str, str]
Families = tuple[tuple[str, ...], ...]
# An experiment: given a case's inputs, new values for some of them.
Change = Callable[[Inputs], Inputs]

RETURNS_NONE = "So far there is no code to run, and the result is None."
COMMON = 3  # how many of each family count as common


class Verdict(Exception):
    """Ends the grading early, with one finding."""

    def __init__(
        self, bug: str | None, detail: str = "", example: str = "", adapter: str = ""
    ) -> None:
        super().__init__(bug)
        self.finding = Finding(bug, detail, example, adapter)


class Exercise(ABC):
    """One exercise, bound to one solution for the length of a check."""

    name: ClassVar[str]
    chapter: ClassVar[int]
    signature: ClassVar[str]
    contract: ClassVar[str]
    results: ClassVar[tuple[str, ...]] = ("out",)
    # The switches of the model. A family's members exclude each other, commonest first.
    # Three mistakes at once are sought only in the first six families.
    families: Families
    max_at_once: ClassVar[int] = 3
    dials: ClassVar[tuple[str, ...]] = ()  # switches whose variant is any number > 0
    differentiable: ClassVar[tuple[str, ...]] = ()  # inputs that need a gradient
    attends: ClassVar[bool] = False  # is out a weighted sum of values?
    causal: ClassVar[bool] = False  # must the solution build a mask of its own?
    heads_are_an_input = False  # can any case be run again with num_heads = 1?
    known_wrong = False  # set before `inspect`, which can then afford to give up early
    must_train = False  # is a backward pass that raises a failure?
    shortcut: ClassVar[str | None] = None  # the mistake of calling what `forbids` names

    def __init__(self, solution: Any) -> None:
        self.solution = solution
        self.runner = Runner(self.forbids)
        self.notes: list[str] = []  # remarks on a solution that passes

    @abstractmethod
    def cases(self) -> list[Case]:
        """The test inputs, the same on every check."""

    @abstractmethod
    def model(self, bugs: Bugs, *args: Any, **kwargs: Any) -> Values:
        """The results in float64 of a solution with exactly these mistakes."""

    def prepare(self) -> None:
        """Look the solution over before it is run."""
        require_function(self.name, self.solution)

    def forbids(self, name: str) -> bool:
        """Whether calling the operation or function `name` defeats the exercise."""
        return False

    def inspect(self) -> list[Finding]:
        """Check the rules that the results cannot show."""
        return []

    def recognize(self, trials: list[Trial]) -> str | None:
        """A mistake that the results prove, though no switch reproduces them."""
        failed = [trial for trial in trials if not trial.right]
        if all(t.reordered for t in failed):
            return "output_reordered"
        if any(t.case.tolerance == TIGHT or not t.ran for t in failed):
            return None
        finite = all(
            np.isfinite(x).all() for t in failed for x in t.outcome.values or ()
        )
        return "extreme_scores" if finite else "softmax_overflow"

    def blame_scores(self, trials: list[Trial]) -> str:
        """The mistake of a solution that is right whenever all scores are equal."""
        return "scores_wrong"

    def blame_crash(self, trial: Trial) -> str | None:
        """The mistake behind an error that the solution raised, if it can be shown."""
        return None

    def reword(self, findings: list[Finding]) -> list[Finding]:
        """The findings, with whatever only this exercise can add."""
        return findings

    def trains_on(self, case: Case) -> bool:
        """Whether gradients must be right on this case."""
        return True

    def function(self, case: Case) -> Callable[..., Any]:
        """The solution, as a function of the case's inputs by position."""
        return bind(self.solution, tuple(case.inputs))

    def run(self, case: Case) -> Outcome:
        """Call the solution on one case."""
        call = self.runner.call(self.function(case), *case.inputs.values())
        return self.outcome(call, case)

    def trial(self, case: Case) -> Trial:
        return Trial(case, self.model({}, **case.in_float64), self.run(case))

    def shown(self, trial: Trial) -> str:
        """The trial as a report's example: its inputs, and both sets of results."""
        return example(trial.case, self.results, trial.expected, trial.outcome)

    def right_after(self, change: Change, trials: list[Trial]) -> bool:
        """Whether the solution is right on all of these, once `change` is made."""
        changed = (
            Case(t.case.inputs | change(t.case.inputs), t.case.tolerance)
            for t in trials
        )
        return all(self.trial(case).right for case in changed)

    def first_cure(self, cures: dict[str, Change], trials: list[Trial]) -> str | None:
        """The first mistake whose change of the inputs puts all of these right."""
        found = (bug for bug, cure in cures.items() if self.right_after(cure, trials))
        return next(found, None)

    def outcome(self, call: Call, case: Case) -> Outcome:
        if call.forbidden:
            raise Verdict(self.shortcut, f"Your code reached {call.forbidden}.")
        if call.too_long:
            raise Verdict(
                None,
                "Your code ran too long on one small input, and was stopped. The "
                "grader needs it to finish: look for a loop that never ends.",
                "\n".join(inputs(case)),
            )
        return read(call, self.results)

    def cannot_call(self, reason: str, some_ran: bool = False) -> Finding:
        """The finding for a signature that does not fit, with a way to make it fit."""
        so_far = " It is right on every input that it could be given." * some_ran
        detail = (
            f"{reason}{so_far} Change the signature to the task's, or fill in this "
            "adapter and check that."
        )
        return Finding(None, detail, adapter=self.adapter())

    def adapter(self) -> str:
        head = " ".join(self.signature.split()).partition(" ->")[0]
        name = getattr(self.solution, "__name__", "")
        return (
            f"def adapter{head[head.index('(') :]}:\n"
            f"    return {name if name.isidentifier() else 'my_function'}(...)\n\n"
            f'check("{self.name}", adapter)'
        )

    def runs(self, case: Case) -> bool:
        """Whether the solution takes this case and returns the right shapes."""
        actual, wanted = self.run(case).values, self.predict({}, case)
        return [x.shape for x in actual or ()] == [x.shape for x in wanted or ()]

    def axes_to_drop(self, probe: Case) -> int:
        """How many of B and H a solution for one head or one sequence leaves out."""
        for count, shape in enumerate(["", "[B,T,d_h]", "[T,d_h]"]):
            if self.runs(probe.without_leading_axes(count)):
                if shape:
                    self.notes.append(
                        f"Warning: it takes only {shape}, and was checked that way. "
                        "The task's tensors are [B,H,T,d_h]."
                    )
                return count
        return 0

    def predict(self, bugs: Bugs, case: Case) -> Values | None:
        """The model's results, or None where these mistakes would raise an error."""
        try:
            return self.model(bugs, **case.in_float64)
        except (IndexError, ValueError):
            return None

    def gradients(self, case: Case, d_out: Array) -> Call:
        """Backpropagate through the solution. The call's value is a dict by name."""
        call = self.backpropagate(case, d_out, list(self.differentiable), [])
        if call.error is None:
            call.value = dict(zip(self.differentiable, call.value, strict=True))
        return call

    def backpropagate(
        self, case: Case, d_out: Array, names: list[str], weights: list[Any]
    ) -> Call:
        function = self.function(case)

        def forward(*args: Any) -> Any:
            return first_result(function(*args))

        call = self.runner.watch(
            lambda: pytorch().gradients(forward, case.inputs, names, weights, d_out)
        )
        if call.error is None:
            call.value = [to_float64(gradient) for gradient in call.value]
        return call


def require_function(exercise: str, solution: Any) -> None:
    """End the grading unless `solution` is a function with some code in it."""
    if solution is None or solution is ... or is_blank(solution):
        raise Verdict("not_implemented", RETURNS_NONE)
    if not callable(solution) or inspect.isclass(solution):
        got = "class" if callable(solution) else type(solution).__name__
        raise Verdict(
            None,
            f"The grader needs a function, and got a {got}. Pass the function "
            f'itself, without calling it: check("{exercise}", my_function).',
        )


def variants(name: str, *ways: str) -> tuple[str, ...]:
    return tuple(f"{name}:{way}" for way in ways)


def switched_on(switch: str) -> Bugs:
    name, _, variant = switch.partition(":")
    return {name: variant}


def mistake_sets(
    families: Sequence[Sequence[str]], size: int, rare: int | None = None
) -> Iterator[Bugs]:
    """Every way to make `size` mistakes, with at most one from each family.

    To keep the search short, at most `rare` of them are uncommon: one, unless there
    are three mistakes.
    """
    rare = int(size < 3) if rare is None else rare
    parsed = [[switch.partition(":")[::2] for switch in family] for family in families]
    for chosen in combinations(parsed, size):
        common = [family[:COMMON] for family in chosen]
        yield from map(dict, product(*common))
        for i in range(size if rare else 0):
            mixed = [*common[:i], chosen[i][COMMON:], *common[i + 1 :]]
            yield from map(dict, product(*mixed))


def unrepeatable(called: set[str], example: list[str]) -> Finding:
    """The finding for two calls that differ, given the operations that they used."""
    drops = any("dropout" in name or "dot_product" in name for name in called)
    bug = "dropout_in_eval" if drops else "not_repeatable"
    return Finding(bug, "Expected, below, is the first call.", "\n".join(example))
