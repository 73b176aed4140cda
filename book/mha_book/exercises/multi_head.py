"""The exercises `multi_head` and `causal_layer`."""

from dataclasses import replace

import numpy as np

from mha_book.exercises import attention, heads
from mha_book.exercises.base import Bugs
from mha_book.exercises.whole_layer import RULES, WholeLayer
from mha_book.grader.cases import LOOSE, Array, Case, Draw, Values, float32
from mha_book.grader.report import Finding

TRY_CAUSAL = 'For a layer that is always causal, use check("causal_layer", ...).'


class MultiHead(WholeLayer):
    name = "multi_head"
    chapter = 2
    signature = (
        "MyAttention(d_model, num_heads)\n    .forward(x, mask=None) -> out\n"
        "or multi_head(x, w_q, w_k, w_v, w_o,\n    num_heads, mask=None) -> out"
    )
    contract = (
        "Write multi-head self-attention, with head dimension d_h = d_model / "
        "num_heads. x and out are [B,T,d_model]. mask is None or a bool [T,T] of any "
        "pattern: True may attend, and every row has a True. You may return (out, "
        "weights)." + RULES
    )
    takes = ("x", "mask")
    families = (
        heads.SPLIT,
        attention.SCALE_WITH_HEADS,
        attention.SOFTMAX,
        attention.MASK,
        heads.MERGE,
        heads.OUTPUT,
        heads.OPERANDS,
        heads.PROJECT,
    )

    def cases(self) -> list[Case]:
        draw, (small, main, other) = Draw(), self.sizes
        masks = [None, np.tri(2, dtype=bool), np.eye(2, dtype=bool)]
        cases = [self.by_hand(mask=mask) for mask in masks]
        cases.append(self.by_hand(factor="w_o=2"))
        cases.append(self.by_hand(tolerance=LOOSE, factor="w_q=1000"))
        for sizes, B, T in [(small, 2, 3), (main, 1, 1), (main, 3, 3), (other, 4, 7)]:
            weights, x = self.weights(draw, sizes), draw.normal(B, T, sizes[0])
            masks = [None, *draw.masks(T)] if T > 1 else [None]
            cases += [self.case(sizes, weights, x, mask=mask) for mask in masks]
        sharp = weights | {"w_q": 500 * weights["w_q"]}
        cases += [self.case(other, sharp, x, LOOSE, mask=mask) for mask in masks[:2]]
        return self.allow_lengths(cases)

    def model(
        self, bugs: Bugs, x: Array, num_heads: int, mask: Array | None, **w: Array
    ) -> Values:
        return (_layer(bugs, x, num_heads, mask, w),)

    def reword(self, findings: list[Finding]) -> list[Finding]:
        # With no mask to take, it is a right answer to the other exercise.
        if [finding.bug for finding in findings] == ["always_causal", None]:
            return [
                Finding(None, f"This layer is causal, and takes no mask. {TRY_CAUSAL}")
            ]
        return [
            replace(found, detail=TRY_CAUSAL) if found.bug == "always_causal" else found
            for found in findings
        ]


class CausalLayer(WholeLayer):
    name = "causal_layer"
    chapter = 3
    signature = (
        "MyAttention(d_model, num_heads)\n    .forward(x) -> out\n"
        "or causal_layer(x, w_q, w_k, w_v, w_o,\n    num_heads) -> out"
    )
    contract = (
        "Write causal multi-head self-attention, as in a GPT, with head dimension "
        "d_h = d_model / num_heads. x and out are [B,T,d_model], with T up to 16. Each "
        "token sees itself and all that came before it. You may return (out, "
        "weights)." + RULES
    )
    takes = ("x",)
    causal = True
    families = (
        heads.SPLIT,
        attention.SCALE_WITH_HEADS,
        attention.SOFTMAX,
        (*attention.MASKING[:2], *attention.DIAGONAL, *attention.MASKING[2:]),
        heads.MERGE,
        heads.OUTPUT,
        heads.OPERANDS,
        heads.PROJECT,
    )

    def cases(self) -> list[Case]:
        draw, (small, main, other) = Draw(), self.sizes
        three = float32([[[1, 0, 2, 0], [0, 1, 1, -1], [-1, 1, 0, 1]]])
        cases = [self.by_hand(), self.by_hand(three), self.by_hand(factor="w_o=2")]
        cases.append(self.by_hand(tolerance=LOOSE, factor="w_q=1000"))
        shapes = [(small, 2, 3), (main, 1, 1), (main, 3, 3), (small, 1, 16)]
        for sizes, B, T in [*shapes, (other, 4, 7)]:
            weights, x = self.weights(draw, sizes), draw.normal(B, T, sizes[0])
            cases.append(self.case(sizes, weights, x))
        sharp = weights | {"w_q": 500 * weights["w_q"]}
        return [*cases, self.case(other, sharp, x, LOOSE)]

    def model(self, bugs: Bugs, x: Array, num_heads: int, **w: Array) -> Values:
        T = num_heads if "attends_across_heads" in bugs else x.shape[1]
        return (_layer(bugs, x, num_heads, attention.causal(bugs, T, T), w),)


def _layer(
    bugs: Bugs, x: Array, H: int, mask: Array | None, w: dict[str, Array]
) -> Array:
    d_h = x.shape[-1] // H
    q, k, v = (heads.split(bugs, n, heads.project(bugs, n, x, w), d_h) for n in "qkv")
    return heads.merge(bugs, heads.attend(bugs, q, k, v, mask), x, w)
