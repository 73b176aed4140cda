"""The tile search's logic, on made-up costs. Only a GPU can give it real ones."""

import math
import re
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from mha_lab.backends.kernels import table
from mha_lab.backends.kernels.table import Tiles
from mha_lab.bench import timing, tune
from mha_lab.bench.setting import Setting
from tests.bench import made_up

REHEARSAL = Setting(torch.device("cpu"), torch.float16, 3, rehearsal=True)


def forward_tiles():
    return table.choose_row(table.CPU, torch.float16, 16).forward


@pytest.fixture
def fussy_kernel(monkeypatch):
    """It cannot run at B_r 256, and is wrong at B_r 32."""

    def attend(q, k, v):
        if forward_tiles().B_r == 256:
            raise RuntimeError("out of shared memory")
        return q + (forward_tiles().B_r == 32)

    monkeypatch.setattr(tune, "ours", lambda *_: attend)
    return partial(tune.try_tiles, "forward", 16, REHEARSAL)


def test_descent_finds_the_bottom_of_a_bowl_and_tries_nothing_twice(
    monkeypatch, fussy_kernel
):
    tried = []

    def clock(calls, device, rounds):
        tiles = {name: Tiles(*map(int, re.findall(r"\d+", name))) for name in calls}
        tried.extend(list(tiles.values())[1:])  # the first is the best so far
        return {name: [cost(t)] * rounds for name, t in tiles.items()}

    def cost(t):
        steps = [math.log2(t.B_r / 64), math.log2(t.B_c / 128), t.stages - 4]
        return 99 if t.warps < 4 else 1 + t.warps + sum(map(abs, steps))

    monkeypatch.setattr(timing, "time_rounds", clock)
    assert tune.descend(Tiles(128, 32, 8, 2), fussy_kernel) == Tiles(64, 128, 4, 4)
    assert len(tried) == len(set(tried)) > 10


def test_tiles_that_fail_or_change_the_answer_never_win(monkeypatch, fussy_kernel):
    monkeypatch.setattr(timing, "time_rounds", made_up.clock)  # it favours the last
    entry = fussy_kernel(Tiles(16, 16), [Tiles(n, 16) for n in (64, 32, 256)])
    assert ["ms" in row for row in entry["rows"]] == [True, True, False, False]
    assert entry["better"] == {"forward": (64, 16, 4, 2)}
    with pytest.raises(RuntimeError, match=r"\(256, 16, 4, 2\).*shared memory"):
        tune.descend(Tiles(256, 16), fussy_kernel)


@pytest.mark.slow
def test_tuning_runs_each_real_kernel_and_prints_what_it_found(monkeypatch):
    monkeypatch.setattr(timing, "time_rounds", made_up.clock)
    monkeypatch.setattr(tune, "neighbours", lambda tiles: [Tiles(32, 64)])
    found = eval(f"{{{next(tune.tune(REHEARSAL))}}}", vars(table))
    assert found == {(None, 64): table.Row(*[Tiles(32, 64)] * 4)}


def test_a_printed_line_is_a_row_of_the_table():
    line = tune.table_line(80, 128, table.HALF[80, 128])
    assert eval(f"{{{line}}}", vars(table)) == {(80, 128): table.HALF[80, 128]}


@pytest.mark.gpu
@pytest.mark.slow
def test_the_benchmark_runs_on_a_gpu(capsys):
    from mha_lab.bench.__main__ import main

    assert main(["--device", "cuda", "--quick", "--rounds", "3"]) == 0
    assert "triton:" not in capsys.readouterr().out  # a reason for not running
