"""A sliding window's mask, with a switch for each mistake."""

import numpy as np

from mha_book.grader.cases import Array
from mha_book.grader.models import attention
from mha_book.grader.switches import Bugs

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
