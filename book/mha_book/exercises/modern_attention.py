"""The exercise `modern_attention`."""

import math

import numpy as np

from mha_book.exercises import attention
from mha_book.exercises.base import Bugs, Exercise, variants
from mha_book.exercises.sliding_window import BAND, WINDOW, band
from mha_book.grader.cases import LOOSE, Array, Case, Draw, Values, float32


class ModernAttention(Exercise):
    name = "modern_attention"
    chapter = 15
    signature = "modern_attention(q, k, v, sinks, softcap, window) -> out"
    contract = (
        "Return causal sliding-window attention with soft-capping and sinks. q, k, v "
        "and out are [B,H,T,d_h]. Each scaled score s becomes softcap * tanh(s / "
        "softcap). Query i sees the keys from i - window + 1 to i. sinks is [H]: one "
        "logit per head, neither scaled nor capped, which joins the softmax's "
        "denominator and has no value. Scores and sinks may be in the thousands. In "
        "PyTorch, gradients must flow back to q, k, v and sinks."
    )
    differentiable = ("q", "k", "v", "sinks")
    causal = True
    dials = attention.DIALS
    families = (
        (
            "sink_ignored",
            "sink_not_shifted",
            "sink_ignored:renormalized",
            "sink_capped",
            "sink_scaled",
            "sink_not_exponentiated",
            *variants("sink_column_kept", "first", "last"),
            *variants("sink_wrong_head", "0", "queries"),
        ),
        (
            "softcap_after_mask",
            "softcap_before_scale",
            "softcap_ignored",
            *variants("softcap_formula", "no divide", "no multiply", "bare", "swapped"),
            "softcap_is_clamp",
        ),
        tuple(bug for bug in attention.SCALE_WITH_HEADS if "softmax" not in bug),
        WINDOW,
        BAND,
        ("softmax_overflow", "softmax_wrong_axis:-2"),
        ("mask_inverted", "mask_ignored", "mask_fills_zero", "mask_added"),
        ("keys_as_values", "scores_transposed", "queries_as_values"),
    )

    def cases(self) -> list[Case]:
        draw = Draw()

        def case(qkv: list[Array], sinks: object, c: float, window: int) -> Case:
            inputs = dict(zip("qkv", qkv, strict=True)) | {"sinks": float32(sinks)}
            return Case(inputs | {"softcap": c, "window": window})

        # Equal scores and one-hot values, so that the output shows the weights.
        zeros, eye = float32(np.zeros((1, 1, 3, 3))), float32([[np.eye(3)]])
        cases = [case([zeros, zeros, eye], [math.log(2)], 2.0, 2)]
        for *shape, softcap, window in [
            (1, 1, 3, 4, 1.5, 2),
            (2, 2, 1, 8, 0.5, 3),
            (1, 3, 3, 2, 2.0, 9),
            (1, 2, 4, 3, 1.0, 1),
            (2, 3, 7, 5, 3.0, 3),
        ]:
            qkv = [draw.normal(*shape) for _ in "qkv"]
            cases.append(case(qkv, draw.normal(shape[1]), softcap, window))
        # The max must count the scores and the sink, whichever is far above the other.
        q, k, v = qkv
        extreme = case([q * 1000, k, v], [1000, -1000, 0], 2000.0, 3)
        return [*cases, Case(extreme.inputs, LOOSE)]

    def model(
        self,
        bugs: Bugs,
        q: Array,
        k: Array,
        v: Array,
        sinks: Array,
        softcap: float,
        window: int,
    ) -> Values:
        x, scale = attention.scores(bugs, q, k, v), attention.scale(bugs, q, k)
        mask = band(bugs, q.shape[2], window)
        if "softcap_after_mask" in bugs:
            x = _cap(bugs, attention.masked(bugs, x, mask), softcap)
        elif "softcap_before_scale" in bugs:
            x = attention.masked(bugs, _cap(bugs, x / scale, softcap) * scale, mask)
        else:
            x = attention.masked(bugs, _cap(bugs, x, softcap), mask)

        sinks = _cap({}, sinks, softcap) if "sink_capped" in bugs else sinks
        sinks = sinks * scale if "sink_scaled" in bugs else sinks
        wrong = {"0": sinks[0], "queries": sinks[:, None]}
        sink = wrong.get(bugs.get("sink_wrong_head", ""), sinks[:, None, None])
        sink = np.broadcast_to(sink, (*x.shape[:3], 1))
        return (_weights(bugs, x, sink) @ attention.values(bugs, q, k, v),)


def _cap(bugs: Bugs, x: Array, c: float) -> Array:
    if "softcap_ignored" in bugs:
        return x
    if "softcap_is_clamp" in bugs:
        return x.clip(-c, c)
    inside, outside = {
        "": (1 / c, c),
        "no divide": (1, c),
        "no multiply": (1 / c, 1),
        "bare": (1, 1),
        "swapped": (c, 1 / c),
    }[bugs.get("softcap_formula", "")]
    return outside * np.tanh(inside * x)


def _weights(bugs: Bugs, x: Array, sink: Array) -> Array:
    """Scores [B,H,T,T] and a column of sinks [B,H,T,1] → weights [B,H,T,T]."""
    if bugs.get("sink_ignored") == "":
        return attention.softmax(bugs, x)
    if "sink_not_shifted" in bugs or "sink_not_exponentiated" in bugs:
        m = x.max(axis=-1, keepdims=True)
        extra = attention.exp32(sink) if "sink_not_shifted" in bugs else sink
        return np.exp(x - m) / (np.exp(x - m).sum(axis=-1, keepdims=True) + extra)
    kept = bugs.get("sink_column_kept")
    both = np.concatenate([sink, x] if kept == "first" else [x, sink], axis=-1)
    p = attention.softmax(bugs, both)
    p = p[..., 1:] if kept == "last" else p[..., :-1]
    return p / p.sum(axis=-1, keepdims=True) if "sink_ignored" in bugs else p
