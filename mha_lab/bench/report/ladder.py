"""An ablation: from chapter 11's kernel to the package's, one optimization a rung.

The kernel here is `kernels/minimal.py` with a switch for each optimization.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mha_lab.backends.kernels.forward import LOG2_E
from mha_lab.backends.kernels.runner import launch, target_card
from mha_lab.backends.kernels.table import Tiles, choose_row
from mha_lab.bench.cases import GPU_CASES
from mha_lab.bench.implementations import ours, sdpa
from mha_lab.bench.report.comparisons import REFERENCE, compare_on
from mha_lab.bench.setting import Setting

CHAPTERS_TILES = Tiles(64, 32, warps=4, stages=3)  # the last two are Triton's defaults
# Each rung switches on one option of `attend`, and keeps those before it.
RUNGS = {
    "chapter 11's kernel": None,
    "+ skip hidden tiles": "SKIP",
    "+ late queries first": "LATE_FIRST",
    "+ mask only edge tiles": "EDGES_ONLY",
    "+ exp2": "EXP2",
    "+ the table's tiles": "table_tiles",
}


@triton.jit
def ladder_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor,
    T: tl.int32, scale: tl.float32,
    B_r: tl.constexpr, B_c: tl.constexpr, d_h: tl.constexpr,
    SKIP: tl.constexpr = False, LATE_FIRST: tl.constexpr = False,
    EDGES_ONLY: tl.constexpr = False, EXP2: tl.constexpr = False,
) -> None:  # fmt: skip
    """Causal attention on contiguous tensors with T = S."""
    tile, head = tl.program_id(0), tl.program_id(1)
    if LATE_FIRST:
        tile = tl.num_programs(0) - 1 - tile
    row_0 = head * T * d_h + tl.arange(0, d_h)[None, :]  # [1,d_h]
    rows = tile * B_r + tl.arange(0, B_r)[:, None]  # [B_r,1]
    q_tile = tl.load(q + row_0 + rows * d_h, mask=rows < T, other=0.0)

    inputs = (q_tile, k + row_0, v + row_0, rows, T, scale * LOG2_E if EXP2 else scale)
    m = tl.full([B_r], float("-inf"), tl.float32)
    l, acc = tl.zeros([B_r], tl.float32), tl.zeros([B_r, d_h], tl.float32)
    diagonal = tile * B_r // B_c * B_c if EDGES_ONLY else 0
    stop = tl.minimum((tile + 1) * B_r, T) if SKIP else T
    if EDGES_ONLY:
        m, l, acc = _scan(m, l, acc, 0, diagonal, inputs, B_c, d_h, EXP2, MASK=False)
    m, l, acc = _scan(m, l, acc, diagonal, stop, inputs, B_c, d_h, EXP2, MASK=True)
    tl.store(out + row_0 + rows * d_h, acc / l[:, None], mask=rows < T)


@triton.jit
def _scan(
    m: tl.tensor, l: tl.tensor, acc: tl.tensor, start: tl.tensor, stop: tl.tensor,
    inputs: tl.tuple, B_c: tl.constexpr, d_h: tl.constexpr,
    EXP2: tl.constexpr, MASK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    q_tile, k, v, rows, T, scale = inputs
    for first in range(start, stop, B_c):
        cols = first + tl.arange(0, B_c)
        real = cols[:, None] < T if MASK else tl.full([1, 1], True, tl.int1)
        k_tile = tl.load(k + cols[:, None] * d_h, mask=real, other=0.0)
        v_tile = tl.load(v + cols[:, None] * d_h, mask=real, other=0.0)
        scores = tl.dot(q_tile, tl.trans(k_tile)) * scale  # [B_r,B_c]
        if MASK:
            scores = tl.where(cols[None, :] <= rows, scores, float("-inf"))
        m_new = tl.maximum(m, tl.max(scores, axis=1))
        if EXP2:
            alpha, p = tl.exp2(m - m_new), tl.exp2(scores - m_new[:, None])
        else:
            alpha, p = tl.exp(m - m_new), tl.exp(scores - m_new[:, None])
        l = alpha * l + tl.sum(p, axis=1)
        acc = alpha[:, None] * acc + tl.dot(p.to(v_tile.dtype), v_tile)
        m = m_new
    return m, l, acc


def attend(q: Tensor, k: Tensor, v: Tensor, rung: int) -> Tensor:
    B, H, T, d_h = q.shape
    options = {option: True for option in list(RUNGS.values())[: rung + 1] if option}
    t = CHAPTERS_TILES
    if options.pop("table_tiles", False):
        t = choose_row(target_card(q.device), q.dtype, d_h).forward
    out, grid = torch.empty_like(q), (triton.cdiv(T, t.B_r), B * H)
    launch(
        ladder_kernel, grid, q, k, v, out, T, d_h**-0.5, t.B_r, t.B_c, d_h,
        **options, num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
    return out


def ablation(setting: Setting) -> dict[str, Any]:
    case, device = setting.sized(GPU_CASES[0]), setting.device
    attends = {REFERENCE: sdpa(case, device)}
    attends |= {name: partial(attend, rung=n) for n, name in enumerate(RUNGS)}
    attends["the package's kernel"] = ours(case, device, "triton", setting.rehearsal)
    return compare_on(setting, GPU_CASES[0], attends) | {"name": "ladder"}
