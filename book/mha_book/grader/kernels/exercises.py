"""The five Triton exercises: what each asks for, and the inputs that test it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from mha_book.grader.kernels import models
from mha_book.grader.kernels.models import Bugs

RULES = (
    " Submit the Python function that allocates the result and launches your kernel, "
    "as kernel[grid](...) or with launch. The tensors are on the CPU, so drop any "
    "assertion of is_cuda. PyTorch may allocate, reshape, copy and cast, and the "
    "kernel must do the rest."
)


@dataclass(eq=False)
class Case:
    """One call: its arguments by name. Some are views, with strides of their own."""

    inputs: dict[str, Tensor]
    delicate: str = ""  # if set, why 16-bit sums fail on it
    drift: float | None = None  # the largest relative error that they would explain
    tolerance: float | None = None  # in place of the exercise's

    @property
    def strided(self) -> bool:
        return not all(x.is_contiguous() for x in self.inputs.values())

    def contiguous(self) -> "Case":
        return Case({name: x.contiguous() for name, x in self.inputs.items()})


class KernelExercise(ABC):
    """One exercise, bound to one solution for the length of a check."""

    name: ClassVar[str]
    chapter = 11
    signature: ClassVar[str]
    contract: ClassVar[str]
    dtype: ClassVar[torch.dtype]
    tolerance: ClassVar[float]  # relative to an entry's size plus the typical size
    switches: ClassVar[tuple[str, ...]]  # of the model; "a+b" is two at once
    causal = False

    def __init__(self, solution: Any) -> None:
        self.solution = solution
        self.notes: list[str] = []  # remarks on a solution that passes
        self.generator = torch.Generator().manual_seed(0)

    @abstractmethod
    def cases(self) -> list[Case]:
        """The test inputs, smallest first. The second has ragged tiles, and many."""

    @abstractmethod
    def large(self) -> Case:
        """Aligned sizes, as in real use, on which to count bytes and to compile."""

    @abstractmethod
    def model(self, bugs: Bugs, R: int, C: int, *inputs: Tensor) -> Tensor:
        """The result of a kernel with these mistakes, and tiles of R by C."""

    def draw(self, *shape: int) -> Tensor:
        """Seeded inputs, in round numbers so that a report can print them exactly."""
        numbers = torch.randn(shape, generator=self.generator)
        return ((16 * numbers).round() / 16).to(self.dtype)


class Load(KernelExercise):
    name = "triton_load"
    signature = "row_sums(x) -> out"
    contract = (
        "Return the sum of each row. x is [n_rows,n_cols] in float32, with n_cols "
        "from 1 to 1,000, and out is [n_rows]. Each row is contiguous, but x may be a "
        "slice of a larger matrix." + RULES
    )
    dtype, tolerance = torch.float32, 2e-4
    switches: ClassVar[tuple[str, ...]] = ("accumulator_overwritten",)

    def cases(self) -> list[Case]:
        shapes = [(2, 3), (70, 37), (1, 1), (4, 64), (3, 1000)]
        return [
            *(Case({"x": self.draw(*shape)}) for shape in shapes),
            Case({"x": self.draw(5, 48)[:, 3:40]}),
            *self.extremes(),
        ]

    def extremes(self) -> list[Case]:
        x = self.draw(2, 300) + 300
        return [Case({"x": x}, delicate="Each row adds up to about 90,000.")]

    def large(self) -> Case:
        return Case({"x": self.draw(64, 512)})

    def model(self, bugs: Bugs, R: int, C: int, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return models.row_sums(bugs, x, C)


class Softmax(Load):
    name = "triton_softmax"
    signature = "softmax(x) -> out"
    contract = (
        "Return the softmax of each row. x and out are [n_rows,n_cols] in float32, "
        "with n_cols from 1 to 1,000. The entries are finite, and may be in the "
        "thousands, of either sign. Each row is contiguous, but x may be a slice of a "
        "larger matrix." + RULES
    )
    tolerance = 2e-5
    switches = (
        "softmax_overflow",
        "max_starts_at_zero",
        "not_normalised",
        "padding_not_masked",
        "sum_not_rescaled",
        "softmax_per_tile",
        "wrong_base:exp2",
        "wrong_base:exp",
    )

    def extremes(self) -> list[Case]:
        # A right kernel may round x * log2(e), with an error that grows with x.
        far = self.draw(2, 300) + torch.tensor([[1000.0], [-1000.0]])
        lowest = self.draw(1, 37).abs() - 9999  # so -1e4 cannot stand in for -inf
        return [
            Case({"x": far}, "The entries are near 1,000 and -1,000.", 0.5, 5e-4),
            Case({"x": lowest}, "The entries are near -9,999.", 0.5, 5e-3),
        ]

    def model(self, bugs: Bugs, R: int, C: int, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return models.softmax(bugs, x, C)


class Matmul(KernelExercise):
    name = "triton_matmul"
    signature = "matmul(left, right) -> out"
    contract = (
        "Return left @ right, computed in tiles. left is [n_rows,n_inner], right is "
        "[n_inner,n_cols] and out is [n_rows,n_cols], in float16, and the sizes are "
        "arbitrary. Either input may be transposed or sliced. Accumulate in float32."
        + RULES
    )
    dtype, tolerance = torch.float16, 2e-3
    switches = ("accumulator_overwritten",)

    def cases(self) -> list[Case]:
        draw = self.draw
        sizes = [(2, 3, 4), (150, 45, 83), (1, 300, 1), (270, 20, 5), (5, 20, 270)]
        left, right = draw(4, 600), draw(600, 5)
        left[:, 0], left[:, -1], right[0], right[-1] = 64, 64, 64, -64
        return [
            *(Case({"left": draw(m, k), "right": draw(k, n)}) for m, k, n in sizes),
            Case({"left": draw(20, 40), "right": draw(24, 40).T}),
            Case({"left": draw(40, 20).T, "right": draw(40, 32)[:, :24]}),
            Case(
                {"left": left, "right": right},
                "Each sum starts with 4,096 and ends with -4,096.",
            ),
        ]

    def large(self) -> Case:
        return Case({"left": self.draw(256, 128), "right": self.draw(128, 256)})

    def model(self, bugs: Bugs, R: int, C: int, *inputs: Tensor) -> Tensor:
        left, right = inputs
        return models.matmul(bugs, left, right, C)


_ATTENTION_RULES = (
    " All are float16, d_h is 16, 32 or 64, the lengths are arbitrary, and scores may "
    "be in the hundreds. The inputs may be transposed or sliced, but the last "
    "dimension has stride 1. Never materialize the scores." + RULES
)


class Flash(KernelExercise):
    name = "triton_flash"
    signature = "flash(q, k, v) -> out"
    contract = (
        "Return unmasked attention. q and out are [B,H,T,d_h], and k and v are "
        "[B,H,S,d_h]." + _ATTENTION_RULES
    )
    dtype, tolerance = torch.float16, 1e-2
    switches: ClassVar[tuple[str, ...]] = (
        "accumulator_not_rescaled",
        "sum_not_rescaled",
        "accumulator_not_rescaled+sum_not_rescaled",
        "accumulator_overwritten",
        "softmax_overflow",
        "max_starts_at_zero",
        "max_of_whole_tile",
        "max_not_running",
        "max_not_updated",
        "not_normalised",
        "normalised_every_tile",
        "padding_not_masked",
        "no_scale",
        "scale_no_sqrt",
        "scale_multiplied",
        "wrong_base:exp2",
        "wrong_base:exp",
        "wrong_base:rescale",
        "keys_as_values",
    )

    def cases(self) -> list[Case]:
        transposed, sliced = self.qkv(2, 2, 20, 35, 16), self.qkv(1, 2, 20, 35, 16)
        for name, x in transposed.items():  # as a multi-head layer makes them
            transposed[name] = x.transpose(1, 2).contiguous().transpose(1, 2)
        for name, axis in [("k", 2), ("v", 3)]:  # of a cache; of a fused projection
            sliced[name] = torch.cat([sliced[name]] * 2, axis).chunk(2, axis)[0]

        # A whole group of keys moves together, so rounding q changes no weight.
        far = self.qkv(1, 1, 5, 150, 16)
        far["k"][..., :2], far["k"][:, :, 128:, 1], far["q"][..., :2] = 32, -32, 0
        for row, (feature, sign) in enumerate([(0, 1), (0, -1), (1, 1), (1, -1)]):
            far["q"][:, :, row::5, feature] = 32 * sign  # each fifth row stays near 0
        even = self.qkv(1, 1, 4, 100, 16)
        even["q"], even["v"] = even["q"] / 16, 100 * even["v"] + 6000
        return [
            Case(self.qkv(1, 1, 3, 5, 16)),
            Case(self.qkv(1, 1, 140, 150, 32)),
            Case(self.qkv(2, 3, 37, 21, 16)),
            Case(self.qkv(1, 1, 1, 270, 64)),
            Case(transposed),
            Case(sliced),
            Case(far, "The scores are near 256 and -256.", drift=0.5),
            Case(even, "100 values near 6,000 get about the same weight."),
            *([] if self.causal else [self.long_tail()]),  # too slow with T = S
        ]

    def long_tail(self) -> Case:
        """Each tile after the first adds too little to change a float16 sum."""
        inputs = self.qkv(1, 1, 1, 8192, 16)
        q, k, v = inputs.values()
        q[...], q[..., 0], k[..., 0], k[:, :, 0, 0] = 0, 1, 0, 50.5
        v[...] = 1 + v / 16
        why = "One key has 97% of the weight, and 8,191 others share the rest."
        return Case(inputs, why, drift=0.5)

    def large(self) -> Case:
        return Case(self.qkv(1, 1, 256, 256, 64))

    def qkv(self, B: int, H: int, T: int, S: int, d: int) -> dict[str, Tensor]:
        T = S if self.causal else T
        k, v = self.draw(B, H, S, d), self.draw(B, H, S, d)
        return {"q": self.draw(B, H, T, d), "k": k, "v": v}

    def model(self, bugs: Bugs, R: int, C: int, *inputs: Tensor) -> Tensor:
        q, k, v = inputs
        return models.attention(bugs, q, k, v, R, C, self.causal)


class Causal(Flash):
    name = "triton_causal"
    signature = "causal(q, k, v) -> out"
    contract = (
        "Return causal attention, and load no tile of keys or values that is fully "
        "masked. q, k, v and out are [B,H,T,d_h]." + _ATTENTION_RULES
    )
    causal = True
    switches = (
        *Flash.switches,
        "mask_ignored",
        "diagonal_not_masked",
        "diagonal_skipped",
        "causal_hides_self",
        "causal_sees_next",
        "causal_sees_next:every_tile",
        "causal_sees_future",
        "causal_sees_future:every_tile",
        "mask_inverted",
        "mask_fills_zero",
        "mask_fill_too_small",
        "mask_ignores_offset:keys",
        "mask_ignores_offset:queries",
        "mask_ignores_offset:both",
    )

    def large(self) -> Case:
        # Long enough that tiles of 256 queries still have keys to skip.
        return Case(self.qkv(1, 1, 512, 512, 64))


_ALL: tuple[type[KernelExercise], ...] = (Load, Softmax, Matmul, Flash, Causal)
KERNEL_EXERCISES = {exercise.name: exercise for exercise in _ALL}
