"""FlashAttention in plain PyTorch: exact attention, one tile of scores at a time.

`forward` is chapter 9's `flash`, and `backward` is chapter 10's `flash_backward`, with
the same names. They add masks and GQA, and change a tile in place where the chapters
make a new one, so that it stays in the CPU's cache.

A tile of scores covers B_r queries and B_c keys. It is [BH,R,B_c], for `bmm`, where BH
is its sequences × H_kv. The query heads that share a KV head are stacked into
R = group size × B_r rows, so K and V are never copied per head.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mha_lab._torch.precision import score_dtype
from mha_lab.backends import operators, padding
from mha_lab.backends.call import Call
from mha_lab.masks import cut

LACKS = ("dropout", "weights", "torch.func")


@padding.ignored_by
def forward(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, ...]:
    """Return the output, each row's logsumexp, and the `fix` for its rounding."""
    out, row_max, row_sum = empty_results(q, v)
    tiles = Tiles(q, k, call)

    for batch, rows in tiles.of_queries():
        q_tile = tiles.load(q, batch, rows) * call.scale  # [BH,R,d_h]
        BH, R, _ = q_tile.shape
        # The running max starts at the lowest finite number: from -inf, a row with
        # no key so far would compute -inf - (-inf), which is NaN.
        m = q_tile.new_full((BH, R, 1), torch.finfo(q_tile.dtype).min)
        l = q_tile.new_zeros(BH, R, 1)  # the running sum of p
        acc = q_tile.new_zeros(BH, R, v.shape[3])  # and of p · value

        for cols in tiles.of_keys(rows):  # online softmax
            k_tile, v_tile = tiles.load(k, batch, cols), tiles.load(v, batch, cols)
            scores, _ = tiles.scores(q_tile, k_tile, batch, rows, cols)  # [BH,R,B_c]
            m_new = torch.maximum(m, scores.amax(dim=-1, keepdim=True))
            alpha = exp_(m - m_new)  # at most 1: rescales the earlier tiles
            p = exp_(scores.sub_(m_new))
            l = alpha * l + p.sum(dim=-1, keepdim=True)
            add_matmul_(acc.mul_(alpha), p, v_tile)  # acc = alpha * acc + p @ v_tile
            m = m_new

        # The top-scoring key adds 1 to l, so l < 1 only with no key: that gives zeros.
        store(out, batch, rows, acc.div_(l.clamp(min=1)))
        store(row_max, batch, rows, m)
        store(row_sum, batch, rows, l)

    lse = row_max + row_sum.log()
    # The weights are exp(score - lse) · fix, and fix is normally 1. But beside a huge
    # max, as from a bias of -1e9, log(l) is rounded away, and fix is 1/l.
    fix = exp_(lse - row_max) / row_sum.clamp(min=1)
    return out, lse, fix


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    call: Call,
    results: list[Tensor],
    d_out: Tensor,
    d_lse: Tensor,
    bias_needs_grad: bool,
) -> list[Tensor]:
    """Return dq, dk, dv and perhaps d_bias, recomputing the weights from `lse`."""
    out, lse, fix = results
    k, v = padding.zeroed(k, call), padding.zeroed(v, call)
    tiles = Tiles(q, k, call)
    inputs = [q, k, v]
    if bias_needs_grad and call.bias is not None:
        inputs.append(call.bias)
    dq, dk, dv, *d_bias = grads = [out.new_zeros(x.shape) for x in inputs]
    empty = lse.isneginf()  # rows with no key: make their p exp(-inf - 0) = 0
    lse, d_lse = lse.masked_fill(empty, 0), d_lse.masked_fill(empty, 0)

    for batch, rows in tiles.of_queries():
        q_tile = tiles.load(q, batch, rows) * call.scale  # [BH,R,d_h]
        o, do = tiles.load(out, batch, rows), tiles.load(d_out, batch, rows)
        lse_tile, d_lse_tile, fix_tile = (
            tiles.load(x[..., None], batch, rows) for x in (lse, d_lse, fix)
        )  # [BH,R,1] each
        # Softmax's gradient needs Σ p·dp over a whole row. That equals Σ dO·O, which
        # needs no scores at all. And ∂lse/∂score is p, so d_lse joins the same term.
        delta = (do * o).sum(dim=-1, keepdim=True) - d_lse_tile
        do, delta = do * fix_tile, delta * fix_tile  # cheaper than fixing every p
        dq_tile = torch.zeros_like(q_tile, memory_format=torch.contiguous_format)

        for cols in tiles.of_keys(rows):
            k_tile, v_tile = tiles.load(k, batch, cols), tiles.load(v, batch, cols)
            scores, tanh = tiles.scores(q_tile, k_tile, batch, rows, cols)
            p = exp_(scores.sub_(lse_tile))  # [BH,R,B_c]
            dp = do @ v_tile.mT
            ds = dp.sub_(delta).mul_(p)  # p * (dp - delta)
            if bias_needs_grad:
                target = cut(d_bias[0], batch, rows, cols)
                target += tiles.by_head(ds, rows).sum_to_size(target.shape)
            if tanh is not None:
                ds *= 1 - tanh * tanh  # the slope of c · tanh(s / c)
            add_matmul_(dq_tile, ds, k_tile)
            # Summing over R also sums over the query heads that share these keys.
            add(dk, batch, cols, ds.mT @ q_tile)  # q_tile carries the scale
            add(dv, batch, cols, p.mT @ do)

        store(dq, batch, rows, dq_tile * call.scale)
    return [grad.to(x.dtype) for grad, x in zip(grads, inputs, strict=True)]


