"""The exercise `sliding_window`."""

import numpy as np

from mha_book.exercises import attention
from mha_book.exercises.base import Bugs, Exercise
from mha_book.grader.cases import LOOSE, Array, Case, Draw, Values, float32

WINDOW = (
    "window_too_wide",
    "window_too_narrow",
    "window_ignored",
    "window_inverted",
    "window_in_chunks",
    "window_starts_negative",
    "window_halved",
)
BAND = (
    "window_not_causal:both sides",
    "window_not_causal:all",
    *attention.DIAGONAL,
    "causal_hides_self:shifted",
)


class SlidingWindow(Exercise):
    name = "sliding_window"
    chapter = 3
    signature = "sliding_window(q, k, v, window) -> out"
    contract = (
        "Return causal sliding-window attention. q, k, v and out are [B,H,T,d_h]. The "
        "window counts the query itself: query i sees the keys from i - window + 1 to "
        "i. It is at least 1, and may exceed T. Scores may be in the thousands. In "
        "PyTorch, gradients must flow back to q, k and v."
    )
    differentiable = ("q", "k", "v")
    attends = causal = True
    dials = attention.DIALS
    families = (
        attention.SCALE_WITH_HEADS,
        attention.SOFTMAX,
        WINDOW,
        BAND,
        attention.MASKING,
        attention.OPERANDS,
    )

    def cases(self) -> list[Case]:
        draw = Draw()
        # Equal scores, so that the output shows which keys each query sees.
        zeros, eye = float32(np.zeros((1, 1, 3, 3))), float32([[np.eye(3)]])
        cases = [Case({"q": zeros, "k": zeros, "v": eye, "window": n}) for n in (2, 1)]
        for *shape, window in [
            (1, 1, 3, 4, 2),
            (2, 2, 1, 8, 3),
            (1, 2, 4, 3, 4),
            (2, 3, 3, 2, 9),
            (1, 1, 13, 4, 5),
            (2, 3, 7, 5, 3),
        ]:
            qkv = {name: draw.normal(*shape) for name in "qkv"}
            cases.append(Case(qkv | {"window": window}))
        for q, k in draw.extremes(qkv["q"], qkv["k"]):
            cases.append(Case(qkv | {"q": q, "k": k, "window": 3}, LOOSE))
        return cases

    def model(self, bugs: Bugs, q: Array, k: Array, v: Array, window: int) -> Values:
        return (attention.attend(bugs, q, k, v, band(bugs, q.shape[2], window)),)


def band(bugs: Bugs, T: int, window: int) -> Array:
    i, j = np.arange(T)[:, None], np.arange(T)
    window += ("window_too_wide" in bugs) - ("window_too_narrow" in bugs)
    window += bugs.get("causal_hides_self") == "shifted"
    if "window_halved" in bugs:
        window = window // 2 + 1
    near = (i - j if bugs.get("window_not_causal") == "all" else abs(i - j)) < window
    if "window_ignored" in bugs:
        near = np.ones_like(near)
    elif "window_inverted" in bugs:
        near = ~near
    elif "window_in_chunks" in bugs:
        near = i // window == j // window
    elif "window_starts_negative" in bugs:  # a slice then counts from the end
        near = j >= np.where(i + 1 < window, i + 1 - window + T, i + 1 - window)
    return near if "window_not_causal" in bugs else near & attention.causal(bugs, T, T)
