"""What the tiled backend does to any one tile: load it, score it, and put it back.

Inside a tile every tensor has three axes, for `bmm`. The first is N = sequences ×
H_kv. A group's query heads meet the same keys, so their rows are stacked on the
second, R = group size × queries, and K and V are never copied per head. C counts
the tile's keys.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mha_lab.backends.products import bmm_into
from mha_lab.backends.tiles import Tiling
from mha_lab.masks import MaskRules, cut
from mha_lab.precision import score_dtype

LOG2_E = math.log2(math.e)


class Workspace:
    """The tiling, the masks and the scratch memory of one pass over the scores."""

    def __init__(
        self, q: Tensor, k: Tensor, bias: Tensor | None, rules: MaskRules, scale: float
    ) -> None:
        self.plan = Tiling.plan(q, rules)
        self.rules, self.bias, self.scale = rules, bias, scale
        self.H, self.H_kv = q.shape[1], k.shape[1]
        self.dtype = score_dtype(q.dtype)
        # PyTorch's exp2 is faster than its exp, most of all on -inf. As eˣ is
        # 2^(x · log₂e), scores are held multiplied by this unit. But a bias may be
        # the lowest float, which that would overflow.
        self.unit = LOG2_E if bias is None else 1.0
        self.edges: dict[tuple[int, int, int], Tensor | None] = {}
        # One buffer serves every tile: fresh memory would cost a page fault per page.
        self.buffer = q.new_empty(self.plan.scores_per_tile, dtype=self.dtype)

    def zeros(self, *shape: int) -> Tensor:
        return self.buffer.new_zeros(shape)

    def load(self, x: Tensor, batch: slice, tokens: slice) -> Tensor:
        """[B,H,T,d] → [N,R,d], or [B,H_kv,S,d] → [N,C,d], in the score dtype."""
        if self.plan.n_batch == 1 and x.shape[1] == self.H_kv and x.dtype == self.dtype:
            # Nothing to merge or convert. In the inner loop, even needless calls show.
            return x[batch.start, :, tokens]
        tile = x[batch, :, tokens].to(self.dtype)
        b, heads, n, d = tile.shape
        return tile.reshape(b * self.H_kv, heads // self.H_kv * n, d)

    def add(self, x: Tensor, batch: slice, tokens: slice, tile: Tensor) -> None:
        target = x[batch, :, tokens]
        target.add_(tile.view(target.shape))

    def by_head(self, tile: Tensor, rows: slice) -> Tensor:
        """View [N,R,C] as [sequences,H,queries,C], the layout of masks and results."""
        N, _, C = tile.shape
        return tile.view(N // self.H_kv, self.H, rows.stop - rows.start, C)

    def exp_(self, x: Tensor) -> Tensor:
        """e to the power of a difference of scores, in place."""
        return (x if self.bias is None else x.mul_(LOG2_E)).exp2_()

    def score_tiles(
        self, q: Tensor, k: Tensor, v: Tensor, batch: slice, rows: slice
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The scores [N,R,C] and values [N,C,d_v] that a tile of queries meets.

        Each tile of scores overwrites the last.
        """
        q_tile = self.load(q, batch, rows)  # [N,R,d_h]
        for cols in self.plan.key_tiles(rows):
            k_tile, v_tile = self.load(k, batch, cols), self.load(v, batch, cols)
            yield self.scores(q_tile, k_tile, batch, rows, cols), v_tile

    def scores(
        self, q_tile: Tensor, k_tile: Tensor, batch: slice, rows: slice, cols: slice
    ) -> Tensor:
        """One tile of scores [N,R,C], with -inf where a query may not look."""
        scores = view_as_scores(self.buffer, q_tile, k_tile)
        if (hide := self._additive_mask(batch, rows, cols)) is not None:
            # On a CPU, adding the product to a mask beats masked_fill by far. The
            # price is that hidden keys must be finite: NaN - inf is still NaN.
            self.by_head(scores, rows).copy_(hide)
        scale = self.scale * self.unit
        bmm_into(scores, q_tile, k_tile.mT, scale, add=hide is not None)
        if self.bias is not None:
            self.by_head(scores, rows).add_(cut(self.bias, batch, rows, cols))
        return scores

    def _additive_mask(self, batch: slice, rows: slice, cols: slice) -> Tensor | None:
        """0 where a query may look and -inf elsewhere, or None if nothing is hidden."""
        place = rows.start - cols.start, rows.stop - cols.start, cols.stop - cols.start
        if place in self.edges:
            return self.edges[place]
        allowed = self.rules.allowed(batch, rows, cols)
        hide = None if allowed is None else torch.where(allowed, 0.0, -math.inf)
        if self.rules.mask is None and self.rules.key_mask is None:
            self.edges[place] = hide  # the band looks the same all along the diagonal
        return hide


def view_as_scores(buffer: Tensor, q_tile: Tensor, k_tile: Tensor) -> Tensor:
    """The start of a flat buffer, as [N,R,C]."""
    (N, R, _), C = q_tile.shape, k_tile.shape[1]
    return buffer.as_strided((N, R, C), (R * C, C, 1))
