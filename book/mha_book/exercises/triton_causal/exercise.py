"""The exercise `triton_causal`."""

import math

import torch
from torch import Tensor

from mha_book.grader import Mistake
from mha_book.grader.cases import Case
from mha_book.grader.kernels.attention import ONLINE_SOFTMAX, AttentionKernel
from mha_book.grader.switches import Bugs, variants

MASKING = (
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
    *variants("mask_ignores_offset", "keys", "queries", "both"),
)

MISTAKES = {
    "mask_ignores_offset": Mistake(
        "The causal mask compares places within a tile",
        "That is right for the first tile only. Compare places in the sequence.",
    ),
    "diagonal_not_masked": Mistake(
        "The tiles on the diagonal are not masked",
        "Stopping the loop skips whole tiles. Inside the last ones, a query still sees "
        "later keys.",
    ),
    "diagonal_skipped": Mistake(
        "The loop stops before the diagonal",
        "It must run as far as the program's last query, not its first.",
    ),
}


class Causal(AttentionKernel):
    mistakes = MISTAKES
    causal = True
    families = (ONLINE_SOFTMAX, MASKING)

    def large(self) -> Case:
        # Long enough that tiles of 256 queries still have keys to skip.
        return self.case(self.qkv(1, 1, 512, 512, 64))

    def masked(self, bugs: Bugs, scores: Tensor, R: int, C: int) -> Tensor:
        i, j = torch.arange(scores.shape[-2])[:, None], torch.arange(scores.shape[-1])
        first = i // R * R  # the first query of the program that has query i
        visited = j < first + R
        rules = {
            ("mask_ignored", ""): j >= 0,
            ("diagonal_not_masked", ""): visited,
            ("diagonal_skipped", ""): j < first,
            ("causal_hides_self", ""): j < i,
            ("causal_sees_next", ""): (j <= i + 1) & visited,
            ("causal_sees_next", "every_tile"): j <= i + 1,
            ("causal_sees_future", ""): (j >= i) & visited,
            ("causal_sees_future", "every_tile"): j >= i,
            ("mask_inverted", ""): (j > i) & visited,
            ("mask_ignores_offset", "keys"): (j % C <= i) & visited,
            ("mask_ignores_offset", "queries"): (j <= i % R) & visited,
            ("mask_ignores_offset", "both"): (j % C <= i % R) & visited,
        }
        # The test inputs give the same result for any fill that is well above -256.
        for bug, fill in [("mask_fills_zero", 0), ("mask_fill_too_small", -100)]:
            if bug in bugs:
                return scores.masked_fill(j > i, fill).masked_fill(~visited, -math.inf)
        seen = next((rules[bug] for bug in bugs.items() if bug in rules), j <= i)
        return scores.masked_fill(~seen, -math.inf)
