"""Find the step that is wrong, when no switch of the model gives a solution's results.

Each experiment takes a step out of play. With equal scores, say, only the mask, the
values and the output projection are left. Make the values one-hot too, and the output
is the attention weights themselves.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mha_book.grader.cases import TIGHT, Case, Outcome, Trial, close, float32, same
from mha_book.grader.examples import example
from mha_book.grader.functions.base import FunctionBase
from mha_book.grader.report import Finding
from mha_book.grader.running.caller import Caller
from mha_book.grader.running.sandbox import describe

_SCORING = ("q", "k", "k_new", "k_cache", "w_q", "w_k")
_BATCHED = ("q", "k", "v", "k_new", "v_new", "k_cache", "v_cache", "x", "context")
_ONE_HOT = "All scores are equal here, and the values one-hot, so out is the weights."


def locate(task: FunctionBase, trials: list[Trial]) -> Finding | None:
    mild = [trial for trial in trials if trial.case.tolerance == TIGHT and trial.ran]
    wrong = [trial for trial in mild if not trial.right]
    if not task.attends or not wrong or not all(t.well_formed for t in wrong):
        return None

    def found(bug: str, trial: Trial, detail: str = "") -> Finding:
        shown = example(trial.case, task.results, trial.expected, trial.outcome)
        return Finding(bug, detail, shown)

    for trial in (trial for trial in wrong if len(trial.expected[0]) > 1):
        alone = task.run(_last_sequence(trial.case)).values
        together = tuple(x[-1:] for x in trial.outcome.values or ())
        if alone and not same(alone, together, TIGHT):
            return found("batch_mixed", trial)
    if task.heads_are_an_input and all(
        task.trial(Case(t.case.inputs | {"num_heads": 1})).right for t in wrong
    ):
        return found("heads_wrong", wrong[0])
    if all(task.trial(_equal_scores(trial.case)).right for trial in wrong):
        return found(task.blame_scores(trials), wrong[0])

    for case in (trial.case for trial in wrong):
        if (once := _one_hot(case, 1)) and (twice := _one_hot(case, 2)):
            trial = task.trial(once)
            if trial.right or not trial.well_formed:
                continue
            doubled = (task.run(twice).values or (np.empty(0),))[0]
            weights = trial.first
            # Only a weighted sum of the values has weights to read.
            if doubled.shape != weights.shape or not np.allclose(
                doubled, 2 * weights, atol=TIGHT, equal_nan=True
            ):
                return None
            if bug := _read_weights(case, weights, trial.expected[0]):
                return found(bug, trial, _ONE_HOT)
    return None


def first_nan(caller: Caller, run: Callable[[], Outcome], masks: bool) -> Finding:
    """Where a result's NaN comes from. `masks` is whether the solution applies one."""
    with caller.spy("softmax") as scores, caller.raising_on_nan():
        error = run().call.error
    place = describe(error) if isinstance(error, FloatingPointError) else ""
    times_zero = place.endswith("in multiply") or any(
        np.isnan(x).any() and np.isinf(x).any() for x in scores
    )
    detail = place and f"The first NaN: {place.replace('FloatingPointError: ', '')}."
    return Finding("mask_times_infinity" if masks and times_zero else "nan", detail)


def _read_weights(case: Case, weights: np.ndarray, wanted: np.ndarray) -> str | None:
    projected = "w_o" in case.inputs
    keys = wanted.any(axis=tuple(range(wanted.ndim - 1)))
    rows = np.isfinite(weights).all(axis=-1) & weights.any(axis=-1)  # that saw a key
    weights, wanted = weights[rows], wanted[rows]
    seen = abs(weights) > TIGHT
    if not rows.any() or (projected and (seen & ~keys).sum() > seen.sum() / 2):
        return None
    if not close(weights.sum(axis=-1), np.ones(1), TIGHT).all():
        # In a layer, the fault could as well be in a projection.
        return None if projected else "not_normalised"
    if "block_size" in case.inputs:
        return "tiles_miscounted"
    if close(weights, seen / seen.sum(axis=-1, keepdims=True), TIGHT).all():
        return "wrong_keys_visible"
    leaks = (seen & (wanted == 0)).any() and (seen | (wanted == 0)).all()
    return "mask_fill_too_small" if leaks else None


def _last_sequence(case: Case) -> Case:
    batched = [n for n in (*_BATCHED, "key_mask") if case.inputs.get(n) is not None]
    return replace(case, inputs=case.inputs | {n: case.inputs[n][-1:] for n in batched})


def _equal_scores(case: Case) -> Case:
    zeros = {n: np.zeros_like(x) for n, x in case.inputs.items() if n in _SCORING}
    return Case(case.inputs | zeros, captions=dict.fromkeys(zeros, "zeros"))


def _one_hot(case: Case, value: int) -> Case | None:
    """Equal scores, and key j's value is `value` in feature j. None if it cannot be."""
    case = _equal_scores(case)
    inputs = case.inputs
    if "w_v" in inputs:
        source = "context" if "context" in inputs else "x"
        _, S, D = inputs[source].shape
        if S > D or inputs["w_v"].shape != (D, D):
            return None
        inputs["w_v"] = inputs["w_o"] = float32(np.eye(D))
        case.captions |= dict.fromkeys(("w_v", "w_o"), "identity")
        inputs[source] = 0 * inputs[source] + float32(value * np.eye(S, D))
        return case
    values = [name for name in ("v_cache", "v_new", "v") if name in inputs]
    lengths = [inputs[name].shape[-2] for name in values]
    rows = np.split(float32(value * np.eye(sum(lengths))), np.cumsum(lengths))
    for name in inputs.keys() & {*_SCORING, *values}:
        inputs[name] = float32(np.zeros((*inputs[name].shape[:-1], sum(lengths))))
    for name, part in zip(values, rows, strict=False):
        inputs[name] += part
    return case
