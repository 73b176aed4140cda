"""`traffic`, against bytes counted by hand."""

import pytest
import torch
import torch.nn.functional as F

from mha_lab.measure import traffic

# x holds 96 bytes, w 120, row 24, and ids 16.
CASES = {
    "matmul": (lambda x, w, row, ids: x @ w, 1, 96 + 120 + 80),
    "batched matmul": (lambda x, w, row, ids: x[None] @ w, 1, 96 + 120 + 80),
    "two operations": (lambda x, w, row, ids: x.exp().sum(), 2, 3 * 96 + 4),
    "views": (lambda x, w, row, ids: x.T[1:].unsqueeze(0).unbind(), 0, 0),
    "reshape that copies": (lambda x, w, row, ids: x.T.reshape(-1), 1, 2 * 96),
    "broadcast": (lambda x, w, row, ids: x + row.expand(4, 6), 1, 96 + 24 + 96),
    "cat": (lambda x, w, row, ids: torch.cat([x, x]), 1, 4 * 96),
    "in place": (lambda x, w, row, ids: x.mul_(2), 1, 2 * 96),
    "out=": (lambda x, w, row, ids: torch.add(x[0], x[1], out=row), 1, 3 * 24),
    "one row written": (lambda x, w, row, ids: x[0].copy_(row), 1, 2 * 24),
    "two rows read": (lambda x, w, row, ids: F.embedding(ids, x), 1, 16 + 2 * 48),
    "allocation": (lambda x, w, row, ids: x.new_empty(100), 0, 0),
    "fill": (lambda x, w, row, ids: torch.zeros_like(x), 1, 96),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("call", "operations", "moved"), CASES.values(), ids=CASES)
def test_traffic(call, operations, moved, device):
    x, w, row = (torch.ones(shape, device=device) for shape in [(4, 6), (6, 5), (6,)])
    ids = torch.tensor([3, 0], device=device)
    assert traffic(lambda: call(x, w, row, ids)) == (operations, moved)
