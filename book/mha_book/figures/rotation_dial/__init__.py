"""Chapter 5's figure: RoPE rotates each pair of features, and the score follows."""

import torch
import traitlets
from torch import Tensor

from mha_book.figures.base import assets
from mha_lab import _checks
from mha_lab.widgets.base import BookWidget

MAX_WIDTH = 16  # one dial per pair, and more than eight do not fit a phone
MAX_POSITION = 32
MAX_SHIFT = 200


class RotationDial(BookWidget):
    """One query and one key under RoPE, with a dial for each pair of features.

    The query is at position `query_position + shift`, and the key at
    `key_position + shift`. `base` and `pairing` are `apply_rope`'s `base` and
    `layout`. All five are traits, which you may set from Python.

    Args:
        q: The query before it is rotated, `[d_h]`, with `d_h` even and at most 16.
        k: The key before it is rotated, `[d_h]`.
    """

    _esm, _css = assets(__file__)

    q = traitlets.List(traitlets.Float()).tag(sync=True)
    k = traitlets.List(traitlets.Float()).tag(sync=True)
    query_position = traitlets.Int(5, min=0, max=MAX_POSITION).tag(sync=True)
    key_position = traitlets.Int(3, min=0, max=MAX_POSITION).tag(sync=True)
    shift = traitlets.Int(0, min=0, max=MAX_SHIFT).tag(sync=True)
    base = traitlets.Float(10000.0, min=1.0, max=1e12).tag(sync=True)
    # ipywidgets keeps the name `layout` for itself.
    pairing = traitlets.Enum(["half", "interleaved"], "half").tag(sync=True)

    def __init__(self, q: Tensor, k: Tensor) -> None:
        _checks.alike(q=q, k=k)
        if q.ndim != 1 or q.shape != k.shape or len(q) % 2 or len(q) == 0:
            raise ValueError(
                f"The dials show one query and one key, so both must be [d_h] with an "
                f"even d_h, got {list(q.shape)} and {list(k.shape)}. Pick one token "
                "of one head, as in q[0, 0, 0]."
            )
        if len(q) > MAX_WIDTH:
            raise ValueError(
                f"There is room for d_h={MAX_WIDTH}, got {len(q)}. Use a smaller "
                "head dimension."
            )
        if not torch.cat([q, k]).isfinite().all():
            raise ValueError("q and k must be finite, but one holds inf or NaN.")
        super().__init__(q=q.tolist(), k=k.tolist())
