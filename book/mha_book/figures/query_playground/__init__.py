"""Chapter 1's figure: drag a query among keys, and watch the weights follow."""

from collections.abc import Sequence

import torch
import traitlets
from torch import Tensor

from mha_book.figures.base import assets
from mha_lab import _checks
from mha_lab.widgets.base import BookWidget


class QueryPlayground(BookWidget):
    """One query against a few keys in the plane.

    Args:
        q: Where the query starts, `[2]`.
        k: The keys, `[S,2]`.
        v: One number per key, `[S]`.
        names: A label for each key.
    """

    _esm, _css = assets(__file__)

    query = traitlets.List(traitlets.Float(), minlen=2, maxlen=2).tag(sync=True)
    scale = traitlets.Float(1.0).tag(sync=True)
    # ipywidgets keeps the name `keys` for itself.
    points = traitlets.List(traitlets.List(traitlets.Float())).tag(sync=True)
    values = traitlets.List(traitlets.Float()).tag(sync=True)
    names = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, names: Sequence[str]) -> None:
        _checks.alike(q=q, k=k, v=v)
        S = len(names)
        if not S or (q.shape, k.shape, v.shape) != ((2,), (S, 2), (S,)):
            raise ValueError(
                f"The playground is a plane, so with S={S} names it needs q [2], "
                f"k [S,2] and v [S], got {[list(x.shape) for x in (q, k, v)]}."
            )
        if not torch.cat([q, k.flatten(), v]).isfinite().all():
            raise ValueError("q, k and v must be finite, but one holds inf or NaN.")
        super().__init__(
            query=q.tolist(), points=k.tolist(), values=v.tolist(), names=list(names)
        )
