"""The roofline: a pass is bound by its compute or by its memory traffic."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from mha_lab import _checks


@dataclass(frozen=True, kw_only=True)
class GPU:
    """An accelerator's published peak figures.

    Attributes:
        name: What to call it.
        flops: Dense 16-bit FLOPs per second. It is used for every dtype, so 8-bit
            and 4-bit numbers save bytes here, but are multiplied at 16 bits.
        bandwidth: Memory bandwidth, in bytes per second.
        memory: Bytes of memory. The presets take the nominal size as 10⁹ bytes a GB,
            which errs low: an "80 GB" H100 holds about 85·10⁹ bytes.
    """

    name: str
    flops: float
    bandwidth: float
    memory: float

    def __post_init__(self) -> None:
        for name in ("flops", "bandwidth", "memory"):
            if _checks.finite_number(name, getattr(self, name)) <= 0:
                raise ValueError(f"{name} must be above 0, got {getattr(self, name)}.")

    @property
    def ridge(self) -> float:
        """The arithmetic intensity below which a pass is memory-bound."""
        return self.flops / self.bandwidth

    def times(self, count: int) -> "GPU":
        """`count` of these as one, with work split evenly and communication free."""
        count = _checks.positive_int("count", count)
        return GPU(
            name=self.name if count == 1 else f"{count} × {self.name}",
            flops=count * self.flops,
            bandwidth=count * self.bandwidth,
            memory=count * self.memory,
        )


# NVIDIA's data-sheet figures, from auto_parallel/cluster_info.py in its TensorRT-LLM.
# The T4's, and the L4's FLOP/s, are from Google Cloud's GPU tables.
GPUS: Mapping[str, GPU] = MappingProxyType(
    {
        "t4": GPU(name="T4", flops=65e12, bandwidth=320e9, memory=16e9),
        "l4": GPU(name="L4", flops=121e12, bandwidth=300e9, memory=24e9),
        "a100": GPU(name="A100 40 GB", flops=312e12, bandwidth=1555e9, memory=40e9),
        "h100": GPU(name="H100 SXM", flops=989e12, bandwidth=3350e9, memory=80e9),
    }
)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What one forward pass must do, as `prefill` and `decode` count it.

    Activations are left out of the bytes and everything but matmuls out of
    the FLOPs, so a real pass does more and takes longer.

    Attributes:
        tokens: The tokens that go in, over the whole batch.
        weight_flops: FLOPs in matmuls with weights. A multiply and an add are two.
        attention_flops: FLOPs in QKᵀ and PV, for the pairs that the mask allows.
        weight_bytes: Bytes of weights read. With experts this is the average when
            tokens choose among them evenly and independently.
        cache_bytes: Bytes of KV cache read or written.
    """

    tokens: int
    weight_flops: int
    attention_flops: int
    weight_bytes: int
    cache_bytes: int

    @property
    def flops(self) -> int:
        """All the compute."""
        return self.weight_flops + self.attention_flops

    @property
    def bytes(self) -> int:
        """All the memory traffic."""
        return self.weight_bytes + self.cache_bytes

    @property
    def intensity(self) -> float:
        """Arithmetic intensity: FLOPs per byte moved."""
        return self.flops / self.bytes

    def bound_by(self, gpu: GPU | str) -> str:
        """Which limit the pass meets first: `"memory"` or `"compute"`."""
        return "memory" if self.intensity < read_gpu(gpu).ridge else "compute"

    def seconds(self, gpu: GPU | str) -> float:
        """A lower bound on its latency. `max_batch` says whether it fits."""
        gpu = read_gpu(gpu)
        return max(self.flops / gpu.flops, self.bytes / gpu.bandwidth)

    def tokens_per_second(self, gpu: GPU | str) -> float:
        """An upper bound on its throughput, over the whole batch."""
        return self.tokens / self.seconds(gpu)


def read_gpu(gpu: GPU | str) -> GPU:
    if isinstance(gpu, GPU):
        return gpu
    fix = f"Choose from {list(GPUS)}, or describe your own with costs.GPU(...)."
    if not isinstance(gpu, str):
        raise TypeError(f"gpu must be a name or a GPU, got {gpu!r}. {fix}")
    if gpu not in GPUS:
        raise ValueError(f"There is no GPU preset {gpu!r}. {fix}")
    return GPUS[gpu]
