"""The exercise `rope`."""

import numpy as np

from mha_book.exercises.base import Bugs, Exercise, variants
from mha_book.grader.cases import (
    LOOSE,
    TIGHT,
    Array,
    Case,
    Draw,
    Trial,
    Values,
    close,
    float32,
)

BASE = 10_000.0

# The axes of x and of positions that a solution may be written for.
READINGS = {
    (4, 1): "",
    (4, 2): "It takes positions as [B,T] only, so it was checked that way.",
    (3, 1): "It takes x as [B,T,d_h] only, so it was checked without a head axis.",
    (2, 1): "It takes x as [T,d_h] only, so it was checked without batch or head axes.",
}

ROTATION = (
    (
        "rope_interleaved",
        *variants("rope_mixed_layouts", "angles", "features", "input", "output"),
    ),
    (
        "rope_reversed",
        *variants("rope_not_a_rotation", "plus", "minus", "swapped", "unpaired"),
        "rope_overwrites_half",
    ),
    variants("rope_frequencies", "0.5", "2", "-1"),
)


class Rope(Exercise):
    name = "rope"
    chapter = 5
    signature = "my_rope(x, positions) -> out"
    contract = (
        "x and out are [B,H,T,d_h] with d_h even. positions is [T], integers that "
        "need not start at 0 or be consecutive. Use the half layout: features i and "
        "i + d_h/2 form a pair, which rotates counterclockwise by position × "
        "frequency, with frequency 10000^(-2i/d_h). In PyTorch, gradients must flow "
        "back to x."
    )
    differentiable = ("x",)
    dials = ("rope_frequencies",)
    families = (
        *ROTATION,
        (
            *variants("positions_ignored", "", "consecutive"),
            *variants("positions_shifted", "1", "-1"),
        ),
    )
    reading = (4, 1)

    def prepare(self) -> None:
        super().prepare()
        x = Draw().normal(2, 3, 5, 8)
        for self.reading, note in READINGS.items():
            if self.runs(self._case(x, [0, 1, 2, 3, 4])):
                self.notes += [note] if note else []
                return
        self.reading = (4, 1)

    def cases(self) -> list[Case]:
        draw = Draw()
        return [
            self._case(float32([[[[1.0, 2.0]]]]), [1]),
            self._case(float32([[[[1.0, 2.0, 3.0, 4.0]]]]), [1]),
            self._case(draw.whole(1, 1, 2, 4), [0, 1]),
            self._case(draw.whole(1, 1, 2, 4), [5, 2]),
            self._case(draw.normal(2, 2, 2, 6), [3, 4]),
            self._case(draw.normal(2, 3, 5, 16), [0, 1, 2, 3, 4]),
            self._case(draw.normal(2, 3, 5, 8), [7, 8, 20, 3, 3]),
            self._case(draw.normal(1, 1, 1, 8), [257], LOOSE),  # bfloat16 says 256
        ]

    def _case(self, x: Array, at: list[int], tolerance: float = TIGHT) -> Case:
        x_axes, position_axes = self.reading
        positions = np.array(at if position_axes == 1 else [at] * len(x), np.int64)
        return Case({"x": x[(0,) * (4 - x_axes)], "positions": positions}, tolerance)

    def model(self, bugs: Bugs, x: Array, positions: Array) -> Values:
        at = positions.flatten()[: x.shape[-2]]
        if "positions_ignored" in bugs:
            at = np.arange(len(at)) + (at[0] if bugs["positions_ignored"] else 0)
        return (rotate(bugs, x, at + int(bugs.get("positions_shifted", 0))),)

    def recognize(self, trials: list[Trial]) -> str | None:
        """A rotation keeps the length of each pair, and so of the whole vector."""
        turned = []
        for trial in trials:
            x, out = trial.case.inputs["x"], trial.first
            if not trial.well_formed or not np.isfinite(out).all():
                return None
            after, before = (np.hypot(*np.split(y, 2, axis=-1)) for y in (out, x))
            turned.append(close(after, before, LOOSE).all())
            after, before = (np.linalg.norm(y, axis=-1) for y in (out, x))
            if not close(after, before, LOOSE).all():
                return "rope_not_a_rotation"
        return "rope_wrong_angles" if all(turned) else None


def rotate(bugs: Bugs, x: Array, positions: Array) -> Array:
    d_h = x.shape[-1]
    exponent = -np.arange(0, d_h, 2) / d_h * float(bugs.get("rope_frequencies", 1))
    angle = positions[:, None] * BASE**exponent  # [T,d_h/2]
    if bugs.get("rope_frequencies") == "-1":  # float32 cannot pin down such angles
        angle = np.where(angle > 200, np.nan, angle)
    if "rope_reversed" in bugs:
        angle = -angle

    mixed, interleaved = bugs.get("rope_mixed_layouts"), "rope_interleaved" in bugs
    if mixed == "input":  # neighbours are paired, but written back as halves
        x = np.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)
    if interleaved or mixed == "angles":
        angle = angle.repeat(2, axis=-1)  # [T,d_h]
    else:
        angle = np.concatenate([angle, angle], axis=-1)
    one, two = slice(0, d_h // 2), slice(d_h // 2, d_h)  # the members of each pair
    if interleaved or mixed == "features":
        one, two = slice(0, d_h, 2), slice(1, d_h, 2)

    cos, sin = np.cos(angle), np.sin(angle)
    slip = bugs.get("rope_not_a_rotation")
    if slip == "swapped":
        cos, sin = sin, cos
    out = x * cos
    if slip == "unpaired":  # each member meets itself in place of its partner
        x = np.roll(x, d_h // 2, axis=-1)
    out[..., one] += x[..., two] * sin[..., one] * (1 if slip == "plus" else -1)
    first = out[..., one] if "rope_overwrites_half" in bugs else x[..., one]
    out[..., two] += first * sin[..., two] * (-1 if slip == "minus" else 1)
    if mixed == "output":  # halves are paired, but written back as neighbours
        out = np.stack([out[..., one], out[..., two]], axis=-1).reshape(x.shape)
    return out
