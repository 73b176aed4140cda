"""The exercise `block`."""

import math
from collections.abc import Callable

import numpy as np

from mha_book.exercises import attention, heads
from mha_book.exercises.base import Bugs, Change, Exercise, variants
from mha_book.grader.cases import (
    LOOSE,
    TIGHT,
    Array,
    Case,
    Draw,
    Inputs,
    Trial,
    Values,
    float32,
)
from mha_book.grader.report import Finding

# In a variant, 1 is the attention sublayer and 2 is the MLP.
RESIDUALS = (
    "residual_from_norm:12",
    *variants("residual_missing", "12", "2", "1"),
    *variants("residual_from_norm", "1", "2"),
    *variants("residual_wrong_source", "input", "attention", "one for both"),
    *variants("residual_twice", "1", "2"),
    *variants("mlp_wrong_input", "input", "attention", "first norm"),
    *variants("sublayer_missing", "2", "1"),
    "sublayers_swapped",
)
PLACEMENT = (
    "post_norm:12",
    *variants("norm_missing", "2", "12", "1"),
    *variants("post_norm", "1", "2"),
    "norm_on_branch_output",
    "final_norm_added",
)
NORM = (
    "layer_norm_for_rms:centered",
    *variants("rms_formula", "sum", "no root", "no square", "multiplied"),
    *variants("layer_norm_for_rms", "unbiased", "std", "unbiased std", "mean only"),
    *variants("norm_wrong_axis", "1", "0", "012"),
    "norm_no_keepdim",
    *variants("epsilon_too_large", "1e6", "1e5"),
)
GAINS = (
    "gain_missing:12",
    "gain_reused:1",
    "gains_swapped",
    "gain_reused:2",
    *variants("gain_missing", "1", "2"),
    *variants("gain_misapplied", "before", "added", "plus one"),
)
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu by tanh": lambda x: x * (1 + np.tanh(0.797885 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "negative part": lambda x: np.minimum(x, 0),
}
MLP = (
    "activation_missing",
    "activation_misplaced:after",
    *variants("activation_wrong", *ACTIVATIONS),
    *variants("activation_misplaced", "both", "before"),
)
# Q, K and V come from one split, so few of the ways to mix them up are likely here.
OPERANDS = ("scores_transposed", "keys_and_values_swapped", "keys_as_values")
OUTPUT = ("merge_without_transpose", "no_output_projection", "projection_transposed:o")


