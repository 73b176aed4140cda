"""What the tiled backend alone can get wrong: its tiling and its reused memory."""

import pytest
import torch

from mha_lab.backends.tiles import Tiling
from mha_lab.masks import read_rules
from tests.backends.harness import assert_matches_reference, random_qkv

UNSHRUNK = {  # B, H, H_kv, T, S, and the options
    "square tiles": (1, 8, 8, 600, 600, {"causal": True}),
    "enough of them for the shortcut": (1, 8, 8, 1030, 1030, {"causal": True}),
    "one head, so wide tiles": (1, 1, 1, 300, 2200, {}),
    "several sequences in a tile": (5, 4, 2, 200, 200, {"causal": True}),
    "a window": (1, 8, 2, 700, 700, {"causal": True, "window": 256}),
    "queries before every key": (2, 4, 2, 400, 130, {"causal": True}),
    "decoding, turned round": (1, 4, 2, 1, 5200, {"causal": True}),
    "the same, with a mask": (1, 2, 1, 2, 5200, {"causal": True, "window": 5000}),
}


@pytest.fixture
def fresh_memory_is_nan():
    """Fresh pages are often zeros, which would hide a row that nobody wrote."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan().all()
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("case", UNSHRUNK)
def test_the_real_tile_sizes_on_dirty_memory(case, fresh_memory_is_nan):
    *sizes, options = UNSHRUNK[case]
    assert_matches_reference("tiled", random_qkv(*sizes), **options)


@pytest.mark.parametrize("device", ["cpu", "meta"])  # meta gets a GPU's tiles
@pytest.mark.parametrize("case", UNSHRUNK)
def test_every_allowed_score_is_in_exactly_one_tile(case, device):
    B, H, _, T, S, options = UNSHRUNK[case]
    rules = read_rules((B, H, T, S), torch.device("cpu"), **options)
    plan = Tiling.plan(torch.empty(B, H, T, 8, device=device), rules)
    visits = torch.zeros(B, 1, T, S)
    for batch, rows in plan.query_tiles():
        key_tiles = list(plan.key_tiles(rows))
        assert key_tiles  # the forward pass counts on a first one
        for cols in key_tiles:
            tile = visits[batch, :, rows, cols].add_(1)
            assert H * tile.numel() <= plan.scores_per_tile
    allowed = rules.allowed()
    assert visits.max() == 1
    assert (visits >= (1 if allowed is None else allowed)).all()
