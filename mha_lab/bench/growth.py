"""How memory and time scale with the length of a sequence."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mha_lab import KVCache
from mha_lab.bench.cases import Workload
from mha_lab.bench.implementations import as_call, ours, random_inputs, sdpa
from mha_lab.bench.timing import why_not
from mha_lab.measure import peak_bytes, time_ms

H, D_H = 8, 64
WINDOW = 256


def memory(device: torch.device, dtype: torch.dtype, shrink: int) -> dict[str, Any]:
    """Peak memory above the inputs, in one causal forward pass."""
    on_gpu = device.type == "cuda"
    lengths = [T * (4 if on_gpu else 1) // shrink for T in (1024, 2048, 4096, 10240)]
    names = ["SDPA", "naive", "tiled"] + (["triton"] if on_gpu else [])
    series: dict[str, list[float | str]] = {name: [] for name in names}
    for T in lengths:
        case = Workload("memory", "forward", 1, H, H, T, T, D_H)
        inputs = random_inputs(case, device, dtype)
        for name, values in series.items():
            attend = sdpa(case, device) if name == "SDPA" else ours(case, device, name)
            try:
                values.append(peak_bytes(as_call(attend, case, inputs), device) / 2**20)
            except (ValueError, RuntimeError, ImportError) as error:
                values.append(why_not(error))
    title = f"Peak memory above the inputs (B 1, H {H}, d_h {D_H}, causal)"
    return _entry("memory", title, "MiB", lengths, series)


def window(device: torch.device, dtype: torch.dtype, shrink: int) -> dict[str, Any]:
    lengths, calls = [4096 // shrink, 40960 // shrink], {}
    for T in lengths:
        case = Workload("window", "forward", 1, H, H, T, T, D_H, WINDOW)
        inputs = random_inputs(case, device, dtype)
        calls[str(T)] = as_call(ours(case, device, "tiled"), case, inputs)
    series = {"tiled": list(time_ms(calls, device).values())}
    title = f"Time with a window of {WINDOW} (B 1, H {H}, d_h {D_H})"
    return _entry("window", title, "ms", lengths, series)


def append(device: torch.device, dtype: torch.dtype, shrink: int) -> dict[str, Any]:
    token = torch.randn(1, H, 1, D_H, device=device, dtype=dtype)

    def fill(T: int) -> None:
        cache = KVCache()  # growing, so that its reallocations are counted
        for _ in range(T):
            cache.update(token, token)

    lengths = [1024 // shrink, 10240 // shrink]
    ms = time_ms({str(T): partial(fill, T) for T in lengths}, device)
    series = {"KVCache": [1e3 * ms[str(T)] / T for T in lengths]}
    title = "Time per token to fill a cache one token at a time"
    return _entry("append", title, "µs", lengths, series)


def packed(device: torch.device, dtype: torch.dtype, shrink: int) -> dict[str, Any]:
    """The same tokens as one sequence, and as 16 packed ones."""
    T, counts, series = 8192 // shrink, [1, 16], {}
    whole = Workload("packed", "forward", 1, H, H, T, T, D_H)
    inputs = random_inputs(whole, device, dtype)
    for name in ["tiled"] + (["triton"] if device.type == "cuda" else []):
        for kind in ("forward", "train"):
            one = replace(whole, kind=kind)
            cases = {"one": one, "many": replace(one, sequences=counts[1])}
            calls = {
                n: as_call(ours(c, device, name), c, inputs) for n, c in cases.items()
            }
            series[f"{name}, {kind}"] = list(time_ms(calls, device).values())
    title = f"Time for {T:,} tokens in one row (B 1, H {H}, d_h {D_H}, causal)"
    return _entry("packed", title, "ms", counts, series) | {"axis": "sequences"}


# By the name that `--cases` takes.
MEASUREMENTS: dict[str, list[Callable[..., dict[str, Any]]]] = {
    "growth": [memory, window, append],
    "packed": [packed],
}


def _entry(
    name: str, title: str, unit: str, T: list[int], series: dict[str, Any]
) -> dict[str, Any]:
    return {"name": name, "title": title, "unit": unit, "T": T, "series": series}
