"""Chapter 2's figure: one flat storage, and the tensors that read it."""

import itertools
from typing import Any

import torch
import traitlets
from torch import Tensor

from mha_book.figures.base import assets
from mha_lab import _checks
from mha_lab.widgets.base import BookWidget, check_index

MAX_TOKENS = 8
MAX_WIDTH = 10  # so that a feature's number is one digit
STAGES = ("x", "view", "transpose", "contiguous", "wrong")


class Strides(BookWidget):
    """Split `x [T,d_model]` into heads, the right way and the wrong way.

    Element `b1` is feature 1 of token b. Every shape, stride and offset in the figure
    is read from a real tensor.

    Args:
        T: The number of tokens, from 2 to 8.
        H: The number of heads, at least 2.
        d_h: The head dimension. `H * d_h` is at most 10.
    """

    _esm, _css = assets(__file__)

    stage = traitlets.Enum(STAGES, "x").tag(sync=True)
    element = traitlets.Int(0).tag(sync=True)  # the chosen one, by its offset in x
    elements = traitlets.List(traitlets.Dict()).tag(sync=True)
    tensors = traitlets.Dict().tag(sync=True)

    def __init__(self, T: int = 3, H: int = 2, d_h: int = 2) -> None:
        T, H = _checks.positive_int("T", T), _checks.positive_int("H", H)
        d_h = _checks.positive_int("d_h", d_h)
        if T < 2 or H < 2:
            raise ValueError(
                f"With T={T} and H={H} the transpose reorders nothing, so there is "
                "nothing to show. Make both 2 or more."
            )
        if T > MAX_TOKENS or H * d_h > MAX_WIDTH:
            raise ValueError(
                f"Every element is drawn, so keep T ≤ {MAX_TOKENS} and H·d_h ≤ "
                f"{MAX_WIDTH}, got T={T} and H·d_h={H * d_h}. For more, use ShapeFlow."
            )
        # Each element's value is its offset in x, so we can tell it wherever it goes.
        x = torch.arange(T * H * d_h).view(T, H * d_h)  # [T,d_model]
        split = x.view(T, H, d_h)
        heads = split.transpose(0, 1)  # [H,T,d_h]
        stages = [
            ("x", "T d_model", x),
            ("x.view(T, H, d_h)", "T H d_h", split),
            ("x.view(T, H, d_h).transpose(0, 1)", "H T d_h", heads),
            (
                "x.view(T, H, d_h).transpose(0, 1).contiguous()",
                "H T d_h",
                heads.contiguous(),
            ),
            ("x.view(H, T, d_h)", "H T d_h", x.view(H, T, d_h)),
        ]
        super().__init__(
            tensors={
                stage: {"code": code, "names": axes.split(), **_describe(tensor, x)}
                for stage, (code, axes, tensor) in zip(STAGES, stages, strict=True)
            },
            elements=[
                {"token": t, "head": feature // d_h, "feature": feature}
                for t, feature in itertools.product(range(T), range(H * d_h))
            ],
        )
        # Start on an element that both .contiguous() and the bug move.
        self.element = int(heads[1, 0, 0])

    @traitlets.validate("element")
    def _check_element(self, proposal: Any) -> int:
        return check_index("element", proposal.value, len(self.elements))


def _describe(tensor: Tensor, x: Tensor) -> dict[str, Any]:
    indices = itertools.product(*map(range, tensor.shape))
    return {
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "contiguous": tensor.is_contiguous(),
        "shared": tensor.untyped_storage().data_ptr() == x.untyped_storage().data_ptr(),
        "storage": tensor.as_strided([tensor.numel()], [1], 0).tolist(),
        "cells": [
            {
                "index": list(i),
                "element": int(tensor[i]),
                "offset": tensor[i].storage_offset(),
            }
            for i in indices
        ],
    }