class Block(Exercise):
    name = "block"
    chapter = 14
    signature = "block(x, w_qkv, w_o, w_up, w_down,\n    gain_1, gain_2, H) -> out"
    contract = (
        "Return one pre-norm transformer block: causal attention with H heads, then a "
        "ReLU MLP, each with its own RMSNorm and residual connection. x and out are "
        "[B,T,d_model]. Each weight is applied as x @ w, with no bias. w_qkv is "
        "[d_model,3·d_model]: all of Q's columns, then K's, then V's, and each head "
        "takes d_h = d_model / H adjacent ones. w_o is [d_model,d_model], w_up is "
        "[d_model,d_ff] and w_down is [d_ff,d_model]. gain_1 (attention) and gain_2 "
        "(MLP) are [d_model]. RMSNorm's epsilon is 1e-6, or any as negligible. Scores "
        "may be in the thousands. In PyTorch, gradients must flow back to x."
    )
    differentiable = ("x",)
    causal = True
    dials = (*attention.DIALS, "epsilon_too_large")
    families = (
        RESIDUALS,
        PLACEMENT,
        NORM,
        GAINS,
        attention.SCALE_WITH_HEADS,
        (*attention.MASKING[:2], *attention.DIAGONAL, *attention.MASKING[2:]),
        MLP,
        attention.SOFTMAX,
        (*variants("qkv_split_wrong", "by head", "by feature", "flat"), *heads.SPLIT),
        (*OUTPUT, *OPERANDS),
    )

    def cases(self) -> list[Case]:
        draw = Draw()
        cases = [
            _by_hand([[1, -7]], [1, 2], [3, 1], H=1),
            _by_hand([[1, -7], [5, -5]], [1, 2], [3, 1], H=1),
            _by_hand([[1, -7, 5, 5], [7, -1, -5, 5]], [1, 2, 1, 1], [3, 1, 1, 2], H=2),
        ]
        for sizes in [(2, 1, 4, 8, 2), (3, 3, 3, 3, 1), (1, 4, 8, 6, 4)]:
            cases.append(_case(draw, *sizes))
        cases += [_case(draw, 3, 3, 9, 12, 3), _case(draw, 2, 7, 12, 20, 3)]
        last = cases[-1].inputs
        sharp = last["w_qkv"] * float32([500, 1, 1]).repeat(12)
        return [*cases, Case(last | {"w_qkv": sharp}, LOOSE)]

    def inspect(self) -> list[Finding]:
        """Only a token of all zeros shows that there is no epsilon."""
        if self.known_wrong:  # a NaN could then have another cause
            return []
        trial = self.trial(_by_hand([[0, 0]], [1, 2], [3, 1], H=1))
        if trial.right:
            return []
        return [Finding("epsilon_missing", example=self.shown(trial))]

    def trains_on(self, case: Case) -> bool:
        return not case.captions  # round numbers may land on the ReLU's corner

    def model(
        self, bugs: Bugs, x: Array, gain_1: Array, gain_2: Array, H: int, **w: Array
    ) -> Values:
        gains = {"1": gain_1, "2": gain_2}
        if "gains_swapped" in bugs:
            gains = {"1": gain_2, "2": gain_1}

        def norm(n: str, x: Array) -> Array:
            if n in bugs.get("norm_missing", ""):
                return x
            return _norm(bugs, n, x, gains[bugs.get("gain_reused", n)])

        def sublayer(n: str, x: Array) -> Array:
            return _attention(bugs, x, H, w) if n == "1" else _mlp(bugs, x, w)

        out = _wire(bugs, x, norm, sublayer)
        return (norm("2", out) if "final_norm_added" in bugs else out,)

    def recognize(self, trials: list[Trial]) -> str | None:
        if bug := super().recognize(trials):
            return bug
        wrong = [t for t in trials if not t.right and t.case.tolerance == TIGHT]
        if not all(trial.finite for trial in wrong):
            return None
        # A sublayer whose last weight is zero adds nothing to the residual stream.
        if not self.right_after(_zeroed("w_o", "w_down"), wrong):
            return "residual_stream_altered"
        attention_is_right = self.right_after(_zeroed("w_down"), wrong)
        mlp_is_right = self.right_after(_zeroed("w_o"), wrong)
        if attention_is_right:
            return "mlp_wrong_input" if mlp_is_right else "mlp_sublayer_wrong"
        if not mlp_is_right:
            return "both_sublayers_wrong"
        cures = {"heads_wrong": lambda _: {"H": 1}, "scores_wrong": _equal_scores}
        return self.first_cure(cures, wrong) or "attention_sublayer_wrong"


Step = Callable[[str, Array], Array]  # takes the sublayer's number, and its input


def _wire(bugs: Bugs, x: Array, norm: Step, sublayer: Step) -> Array:
    """The residual stream after both sublayers."""
    earlier = {"input": x}  # what the MLP's half can use by mistake
    for n in "21" if "sublayers_swapped" in bugs else "12":
        if n == bugs.get("sublayer_missing"):
            continue
        skip = x
        if n == "2":
            source = bugs.get("residual_wrong_source", "")
            if source == "one for both":
                x, source = earlier["attention"], "input"
            skip = earlier.get(source, x)
            x = earlier.get(bugs.get("mlp_wrong_input", ""), x)

        post = n in bugs.get("post_norm", "")
        on_output = "norm_on_branch_output" in bugs
        stale = n == "2" and bugs.get("mlp_wrong_input") == "first norm"
        h = x if post or on_output or stale else norm(n, x)
        branch = norm(n, sublayer(n, h)) if on_output else sublayer(n, h)
        earlier |= {"first norm": h, "attention": branch}

        skip = h if n in bugs.get("residual_from_norm", "") else skip
        times = 2 if n == bugs.get("residual_twice") else 1
        x = branch if n in bugs.get("residual_missing", "") else times * skip + branch
        x = norm(n, x) if post else x
    return x


def _norm(bugs: Bugs, n: str, x: Array, gain: Array) -> Array:
    how = bugs.get("gain_misapplied")
    if how == "before":
        return _normalize(bugs, gain * x)
    x = _normalize(bugs, x)
    if n in bugs.get("gain_missing", ""):
        return x
    if how == "added":
        return x + gain
    return x * (1 + gain if how == "plus one" else gain)


