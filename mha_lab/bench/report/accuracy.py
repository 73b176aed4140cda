"""Each kernel against float64, at real sizes, beside plain PyTorch at 16 bits."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mha_lab.bench.cases import MODERN_CASES, Workload
from mha_lab.bench.implementations import as_call, ours, random_inputs, sinks_of
from mha_lab.bench.setting import Setting

# No tile size divides these lengths.
PREFILL = [
    Workload("causal", "forward", 1, 16, 16, 8191, 8191, 128),
    Workload("GQA, window", "forward", 2, 8, 2, 4099, 4099, 64, window=1000),
]
CASES = {
    "forward": PREFILL,
    "backward": [replace(case, kind="train") for case in PREFILL],
    "decode": [Workload("GQA", "decode", 2, 32, 8, 1, 32771, 128)],
}
MODERN = {
    "forward": MODERN_CASES,
    "backward": [replace(case, kind="train") for case in MODERN_CASES],
    "decode": [replace(case, kind="decode", T=1) for case in MODERN_CASES],
}
PACKED = Workload("packed", "forward", 1, 16, 16, 8191, 8191, 128, sequences=7)
PAGED = replace(CASES["decode"][0], page_size=16)
SERVING = {
    "forward": [PACKED],
    "backward": [replace(PACKED, kind="train")],
    "decode": [PAGED, replace(PAGED, window=10000)],
}
SUITES = {"": CASES, "modern": MODERN, "serving": SERVING}


def check(
    kernel: str, dtype: torch.dtype, setting: Setting, suite: str = ""
) -> dict[str, Any]:
    """A result passes with at most twice plain PyTorch's error."""
    rows = []
    for case in map(setting.sized, SUITES[suite][kernel]):
        inputs = random_inputs(case, setting.device, dtype)
        attend = ours(case, setting.device, "triton", setting.rehearsal)
        names = ["dq", "dk", "dv"] if case.kind == "train" else ["out"]
        results = as_call(attend, case, inputs)()
        exact, plain = (formula(case, inputs, d) for d in (torch.float64, dtype))
        for name, x, y, truth in zip(names, results, plain, exact, strict=True):
            error, plain_error = _error(x, truth), _error(y, truth)
            assert plain_error is not None  # the inputs are tame
            passed = error is not None and error <= 2 * plain_error
            row = {"case": case.describe(), "tensor": name, "passed": passed}
            rows.append(row | {"error": error, "plain_error": plain_error})
    name = f"{suite} {kernel}".strip()
    return {"name": name, "dtype": str(dtype).removeprefix("torch."), "rows": rows}


def formula(case: Workload, inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The output, or dq, dk and dv, with no code of ours. One head at a time fits."""
    q, k, v, d_out = (x.to(dtype) for x in inputs)
    i, j = (torch.arange(n, device=q.device) for n in (case.T, case.S))
    back = i[:, None] + case.S - case.T - j  # [T,S]: how far back each key is
    hidden = (back < 0) | (back >= (case.window or case.S))
    for offset in case.offsets()[1:-1]:
        hidden[offset:, :offset] = True

    sinks = sinks_of(case, q.device)

    def attend(h: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q * case.d_h**-0.5 @ k.mT
        if case.softcap:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:  # one more column, which has no value
            scores = F.pad(scores, (0, 1), value=sinks[h].item())
        return scores.softmax(dim=-1)[..., : case.S] @ v

    group = case.H // case.H_kv
    heads = []
    for h in range(case.H):
        own = [q[:, h], k[:, h // group], v[:, h // group], d_out[:, h]]
        heads.append(as_call(partial(attend, h), case, own)())
    first, *dk_dv = (torch.stack(x, dim=1) for x in zip(*heads, strict=True))
    return [first, *(x.unflatten(1, (-1, group)).sum(dim=2) for x in dk_dv)]


def _error(x: Tensor, truth: Tensor) -> float | None:
    """The relative error of the worst run of 64 tokens.

    Under a causal mask the first tokens' gradients dwarf the rest, so one figure for
    the whole tensor would miss a last tile of zeros.
    """
    runs = zip(x.double().split(64, dim=2), truth.split(64, dim=2), strict=True)
    error = torch.stack([(a - b).norm() / b.norm() for a, b in runs]).max()
    return error.item() if error.isfinite() else None
