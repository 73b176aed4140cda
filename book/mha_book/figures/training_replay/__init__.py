"""Chapter 14's figure: scrub through a training run, and watch the model change."""

import math
import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
import traitlets
from torch import Tensor

from mha_book.figures.base import assets
from mha_lab.widgets.base import BookWidget, check_index

MAX_CHARACTERS = 28  # more labels than this would overlap on a phone
GUESSES = 3


class Snapshot(NamedTuple):
    """A character-level language model at one moment of its training."""

    step: int
    loss: float
    sample: str  # text that it generated
    weights: Tensor  # [L,H,T,T], its attention weights on the figure's text
    probabilities: Tensor  # [T,V], for the character after each one of that text


class TrainingReplay(BookWidget):
    """A model's samples, loss and attention maps, at each snapshot of one run.

    Args:
        snapshots: Two or more, in order of step. The figure opens on the last.
        text: The `T` characters that the model read for every snapshot.
        vocabulary: The `V` characters, in the order of their ids.
        baseline: A bigram model's loss, drawn as a level line.
        words: Real words, in lower case. A sample's other words are marked.
    """

    _esm, _css = assets(__file__)

    moment = traitlets.Int(0).tag(sync=True)  # which snapshot
    head = traitlets.Int(0).tag(sync=True)  # block * H + head
    query = traitlets.Int(0).tag(sync=True)
    run = traitlets.Dict().tag(sync=True)
    # [snapshots,L,H,T,T], one byte each: the figure shows whole percentages.
    weights = traitlets.Bytes().tag(sync=True)

    def __init__(
        self,
        snapshots: Sequence[Snapshot],
        text: str,
        vocabulary: Sequence[str],
        baseline: float,
        words: Container[str],
    ) -> None:
        _check(snapshots, len(text), len(vocabulary), baseline)
        weights = torch.stack([s.weights.detach().cpu().float() for s in snapshots])
        moments = [
            {
                "step": int(s.step),
                "loss": float(s.loss),
                "sample": _mark(s.sample, words),
                "guesses": _guesses(s.probabilities, vocabulary),
            }
            for s in snapshots
        ]
        L, H = weights.shape[1:3]
        run = {"L": L, "H": H, "text": list(text), "baseline": float(baseline)}
        super().__init__(
            run=run | {"moments": moments},
            weights=(255 * weights).round().byte().numpy().tobytes(),
        )
        self.moment, self.query = len(snapshots) - 1, len(text) - 1

    @traitlets.validate("moment", "head", "query")
    def _in_range(self, proposal: Any) -> int:
        name, run = proposal["trait"].name, self.run
        counts = {
            "moment": len(run["moments"]),
            "head": run["L"] * run["H"],
            "query": len(run["text"]),
        }
        return check_index(name, proposal["value"], counts[name])


def _check(snapshots: Sequence[Snapshot], T: int, V: int, baseline: float) -> None:
    steps = [s.step for s in snapshots]
    if len(steps) < 2 or steps != sorted(set(steps)) or steps[0] < 0:
        raise ValueError(
            f"Give two or more snapshots, at rising steps of 0 or more, got {steps}."
        )
    if not 1 <= T <= MAX_CHARACTERS:
        raise ValueError(
            f"The figure has room for 1 to {MAX_CHARACTERS} characters, got {T}."
        )
    if not (math.isfinite(baseline) and baseline > 0):
        raise ValueError(f"baseline must be a positive, finite loss, got {baseline}.")
    maps = (*snapshots[0].weights.shape[:2], T, T)
    for s in snapshots:
        if s.weights.shape != maps or s.probabilities.shape != (T, V):
            raise ValueError(
                f"With T={T} and V={V}, every snapshot needs weights [L,H,T,T] and "
                f"probabilities [T,V], but step {s.step} has {list(s.weights.shape)} "
                f"and {list(s.probabilities.shape)}. Drop any batch axis."
            )
        values = torch.cat([s.weights.flatten(), s.probabilities.flatten()])
        if not (((values >= 0) & (values <= 1)).all() and 0 <= s.loss < math.inf):
            raise ValueError(
                f"Step {s.step} needs a finite loss, and weights and probabilities "
                "from 0 to 1. Take them after the softmax, and if they are NaN, train "
                "at a lower learning rate."
            )


def _mark(sample: str, words: Container[str]) -> list[list[Any]]:
    """The sample in pieces, each with whether it is a made-up word."""
    pieces = re.split("([A-Za-z]+)", sample)  # the words are at odd places
    return [
        [piece, i % 2 == 1 and piece.lower() not in words]
        for i, piece in enumerate(pieces)
        if piece
    ]


def _guesses(probabilities: Tensor, vocabulary: Sequence[str]) -> list[list[Any]]:
    """Each position's likeliest next characters, with whole percentages."""
    top = probabilities.topk(min(GUESSES, len(vocabulary)))
    return [
        [[vocabulary[i], round(100 * p)] for i, p in zip(ids, ps, strict=True)]
        for ids, ps in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]
