"""Chapter 9's figure: FlashAttention on one small head, a step at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import traitlets
from torch import Tensor

from mha_book.figures.base import assets
from mha_lab import _checks
from mha_lab.masks import MaskRules
from mha_lab.widgets.base import BookWidget

MAX_TOKENS, MAX_WIDTH = 12, 4  # every number is on the screen
BLOCK_SIZES = (2, 3, 4)
MASKS: dict[str, dict[str, Any]] = {
    "none": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": 3},
}
FLOAT32 = torch.finfo(torch.float32)
Step = dict[str, Any]


class TileStepper(BookWidget):
    """Plays the tiled forward pass in float32, and counts its HBM traffic.

    Every choice of tile size and mask is run here, so the page only replays it.

    Args:
        q: Queries `[T,d_h]`. Small whole numbers read best.
        k: Keys `[S,d_h]`.
        v: Values `[S,d_v]`.
        block_size: The tile size, B_r = B_c: 2, 3 or 4.
        mask: `"none"`, `"causal"`, or `"window"` for the last three keys.
    """

    _esm, _css = assets(__file__)

    step = traitlets.Int(0).tag(sync=True)
    block_size = traitlets.Enum(BLOCK_SIZES, 2).tag(sync=True)
    mask = traitlets.Enum(list(MASKS), "causal").tag(sync=True)
    inputs = traitlets.Dict().tag(sync=True)
    runs = traitlets.Dict().tag(sync=True)  # runs[mask][str(block_size)] lists steps
    standard_bytes = traitlets.Int().tag(sync=True)

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, block_size: int = 2, mask: str = "causal"
    ) -> None:
        _check(q, k, v, block_size, mask)
        q, k, v = (x.detach().to("cpu", torch.float32) for x in (q, k, v))
        (T, _), (S, d_v) = q.shape, v.shape
        runs = {}
        for name, options in MASKS.items():
            rules = MaskRules(T, S, q.device, **options)
            runs[name] = {str(n): list(_play(q, k, v, rules, n)) for n in BLOCK_SIZES}
        # Standard attention writes the scores and the weights, and reads each back.
        numbers = q.numel() + k.numel() + v.numel() + T * d_v + 4 * T * S
        super().__init__(
            runs=runs,
            inputs={"q": _to_json(q), "k": _to_json(k), "v": _to_json(v)},
            standard_bytes=numbers * q.element_size(),
            block_size=block_size,
            mask=mask,
        )

    @property
    def steps(self) -> list[Step]:
        """The run on show: each step's kind, tile, new values and bytes moved."""
        return self.runs[self.mask][str(self.block_size)]

    @traitlets.validate("step")
    def _keep_step_in_range(self, proposal: Any) -> int:
        return min(max(proposal["value"], 0), len(self.steps) - 1)

    @traitlets.observe("block_size", "mask")
    def _follow_a_shorter_run(self, _: Any) -> None:
        self.step = min(self.step, len(self.steps) - 1)


def _play(q: Tensor, k: Tensor, v: Tensor, rules: MaskRules, n: int) -> Iterator[Step]:
    """The loop of backends/tiled.py with n×n tiles, pausing to report each step."""
    scale = 1 / math.sqrt(q.shape[1])
    for rows in _tiles(rules.T, n):
        q_tile = q[rows]
        m = torch.full((len(q_tile), 1), FLOAT32.min)
        l, acc = torch.zeros_like(m), torch.zeros(len(q_tile), v.shape[1])
        yield _step("start", rows, None, q_tile.nbytes, m=m, l=l, acc=acc)

        for cols in _tiles(rules.S, n):
            allowed = rules.allowed(slice(None), rows, cols)
            if allowed is not None and not allowed.any():
                yield _step("skip", rows, cols, 0)
                continue
            k_tile, v_tile = k[cols], v[cols]
            scores = q_tile @ k_tile.T * scale
            if allowed is not None:
                scores = scores.masked_fill(~allowed[0, 0], -math.inf)
            loaded = k_tile.nbytes + v_tile.nbytes
            yield _step("score", rows, cols, loaded, scores=scores)

            m_new = torch.maximum(m, scores.amax(dim=-1, keepdim=True))
            alpha = (m - m_new).exp()
            l, acc = alpha * l, alpha * acc
            yield _step(
                "rescale", rows, cols, 0, m_new=m_new, alpha=alpha, l=l, acc=acc
            )

            p = (scores - m_new).exp()
            m, l, acc = m_new, l + p.sum(dim=-1, keepdim=True), acc + p @ v_tile
            yield _step("add", rows, cols, 0, p=p, m=m, l=l, acc=acc)

        out, lse = acc / l.clamp(min=1), m + l.log()  # l < 1 only in an empty row
        yield _step("store", rows, None, out.nbytes + lse.nbytes, out=out, lse=lse)


def _tiles(length: int, n: int) -> list[slice]:
    return [slice(start, min(start + n, length)) for start in range(0, length, n)]


def _step(
    kind: str, rows: slice, cols: slice | None, moved: int, **values: Tensor
) -> Step:
    return {
        "kind": kind,
        "rows": [rows.start, rows.stop],
        "cols": cols and [cols.start, cols.stop],
        "moved": moved,
        "values": {name: _to_json(x) for name, x in values.items()},
    }


def _to_json(x: Tensor) -> list[list[float | None]]:
    """JSON has no -inf, so None stands for it. In `m`, None is the lowest float."""
    return [[None if a <= FLOAT32.min else round(a, 6) for a in r] for r in x.tolist()]


def _check(q: Tensor, k: Tensor, v: Tensor, block_size: int, mask: str) -> None:
    _checks.queries_and_keys(q, k)
    _checks.keys_and_values(k, v)
    if q.ndim != 2 or not all(
        1 <= len(x) <= MAX_TOKENS and 1 <= x.shape[1] <= MAX_WIDTH for x in (q, k, v)
    ):
        raise ValueError(
            f"The stepper shows every number, so it takes one head as [T,d], with 1 to "
            f"{MAX_TOKENS} tokens and a head dimension of 1 to {MAX_WIDTH}. Got "
            f"{[list(x.shape) for x in (q, k, v)]}: slice them, as in q[0, 0, :8, :2]."
        )
    if not all((x.abs() < 1000).all() for x in (q, k, v)):
        raise ValueError(
            "q, k and v must be finite and below 1000 in size, to fit their cells. "
            "Scale them down."
        )
    if _checks.positive_int("block_size", block_size) not in BLOCK_SIZES:
        raise ValueError(f"block_size must be one of {BLOCK_SIZES}, got {block_size}.")
    if not isinstance(mask, str) or mask not in MASKS:
        raise ValueError(f"mask must be one of {list(MASKS)}, got {mask!r}.")
