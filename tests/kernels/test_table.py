"""Choosing tiles and splits."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mha_lab import attention
from mha_lab.backends.kernels import table
from mha_lab.backends.kernels.runner import redirect
from mha_lab.backends.kernels.table import (
    CARDS,
    HEAD_DIMS,
    Card,
    Tiles,
    choose_row,
    choose_splits,
    override,
)
from mha_lab.backends.triton import MAX_HEAD_DIM
from tests.backends.harness import random_qkv

A100 = CARDS["A100"]


def test_every_card_has_a_row_for_each_width():
    assert set(table.HALF) == {(c.arch, d) for c in CARDS.values() for d in HEAD_DIMS}
    assert HEAD_DIMS[-1] == MAX_HEAD_DIM
    assert choose_row(A100, torch.bfloat16, 64) == table.HALF[80, 64]
    assert choose_row(A100, torch.float16, 65) == table.HALF[80, 128]
    assert choose_row(A100, torch.float16, 129) == table.HALF[80, 256]


def test_what_a_t4_cannot_hold_is_refused_and_the_advice_works(monkeypatch):
    gpu = SimpleNamespace(major=7, minor=5, multi_processor_count=40)
    gpu.shared_memory_per_block_optin = 65536
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    t4 = table.card_of.__wrapped__(torch.device("cuda:0"))

    def train(card, d_h, d_v, dtype=torch.float32):
        like = {"dtype": dtype, "device": "meta", "requires_grad": True}
        launched = []
        with redirect(lambda kernel, *_: launched.append(kernel), card):
            qkv = random_qkv(T=20, d_h=d_h, d_v=d_v, **like)
            attention(*qkv, backend="triton").sum().backward()
        return len(launched)

    with pytest.raises(NotImplementedError, match=r"dimension 160 .* T4.* float16"):
        train(t4, 160, 160)
    assert train(t4, 160, 160, torch.float16) == 3
    assert train(t4, 192, 128) == train(CARDS["L4"], 256, 256) == 3


@pytest.mark.parametrize(
    ("major", "minor", "hip", "row"),
    [
        (9, 0, None, table.HALF[90, 128]),
        (8, 6, None, table.HALF[89, 128]),
        (10, 0, None, table.HALF[100, 128]),
        (10, 3, None, table.HALF[100, 128]),
        (12, 0, None, table.HALF[120, 128]),
        (12, 1, None, table.HALF[120, 128]),
        (13, 0, None, table.HALF_UNKNOWN),
        (9, 0, "6.4", table.HALF_UNKNOWN),
    ],
)
def test_the_row_for_a_real_device(monkeypatch, major, minor, hip, row):
    gpu = SimpleNamespace(major=major, minor=minor, multi_processor_count=100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.version, "hip", hip)
    card = table.card_of.__wrapped__(torch.device("cuda:0"))  # past the cache
    assert choose_row(card, torch.float16, 128) == row


@given(programs=st.integers(1, 5000), key_tiles=st.integers(1, 20000))
def test_splits_fill_the_card_if_there_are_keys_enough(programs, key_tiles):
    splits = choose_splits(A100, programs, key_tiles)
    assert 1 <= splits <= min(key_tiles, table.MAX_SPLITS)
    if key_tiles >= 4 * table.MAX_SPLITS:
        assert programs * splits >= A100.processors
    if programs >= 2 * A100.processors:
        assert splits == 1


def test_overrides_nest_and_end():
    def choices():
        return choose_row(A100, torch.float16, 64, True), choose_splits(A100, 1, 1)

    row, splits = choices()
    a, b = Tiles(16, 16), Tiles(32, 16)
    with pytest.raises(KeyError), override(forward=a, dq=a, splits=7):
        with override(dq=b):
            assert choices() == (row._replace(forward=a, dq=b), 7)
        assert choices() == (row._replace(forward=a, dq=a), 7)
        raise KeyError
    assert choices() == (row, splits)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Tiles(48, 64), ValueError, "power of two.*Try 64"),
        (lambda: Tiles(64, 8), ValueError, "16 or more"),
        (lambda: Tiles(64, 64, warps=3), ValueError, "warps.*Try 4"),
        (lambda: override(forward=(64, 64)).__enter__(), TypeError, "Expected Tiles"),
        (lambda: override(back=Tiles(64, 64)).__enter__(), TypeError, "dk_dv"),
        (lambda: override(splits=0).__enter__(), ValueError, "1 or more"),
        (lambda: override(splits=129).__enter__(), ValueError, "at most 128"),
        (lambda: table.read_card("a100"), ValueError, "'A100'"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_card_of_ones_own():
    card = Card(120, 170, 99 * table.KIB)
    assert table.read_card(card) is card
