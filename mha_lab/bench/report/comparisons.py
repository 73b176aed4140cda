"""The comparisons that the chapters draw: latency against sequence length.

In each, the first implementation's output is the reference for the others.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mha_lab import attention
from mha_lab.backends.kernels.table import override
from mha_lab.bench.cases import Workload
from mha_lab.bench.implementations import (
    Attend,
    Implementation,
    TimedFn,
    as_call,
    ours,
    random_inputs,
)
from mha_lab.bench.setting import Setting

Rows = Iterable[dict[str, Any]]
REFERENCE = "SDPA"
sdpa, tiled, triton = (
    partial(attention, backend=b) for b in ("sdpa", "tiled", "triton")
)


def standard(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(dim=-1) @ v


def heads(setting: Setting) -> dict[str, Any]:
    """Chapter 2."""

    def loop(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        one_by_one = map(standard, q.unbind(1), k.unbind(1), v.unbind(1))
        return torch.stack(list(one_by_one), dim=1)

    def at(T: int) -> Rows:
        case = Workload("", "unmasked", 1, 32, 32, T, T, 32)
        attends: dict[str, Attend] = {"a loop over heads": loop, "batched": standard}
        return compare_on(setting, case, attends)["rows"]

    title = "A loop over heads against one batched matmul (B 1, H 32, d_h 32)"
    return _series(setting, "heads", title, "T", [16, 64, 256, 1024, 4096], at)


def sharing(setting: Setting) -> dict[str, Any]:
    """Chapter 7."""

    def at(S: int) -> Rows:
        case = Workload("", "decode", 8, 32, 32, 1, S, 128)
        for name, H_kv in {"MHA": 32, "GQA": 8, "MQA": 1}.items():
            yield from _decode(setting, replace(case, H_kv=H_kv), {name: triton})

    title = "One decode step with H_kv 32, 8 and 1, on our kernel (B 8, H 32, d_h 128)"
    return _series(setting, "sharing", title, "S", [2048, 8192, 32768], at)


def flash(setting: Setting) -> dict[str, Any]:
    """Chapter 9."""
    attends: dict[str, Attend] = {REFERENCE: sdpa, "standard": standard}
    attends |= {"tiled": tiled, "triton": triton}

    def at(T: int) -> Rows:
        case = Workload("", "unmasked", 1, 16, 16, T, T, 64)
        return compare_on(setting, case, attends)["rows"]

    title = "Standard attention against FlashAttention (B 1, H 16, d_h 64, no mask)"
    return _series(setting, "flash", title, "T", [1024, 2048, 4096, 8192, 16384], at)


def split_kv(setting: Setting) -> dict[str, Any]:
    """Chapter 12."""
    attends: dict[str, Attend] = {"one split": override(splits=1)(triton)}
    # The interpreter has no SMs to fill, and would never choose to split.
    attends["split-KV"] = override(splits=2 if setting.rehearsal else None)(triton)

    def at(S: int) -> Rows:
        return _decode(setting, Workload("", "decode", 1, 32, 8, 1, S, 128), attends)

    title = "One decode step with split-KV off and on (B 1, H 32, H_kv 8, d_h 128)"
    return _series(setting, "split_kv", title, "S", [2048, 8192, 32768, 131072], at)


def packed(setting: Setting) -> dict[str, Any]:
    """Chapter 17."""

    def at(n: int) -> Rows:
        case = Workload("", "forward", 1, 16, 16, 8192, 8192, 128, sequences=n)
        sized = setting.sized(case)
        lengths = torch.tensor(sized.offsets(), device=setting.device).diff()
        ids = torch.repeat_interleave(lengths)  # each token's sequence
        attends: dict[str, Attend] = {
            "SDPA, dense mask": partial(sdpa, causal=True, mask=ids[:, None] == ids),
            "cu_seqlens": ours(sized, setting.device, "triton", setting.rehearsal),
        }
        return compare_on(setting, case, attends)["rows"]

    title = "8,192 tokens packed into one row (H 16, d_h 128, causal)"
    return _series(setting, "packed", title, "sequences", [1, 4, 16, 64], at)


def paged(setting: Setting) -> dict[str, Any]:
    """Chapter 17."""

    def at(S: int) -> Rows:
        case = Workload("", "decode", 8, 32, 8, 1, S, 128)
        attends: dict[str, Attend] = {"contiguous": triton}
        for size in (16, 256):
            in_pages = replace(case, page_size=size), setting.device, "triton"
            attends[f"pages of {size}"] = ours(*in_pages, setting.rehearsal)
        return _decode(setting, case, attends)

    title = "One decode step, contiguous and paged (B 8, H 32, H_kv 8, d_h 128)"
    return _series(setting, "paged", title, "S", [2048, 8192, 32768], at)


def compare_on(
    setting: Setting,
    case: Workload,
    attends: dict[str, Attend],
    prepare: Callable[..., TimedFn] = as_call,
) -> dict[str, Any]:
    """Check and time these functions on one set of random inputs."""
    case = setting.sized(case)
    inputs = random_inputs(case, setting.device, setting.dtype)
    impls = [
        Implementation(name, name != REFERENCE, partial(prepare, attend, case, inputs))
        for name, attend in attends.items()
    ]
    return setting.compare(case, impls)


def _decode(setting: Setting, case: Workload, attends: dict[str, Attend]) -> Rows:
    prepare = as_graph if setting.device.type == "cuda" else as_call
    rows = compare_on(setting, case, {REFERENCE: sdpa} | attends, prepare)["rows"]
    return (row for row in rows if row["name"] != REFERENCE)


def as_graph(attend: Attend, case: Workload, inputs: list[Tensor]) -> TimedFn:
    """Replay a CUDA graph: a decode step can take less time than Python's call."""
    call, graph = as_call(attend, case, inputs), torch.cuda.CUDAGraph()
    call()  # compile now, which may not happen during the capture
    with torch.cuda.graph(graph):
        results = call()

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return results

    return replay


def _series(
    setting: Setting,
    name: str,
    title: str,
    axis: str,
    lengths: list[int],
    at: Callable[[int], Rows],
) -> dict[str, Any]:
    lengths = lengths[:2] if setting.rehearsal else lengths
    series: dict[str, list[float | str]] = {}
    for length in lengths:
        for row in at(length):
            series.setdefault(row["name"], []).append(row.get("not_timed") or row["ms"])
    entry = {"name": name, "title": title, "unit": "ms", "axis": axis}
    return entry | {"T": lengths, "series": series}
