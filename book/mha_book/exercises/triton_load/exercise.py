"""The exercise `triton_load`."""

import torch
from torch import Tensor

from mha_book.grader.cases import Case
from mha_book.grader.kernels import models
from mha_book.grader.kernels.exercise import KernelExercise
from mha_book.grader.switches import Bugs


class Load(KernelExercise):
    dtype, tolerance = torch.float32, 2e-4
    families = (("accumulator_overwritten",),)

    def cases(self) -> list[Case]:
        cases, x = self.row_cases(), self.draw(2, 300) + 300
        why = "Each row adds up to about 90,000."
        return [*cases, self.case({"x": x}, why_float16_fails=why)]

    def large(self) -> Case:
        return self.case({"x": self.draw(64, 512)})

    def model(self, bugs: Bugs, R: int, C: int, x: Tensor) -> Tensor:
        return models.counted(bugs, x, C).sum(dim=-1)