def _normalize(bugs: Bugs, x: Array) -> Array:
    # The variant of "norm_wrong_axis" lists the axes of [B,T,d_model], a digit each.
    axes = tuple(map(int, bugs.get("norm_wrong_axis", "2")))
    epsilon, d_model = float(bugs.get("epsilon_too_large", 1e-6)), x.shape[-1]

    def mean(x: Array) -> Array:
        return x.mean(axes, keepdims="norm_no_keepdim" not in bugs)

    if how := bugs.get("layer_norm_for_rms"):
        centered = x - mean(x)
        spread = mean((x if how == "mean only" else centered) ** 2)
        spread = spread * d_model / (d_model - 1) if "unbiased" in how else spread
        return (x if "std" in how else centered) / np.sqrt(spread + epsilon)
    rms = np.sqrt(mean(x**2) + epsilon)
    if how := bugs.get("rms_formula"):
        rms = {
            "sum": rms * math.sqrt(d_model),
            "no root": rms**2,
            "no square": np.sqrt(mean(x)),
            "multiplied": 1 / rms,
        }[how]
    return x / rms


def _attention(bugs: Bugs, x: Array, H: int, w: dict[str, Array]) -> Array:
    B, T, d_model = x.shape
    qkv, how = x @ w["w_qkv"], bugs.get("qkv_split_wrong", "")
    # The features are dealt to Q, K and V in turn, a run of this many at a time.
    run = {"": d_model, "by head": d_model // H, "by feature": 1, "flat": x.size}[how]
    parts = qkv.reshape(-1, 3, run).swapaxes(0, 1).reshape(3, B, T, d_model)
    q, k, v = (
        heads.split(bugs, n, parts[i], d_model // H) for i, n in enumerate("qkv")
    )
    T = H if "attends_across_heads" in bugs else T
    T = B if "attends_across_batch" in bugs else T
    out = heads.attend(bugs, q, k, v, attention.causal(bugs, T, T))
    return heads.merge(bugs, out, x, w)


def _mlp(bugs: Bugs, x: Array, w: dict[str, Array]) -> Array:
    where = bugs.get("activation_misplaced")
    hidden = (np.maximum(x, 0) if where == "before" else x) @ w["w_up"]
    if name := bugs.get("activation_wrong"):
        hidden = ACTIVATIONS[name](hidden)
    elif "activation_missing" not in bugs and where in (None, "both"):
        hidden = np.maximum(hidden, 0)
    out = hidden @ w["w_down"]
    return np.maximum(out, 0) if where in ("after", "both") else out


def _by_hand(x: list[list[int]], gain_1: list[int], gain_2: list[int], H: int) -> Case:
    eye = float32(np.eye(len(gain_1)))
    weights = {"w_qkv": np.tile(eye, 3), "w_o": eye, "w_up": eye, "w_down": eye}
    captions = dict.fromkeys(weights, "identity") | {"w_qkv": "three identities"}
    gains = {"gain_1": float32(gain_1), "gain_2": float32(gain_2)}
    return Case({"x": float32([x]), **weights, **gains, "H": H}, captions=captions)


def _case(draw: Draw, B: int, T: int, d_model: int, d_ff: int, H: int) -> Case:
    def weight(rows: int, columns: int) -> Array:
        return draw.normal(rows, columns, scale=rows**-0.5)

    x = draw.normal(B, T, d_model, scale=3)
    inputs = {
        "x": x + np.copysign(4, x),  # far from 0, so that no small epsilon shows
        "w_qkv": weight(d_model, 3 * d_model),
        "w_o": weight(d_model, d_model),
        "w_up": weight(d_model, d_ff),
        "w_down": weight(d_ff, d_model),
        "gain_1": draw.uniform(0.5, 1.5, d_model),
        "gain_2": draw.uniform(0.5, 1.5, d_model),
    }
    return Case(inputs | {"H": H})


def _zeroed(*names: str) -> Change:
    return lambda inputs: {name: 0 * inputs[name] for name in names}


def _equal_scores(inputs: Inputs) -> Inputs:
    w_qkv = inputs["w_qkv"]
    return {"w_qkv": w_qkv * float32([0, 0, 1]).repeat(len(w_qkv))}
