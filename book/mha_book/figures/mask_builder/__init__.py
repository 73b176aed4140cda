"""Chapter 3's figure: compose a mask, and see the grid and the call that makes it."""

from numbers import Integral

import traitlets

from mha_book.figures.base import assets
from mha_lab.widgets.base import BookWidget

MAX_TOKENS = 12  # with more, the grid's cells are too small for a phone
MAX_DOCUMENTS = 4


class MaskBuilder(BookWidget):
    """Four masks combined by AND, on a grid of `T` queries by `S` keys.

    Args:
        T: The number of queries. The last one aligns with the last key.
        S: The number of keys.
        causal: Mask the future.
        window: Mask keys this many positions away or more; 0 is no window.
            Without `causal` it is a band on both sides.
        padding: How many keys are padding.
        side: Where the padding is, `"left"` or `"right"`.
        documents: How many documents of near-equal length are packed in the sequence.
    """

    _esm, _css = assets(__file__)

    T = traitlets.Int(6, min=1, max=MAX_TOKENS).tag(sync=True)
    S = traitlets.Int(8, min=1, max=MAX_TOKENS).tag(sync=True)
    causal = traitlets.Bool(True).tag(sync=True)
    window = traitlets.Int(0, min=0, max=MAX_TOKENS).tag(sync=True)
    padding = traitlets.Int(0, min=0, max=MAX_TOKENS).tag(sync=True)
    side = traitlets.Enum(["left", "right"], "left").tag(sync=True)
    documents = traitlets.Int(1, min=1, max=MAX_DOCUMENTS).tag(sync=True)

    def __init__(
        self,
        T: int = 6,
        S: int = 8,
        *,
        causal: bool = True,
        window: int = 0,
        padding: int = 0,
        side: str = "left",
        documents: int = 1,
    ) -> None:
        if not isinstance(causal, bool):
            raise TypeError(f"causal must be True or False, got {causal!r}.")
        if side not in ("left", "right"):
            raise ValueError(f'side must be "left" or "right", got {side!r}.')
        super().__init__(
            T=_count("T", T, 1, MAX_TOKENS),
            S=_count("S", S, 1, MAX_TOKENS),
            causal=causal,
            window=_count("window", window, 0, MAX_TOKENS),
            padding=_count("padding", padding, 0, MAX_TOKENS),
            side=side,
            documents=_count("documents", documents, 1, MAX_DOCUMENTS),
        )


def _count(name: str, value: object, low: int, high: int) -> int:
    expected = f"{name} must be a whole number from {low} to {high}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(expected)
    if not low <= int(value) <= high:
        raise ValueError(f"{expected} The grid is kept small enough to read.")
    return int(value)
