"""The bytes that a kernel requests, against the size of its tile of queries."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product

import traitlets

from mha_book.figures.base import assets
from mha_lab.widgets.base import BookWidget


@dataclass(frozen=True, kw_only=True)
class Run:
    """What was measured for one head, at one tile size and with one mask.

    Attributes:
        rows: Queries per tile, B_r.
        causal: Whether the causal mask was on.
        keys_read: For each program in the order of its queries, how many keys it
            loaded, counting from the first.
        once: Bytes of q, out and lse, which move once whatever the tile.
        again: Bytes of k and v, which each program loads for itself.
        registers: Registers per thread.
        spilled: Bytes per thread that spilled out of them.
    """

    rows: int
    causal: bool
    keys_read: Sequence[int]
    once: int
    again: int
    registers: int
    spilled: int


class TrafficMeter(BookWidget):
    """A slider over measured tile sizes. It draws the runs, and estimates nothing.

    Args:
        runs: One for each tile size, with and without the causal mask.
        standard: Standard attention's bytes: `"once"` for its inputs and output, and
            `"matrices"` for its scores and weights.
        card: The GPU that the registers were counted for.
    """

    _esm, _css = assets(__file__)

    runs = traitlets.List(traitlets.Dict()).tag(sync=True)
    standard = traitlets.Dict().tag(sync=True)
    card = traitlets.Unicode().tag(sync=True)
    rows = traitlets.Int().tag(sync=True)
    causal = traitlets.Bool(False).tag(sync=True)

    def __init__(
        self, runs: Sequence[Run], standard: Mapping[str, int], card: str
    ) -> None:
        sizes = sorted({run.rows for run in runs})
        given = sorted((run.rows, run.causal) for run in runs)
        if not runs or given != list(product(sizes, (False, True))):
            raise ValueError(
                f"Expected one run for each (rows, causal), got {given}. "
                "Measure every tile size with causal=False and with causal=True."
            )
        if set(standard) != {"once", "matrices"}:
            raise ValueError(
                f'standard needs the keys "once" and "matrices", got {list(standard)}.'
            )
        super().__init__(runs=list(map(asdict, runs)), standard=dict(standard))
        self.card, self.rows = card, sizes[len(sizes) // 2]

    @traitlets.validate("rows")
    def _was_measured(self, proposal: Mapping[str, int]) -> int:
        sizes = sorted({run["rows"] for run in self.runs})
        if proposal["value"] not in sizes:
            raise ValueError(
                f"rows must be a measured size, {sizes}, got {proposal['value']}."
            )
        return proposal["value"]