QUERY_TILE = 256
KEY_TILE = 256
WIDEST = 16  # a tile spans at most this many KEY_TILEs
ALIGN = 16
# How many scores to aim for in a tile. A CPU wants them to stay in its cache; a GPU
# wants enough work per call to hide the cost of launching it. It is no limit: a tile
# holds every head, so with many heads it is larger.
CPU_SCORES = 2**19
GPU_SCORES = 2**24


class Tiles:
    """Cuts the scores into tiles of `n_batch` sequences × H × `n_rows` × `n_cols`."""

    def __init__(self, q: Tensor, k: Tensor, call: Call) -> None:
        self.rules, self.bias, self.softcap = call.rules, call.bias, call.softcap
        (self.B, self.H, T, _), (_, self.H_kv, S, _) = q.shape, k.shape
        self.dtype = score_dtype(q.dtype)

        n_rows = QUERY_TILE
        if self.rules.causal:
            # A tile on the band's edge is half wasted: keep it small beside the band.
            band = min(self.rules.window or S, S)
            n_rows = _clamp(band // 2, QUERY_TILE // 4, QUERY_TILE)
        self.n_rows = _clamp(T, 1, n_rows)
        # With few rows, as in decoding, wider tiles keep the Python loop short. Count
        # at least 4 heads and a CPU's budget here, or a tile could grow as wide as S.
        wider = CPU_SCORES // (max(self.H, 4) * self.n_rows * KEY_TILE)
        wider = _clamp(wider, 1 if q.is_cpu else 2, WIDEST)
        self.n_cols = _clamp(S, 1, KEY_TILE * wider)
        per_sequence = self.H * self.n_rows * self.n_cols
        budget = CPU_SCORES if q.is_cpu else GPU_SCORES
        self.n_batch = _clamp(budget // per_sequence, 1, self.B)
        # Every tile of scores is written here. Fresh memory would cost page faults.
        self.buffer = q.new_empty(self.n_batch * per_sequence, dtype=self.dtype)

    def of_queries(self) -> Iterator[tuple[slice, slice]]:
        """No tile holds two packed sequences, so they never meet in a matmul."""
        for batch in _slices(0, self.B, self.n_batch):
            for start, stop in self.rules.sequences():
                for rows in _slices(start, stop, self.n_rows):
                    yield batch, rows

    def of_keys(self, rows: slice) -> Iterator[slice]:
        """Only the keys that some query in `rows` may see: the rest cost nothing."""
        start, _ = self.rules.key_range(rows.start)
        _, stop = self.rules.key_range(rows.stop - 1)
        # A few more masked keys cost less than a B_c that is not a multiple of ALIGN.
        first, _ = self.rules.span(rows.start)  # but none from an earlier sequence
        return _slices(start - (start - first) % ALIGN, stop, self.n_cols)

    def load(self, x: Tensor, batch: slice, tokens: slice) -> Tensor:
        """[B,H,T,d] → [BH,R,d], or [B,H_kv,S,d] → [BH,B_c,d], in float32 or wider."""
        tile = x[batch, :, tokens].to(self.dtype)
        sequences, heads, n, d = tile.shape
        return tile.reshape(sequences * self.H_kv, heads // self.H_kv * n, d)

    def scores(
        self, q_tile: Tensor, k_tile: Tensor, batch: slice, rows: slice, cols: slice
    ) -> tuple[Tensor, Tensor | None]:
        """One tile of scores [BH,R,B_c], -inf where masked, and a softcap's tanh."""
        (BH, R, _), B_c = q_tile.shape, k_tile.shape[1]
        scores = self.buffer[: BH * R * B_c].view(BH, R, B_c)
        torch.bmm(q_tile, k_tile.mT, out=scores)
        tanh = None
        if self.softcap is not None:
            tanh = torch.tanh(scores.div_(self.softcap))
            torch.mul(tanh, self.softcap, out=scores)
        tile = self.by_head(scores, rows)  # the same memory
        if self.bias is not None:
            tile += cut(self.bias, batch, rows, cols).to(self.dtype)
        if (allowed := self.rules.allowed(batch, rows, cols)) is not None:
            torch.where(allowed, tile, tile.new_full((), -math.inf), out=tile)
        return scores, tanh

    def by_head(self, tile: Tensor, rows: slice) -> Tensor:
        """View [BH,R,B_c] as [sequences,H,B_r,B_c], the layout of a mask or bias."""
        return tile.view(-1, self.H, rows.stop - rows.start, tile.shape[2])


def store(x: Tensor, batch: slice, tokens: slice, tile: Tensor) -> None:
    """The reverse of `Tiles.load`."""
    target = x[batch, :, tokens]
    target.copy_(tile.reshape(target.shape))


def add(x: Tensor, batch: slice, tokens: slice, tile: Tensor) -> None:
    target = x[batch, :, tokens]
    target.add_(tile.view(target.shape))


def exp_(x: Tensor) -> Tensor:
    """eˣ in place, as 2^(x · log₂e): PyTorch's exp2 is faster, most of all on -inf."""
    return x.mul_(math.log2(math.e)).exp2_()


def add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, like baddbmm_, which PyTorch's FLOP counter misses."""
    torch.baddbmm(total, left, right, out=total)


def _slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(i, min(i + step, stop)) for i in range(start, stop, step))


def _clamp(n: int, low: int, high: int) -> int:
    return max(min(max(n, low), high), 1)


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Allocate `out` [B,H,T,d_v], and two numbers a row, [B,H,T] each."""
    rows, dtype = q.shape[:3], score_dtype(q.dtype)
    shapes = (*rows, v.shape[3]), rows, rows
    return tuple(q.new_empty(shape, dtype=dtype) for shape in shapes)


# Plain autograd would save every tile of p, and so materialize the T×S matrix.
attend = operators.define("tiled", forward, backward, empty_results, n_results=3)
