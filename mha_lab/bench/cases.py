"""What the benchmark measures, and the work that each case must do."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import torch

Kind = Literal["forward", "unmasked", "train", "backward", "decode", "layer"]
# The backward pass has five matmuls to the forward's two, counting the recomputed
# scores, as the FlashAttention papers count them.
PASSES = {"train": 3.5, "backward": 2.5}


@dataclass(frozen=True)
class Workload:
    """One case of the benchmark: its sizes and options."""

    name: str
    kind: Kind
    B: int
    H: int
    H_kv: int
    T: int
    S: int
    d_h: int
    window: int | None = None
    d_v: int | None = None  # if it is not d_h
    softcap: float | None = None
    sinks: bool = False
    sequences: int | None = None  # packed into the one row, with `cu_seqlens`
    page_size: int | None = None  # for `paged_attention`

    @property
    def causal(self) -> bool:
        # A decoded token sees every key, so peers need no mask for it.
        return self.kind not in ("unmasked", "decode", "layer")

    def describe(self) -> str:
        sizes = {"B": self.B, "H": self.H, "H_kv": self.H_kv, "T": self.T, "S": self.S}
        sizes |= {"d_h": self.d_h} | ({"d_v": self.d_v} if self.d_v else {})
        if self.H_kv == self.H:
            del sizes["H_kv"]
        if self.S == self.T:
            del sizes["S"]
        parts = [f"{name} {size:,}" for name, size in sizes.items()]
        parts += ["causal"] if self.causal else []
        parts += [f"window {self.window:,}"] if self.window else []
        parts += [f"softcap {self.softcap:g}"] if self.softcap else []
        parts += ["sinks"] if self.sinks else []
        parts += [f"{self.sequences} packed"] if self.sequences else []
        parts += [f"pages of {self.page_size}"] if self.page_size else []
        return ", ".join(parts)

    def offsets(self) -> list[int]:
        """Its `cu_seqlens`, for sequences as equal as T allows."""
        n = self.sequences or 1
        return [self.T * i // n for i in range(n + 1)]

    def flops(self) -> float:
        """Only unmasked scores count, so wasted FLOPs earn nothing."""
        pairs = self.T * self.S
        if self.causal:
            pairs = 0
            for start, stop in pairwise(self.offsets()):
                reach = min(self.window or self.T, stop - start)
                pairs += reach * (reach + 1) // 2 + (stop - start - reach) * reach
        flops = 2 * self.B * self.H * pairs * (self.d_h + (self.d_v or self.d_h))
        if self.kind == "layer":
            flops += 8 * self.B * self.T * (self.H * self.d_h) ** 2
        return flops * PASSES.get(self.kind, 1)

    def cache_bytes(self, dtype: torch.dtype) -> int:
        """K and V, read once."""
        features = self.d_h + (self.d_v or self.d_h)
        return self.B * self.H_kv * self.S * features * dtype.itemsize

    def shortened(self, factor: int) -> "Workload":
        T, S = (max(n // factor, 1) for n in (self.T, self.S))
        return replace(self, T=T, S=S, window=self.window and self.window // factor)


CPU_CASES = [
    #        name       kind        B   H  H_kv   T      S   d_h
    Workload("prefill", "forward",  1,  8,  8, 4096,  4096,  64),
    Workload("train",   "train",    1,  8,  8, 4096,  4096,  64),
    Workload("window",  "forward",  1,  8,  8, 4096,  4096,  64, window=256),
    Workload("decode",  "decode",   1, 32,  8,    1, 16384, 128),
    Workload("short",   "forward", 64,  8,  8,  128,   128,  64),
    Workload("layer",   "layer",    8,  8,  8,  512,   512,  64),
]  # fmt: skip
GPU_CASES = [
    Workload("prefill",  "forward",  2, 16, 16, 8192,  8192, 128),
    Workload("backward", "backward", 2, 16, 16, 8192,  8192, 128),
    Workload("train",    "train",    2, 16, 16, 8192,  8192, 128),
    Workload("window",   "forward",  2, 16, 16, 8192,  8192, 128, window=1024),
    Workload("decode",   "decode",   8, 32,  8,    1, 32768, 128),
    Workload("short",    "forward", 64, 16, 16,  128,   128, 128),
    Workload("layer",    "layer",    8, 16, 16, 2048,  2048, 128),
]  # fmt: skip
# Only in a report. Random scores are near ±1, where a cap of 50 would change nothing,
# and a kernel that ignored it would pass. A cap's value does not change the work.
MODERN_CASES = [
    Workload("softcap", "forward", 2, 16, 8, 4099, 4099, 256, window=3000, softcap=2.0),
    Workload("sinks", "forward", 2, 8, 2, 4099, 4099, 64, window=1000, sinks=True),
    Workload("MLA", "forward", 2, 16, 16, 4099, 4099, 192, d_v=128),
]


def cases_for(device: torch.device) -> list[Workload]:
    return GPU_CASES if device.type == "cuda" else CPU_CASES


def dtype_for(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 else torch.float16
