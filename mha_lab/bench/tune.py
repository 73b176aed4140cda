"""Search for the Triton kernels' fastest tiles on this GPU.

One step, `try_tiles`, times some tiles against others. The report takes one step from
the launch table, and `--tune` goes on until no neighbour is faster.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

from tqdm import tqdm

from mha_lab.backends.kernels.table import (
    HEAD_DIMS,
    Row,
    Tiles,
    card_of,
    choose_row,
    override,
)
from mha_lab.bench.cases import GPU_CASES
from mha_lab.bench.implementations import (
    Implementation,
    TimedFn,
    as_call,
    ours,
    random_inputs,
)
from mha_lab.bench.setting import Setting

CASE_FOR = {"forward": "prefill", "dq": "backward", "dk_dv": "backward"}
CASE_FOR["decode"] = "decode"
NOISE = 0.02  # a smaller gain than this is no reason to move
# The report's, as (B_r, B_c, warps, stages) at d_h 128. FlashAttention-3 uses 128×128
# on an H100, and FlexAttention 128×64.
CANDIDATES = {
    "forward": [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 2),
                (64, 64, 4, 3)],
    "dq":      [(128, 128, 8, 2), (128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 2)],
    "dk_dv":   [(64, 128, 8, 3), (64, 128, 8, 2), (32, 128, 8, 3), (32, 64, 4, 3)],
    "decode":  [(64, 128, 4, 3), (64, 128, 8, 2), (64, 64, 4, 3), (64, 32, 4, 4)],
}  # fmt: skip


def try_tiles(
    kernel: str, d_h: int, setting: Setting, current: Tiles, others: Sequence[Tiles]
) -> dict[str, Any]:
    """An entry of the results. Its "better" holds the fastest, if that beats `current`.

    Tiles that do not fit, or that change the output, are not timed.
    """
    (case,) = (c for c in GPU_CASES if c.name == CASE_FOR[kernel])
    case = setting.sized(replace(case, name=f"{kernel} tiles", d_h=d_h))
    attend = ours(case, setting.device, "triton", setting.rehearsal)
    call = as_call(attend, case, random_inputs(case, setting.device, setting.dtype))

    tried = [astuple(tiles) for tiles in (current, *others)]
    named = {"{}×{}, {} warps, {} stages".format(*t): t for t in tried}
    impls = [
        Implementation(name, t == tried[0], partial(with_tiles, call, {kernel: t}))
        for name, t in named.items()
    ]
    entry = setting.compare(case, impls)
    faster = [row for row in entry["rows"] if row.get("ratio", 1) < 1 - NOISE]
    best = min(faster, key=lambda row: row["ratio"], default=None)
    return entry | {"better": {kernel: named[best["name"]]} if best else {}}


def with_tiles(call: TimedFn, tiles: Mapping[str, Sequence[int]]) -> TimedFn:
    forced = {kernel: Tiles(*sizes) for kernel, sizes in tiles.items()}
    return override(splits=None, **forced)(call)


def try_candidates(kernel: str, setting: Setting) -> dict[str, Any]:
    """The report's step."""
    card = card_of(setting.device)
    shipped = getattr(choose_row(card, setting.dtype, 128), kernel)
    # With no tensor cores, as on a T4, these take a minute to compile and do not fit.
    others = CANDIDATES[kernel] if card.arch is None or card.arch >= 80 else []
    return try_tiles(kernel, 128, setting, shipped, [Tiles(*t) for t in others])


def tune(setting: Setting) -> Iterator[str]:
    """Yield one line of the launch table for each head dimension."""
    card = card_of(setting.device)
    for d_h in HEAD_DIMS:
        shipped = choose_row(card, setting.dtype, d_h)._asdict()
        best = [
            descend(shipped[kernel], partial(try_tiles, kernel, d_h, setting))
            for kernel in tqdm(shipped, desc=f"d_h {d_h}", leave=False)
        ]
        yield table_line(card.arch, d_h, Row(*best))


def descend(best: Tiles, step: Callable[[Tiles, list[Tiles]], dict[str, Any]]) -> Tiles:
    """Move to the fastest neighbour until none is faster.

    Each trial is a compilation of several seconds, so a full grid would take an hour.
    """
    tried = {best}
    while others := [tiles for tiles in neighbours(best) if tiles not in tried]:
        tried.update(others)
        entry = step(best, others)
        if reason := entry["rows"][0].get("not_timed"):  # so no output was checked
            raise RuntimeError(f"{entry['name']} {astuple(best)}: {reason}")
        if not entry["better"]:
            break
        (sizes,) = entry["better"].values()
        best = Tiles(*sizes)
    return best


def neighbours(tiles: Tiles) -> Iterator[Tiles]:
    for name, low, high in (("B_r", 16, 256), ("B_c", 16, 256), ("warps", 2, 8)):
        for size in (getattr(tiles, name) // 2, getattr(tiles, name) * 2):
            if low <= size <= high:
                yield replace(tiles, **{name: size})
    for stages in (tiles.stages - 1, tiles.stages + 1):
        if 1 <= stages <= 5:
            yield replace(tiles, stages=stages)
    # Rows are shared out among warps, so the two often pay only when changed together.
    if tiles.B_r >= 32 and tiles.warps >= 4:
        yield replace(tiles, B_r=tiles.B_r // 2, warps=tiles.warps // 2)


def table_line(arch: int | None, d_h: int, row: Row) -> str:
    return f"({arch}, {d_h}): _row({', '.join(str(astuple(t)) for t in row)}),"
