"""The tiled backend's shortcut on a CPU: softmax with no running max.

Softmax gives the same weights whatever number m is subtracted from a row's scores.
The max is chosen only to keep exp in range, and most scores are in range already.
So we try m = 0, which leaves nothing to find, subtract or rescale, and look at the
sums afterwards to see whether that was safe.

It pays here because each of those steps is a separate pass over the tile.
"""

import math

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mha_lab.backends.products import bmm_into
from mha_lab.backends.workspace import Workspace


def worth_trying(work: Workspace) -> bool:
    # A failed try wastes one tile of queries: keep that to a quarter of a sequence.
    several_tiles = work.rules.T >= 4 * work.plan.n_rows
    # The check reads numbers in Python. That would stall a GPU, and a graph that is
    # being recorded has no numbers, or must serve other ones later.
    on_cpu = work.buffer.is_cpu and type(work.buffer) is Tensor  # so not a FakeTensor
    recording = torch.compiler.is_compiling() or get_proxy_mode() is not None
    return several_tiles and on_cpu and not recording


def sums_without_max(
    q: Tensor, k: Tensor, v: Tensor, work: Workspace, batch: slice, rows: slice
) -> tuple[Tensor, Tensor, Tensor] | None:
    """One tile of queries' m = 0, l and acc, or None if those cannot be trusted."""
    for n, (scores, v_tile) in enumerate(work.score_tiles(q, k, v, batch, rows)):
        p = work.exp_(scores)  # [N,R,C]
        if n == 0:
            l, acc = p.sum(dim=-1, keepdim=True), p.bmm(v_tile)  # [N,R,1], [N,R,d_v]
        else:
            l += p.sum(dim=-1, keepdim=True)
            bmm_into(acc, p, v_tile, add=True)
    return (torch.zeros_like(l), l, acc) if _in_range(l, acc) else None


def _in_range(l: Tensor, acc: Tensor) -> bool:
    """Whether m = 0 lost nothing that matters. The figures below are float32's."""
    limits = torch.finfo(l.dtype)
    smallest, largest = (x.item() for x in l.aminmax())
    # What underflows, a p or a p · value, is below 1e-38. It would have been divided
    # by l, so with l ≥ eps = 1e-7 it stood for a weight or an output below 1e-31.
    # A row with no key fails too: its l = 0 looks like a sum that lost every term.
    no_underflow = smallest >= limits.eps
    # An overflow leaves inf or NaN in its sum for good. l must stop short of the
    # largest float, because `fix` in tiled.forward rebuilds it from a rounded log.
    no_overflow = largest <= limits.max * limits.eps and math.isfinite(acc.sum())
    return no_underflow and no_overflow
