"""What the tiled backend alone can get wrong: its tiling and its reused memory."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mha_lab import attention
from mha_lab._checks.mask_input import read_rules
from mha_lab.backends.call import Call
from mha_lab.backends.tiled import Tiles
from tests.backends.harness import (
    assert_matches_reference,
    backend_results,
    random_qkv,
    reference_results,
)
from tests.reference import reference

UNSHRUNK = {  # B, H, H_kv, T, S, and the options
    "square tiles": (1, 8, 8, 600, 600, {"causal": True}),
    "one head, so wide tiles": (1, 1, 1, 300, 2200, {}),
    "several sequences in a tile": (5, 4, 2, 200, 200, {"causal": True}),
    "a window": (1, 8, 2, 700, 700, {"causal": True, "window": 256}),
    "queries before every key": (2, 4, 2, 400, 130, {"causal": True}),
    "decoding": (1, 4, 2, 1, 5200, {"causal": True}),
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
    *sizes, options = UNSHRUNK[case]
    B, H, _, T, S = sizes
    rules = read_rules((B, H, T, S), torch.device("cpu"), **options)
    q, k, _ = random_qkv(*sizes, device=device)
    tiles, visits = Tiles(q, k, Call(rules, None, 1.0)), torch.zeros(B, 1, T, S)
    for batch, rows in tiles.of_queries():
        for cols in tiles.of_keys(rows):
            tile = visits[batch, :, rows, cols].add_(1)
            assert H * tile.numel() <= tiles.buffer.numel()
    allowed = rules.allowed()
    assert visits.max() == 1
    assert (visits >= (1 if allowed is None else allowed)).all()


@pytest.mark.parametrize("extreme", [300.0, -300.0, torch.nan])
def test_a_rows_bits_depend_on_no_later_token_and_no_other_sequence(extreme):
    def run(q, k, v, real):
        options = {"causal": True, "key_mask": real, "return_lse": True}
        return [x[0, :, :900] for x in attention(q, k, v, **options, backend="tiled")]

    q, k, v = random_qkv(2, 2, 2, 1100, 1100)
    real = torch.ones(2, 1100, dtype=torch.bool)
    before = run(q, k, v, real)
    for x in (q, k):
        x[0, :, 900:] *= extreme
        x[1] *= extreme
    real[1, :500] = False
    assert_close(run(q, k, v, real), before, atol=0, rtol=0)


def raised_by(offset, dtype=torch.float32):
    """q, k and v whose scores, at scale 1, are small numbers plus `offset`."""
    q, k, v = random_qkv(1, 2, 1, 16, 16, 4, dtype=dtype)
    q[..., 0], k[..., 0] = offset, 1
    return q, k, v


@pytest.mark.parametrize(
    ("dtype", "offset"),
    [(torch.float32, x) for x in (-120, 0, 100)]
    + [(torch.float64, x) for x in (-740, 720)],
)
def test_scores_beyond_the_range_of_exp_lose_only_their_own_rounding(
    tile_size, dtype, offset
):
    tile_size(4, 4)
    qkv = raised_by(offset, dtype)
    ours = backend_results("tiled", qkv, {"scale": 1.0})
    allowed = 2 * torch.finfo(dtype).eps * (abs(offset) + 10)
    for name, exact in reference_results("tiled", qkv, {"scale": 1.0}).items():
        assert (ours[name] - exact).norm() <= allowed * exact.norm(), name


@settings(max_examples=40)
@given(offset=st.integers(-130, 130), size=st.integers(-35, 35))
def test_any_size_of_scores_and_values(tile_size, offset, size):
    tile_size(4, 4)
    q, k, v = raised_by(offset)
    out = attention(q, k, v * 10.0**size, scale=1.0, backend="tiled") / 10.0**size
    assert_close(out, reference(q, k, v, scale=1.0)[0].float(), atol=1e-4, rtol=0)
