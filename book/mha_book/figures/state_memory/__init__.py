"""Chapter 16's figure: write pairs into a fixed state, beside a growing KV cache."""

from collections.abc import Sequence
from typing import Any

import traitlets

from mha_book.figures.base import assets
from mha_lab.widgets.base import BookWidget

# Unit vectors. Three fill the space, so the last two must overlap with them.
KEYS = {
    "Ann": (1.0, 0.0, 0.0),
    "Bo": (0.0, 1.0, 0.0),
    "Cy": (0.0, 0.0, 1.0),
    "Di": (0.8, 0.6, 0.0),
    "Ed": (0.0, 0.6, 0.8),
}
VALUES = ("tea", "milk", "juice")  # one-hot, in this order
MAX_WRITES = 24
# The cache is read with scores of SCALE · q·k + SLOPE · position. The slope prefers the
# later of two equal keys, and over MAX_WRITES tokens never outweighs a better match.
SCALE, SLOPE = 2000.0, 10.0


class StateMemory(BookWidget):
    """The same pairs in a KV cache, in a plain sum and under the delta rule.

    Args:
        writes: The `(key, value)` pairs that it starts with, oldest first, such as
            `[("Ann", "tea")]`. The names are those in `KEYS` and `VALUES`.
    """

    _esm, _css = assets(__file__)

    writes = traitlets.List(traitlets.List(traitlets.Unicode())).tag(sync=True)
    # The pair that the Write button adds.
    key = traitlets.Enum(list(KEYS), "Cy").tag(sync=True)
    value = traitlets.Enum(VALUES, "juice").tag(sync=True)
    alpha = traitlets.Float(1.0, min=0, max=1).tag(sync=True)
    beta = traitlets.Float(1.0, min=0, max=1).tag(sync=True)
    setup = traitlets.Dict().tag(sync=True)

    def __init__(
        self, writes: Sequence[Sequence[str]] = (("Ann", "tea"), ("Bo", "milk"))
    ) -> None:
        setup = {
            "keys": [[name, list(vector)] for name, vector in KEYS.items()],
            "values": list(VALUES),
            "limit": MAX_WRITES,
            "scale": SCALE,
            "slope": SLOPE,
        }
        super().__init__(writes=[list(pair) for pair in writes], setup=setup)

    @traitlets.validate("writes")
    def _check_writes(self, proposal: Any) -> Any:
        writes = proposal["value"]
        if len(writes) > MAX_WRITES:
            raise ValueError(
                f"The figure draws at most {MAX_WRITES} writes, got {len(writes)}."
            )
        for pair in writes:
            if len(pair) != 2 or pair[0] not in KEYS or pair[1] not in VALUES:
                raise ValueError(
                    f"Each write pairs a key from {list(KEYS)} with a value from "
                    f"{list(VALUES)}, such as ('Ann', 'tea'), got {pair}."
                )
        return writes
