"""Refuse a T×S tensor that the device cannot hold, before allocating it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from mha_lab._torch import tracing

GIB = 2**30
ASSUMED_MEMORY = 16 * GIB  # where the system does not say, as on Windows
CONTAINER_LIMITS = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)


class TooLargeError(ValueError):
    """A call would materialize more than the device can hold."""


def check_fits(
    what: str,
    shape: Sequence[int],
    like: Tensor,
    share: int,
    use: str | None = 'backend="tiled"',
) -> None:
    """Allow a [B,H,T,S] tensor of `like`'s dtype 1/`share` of the device's memory.

    `use` names a way to make the same call without that tensor, if there is one.
    """
    if like.is_meta or tracing.is_recording():  # it will run elsewhere, at other sizes
        return
    B, H, T, S = shape
    size, total = B * H * T * S * like.element_size(), total_memory(like.device)
    if size * share > total:
        fix = f"Use {use}, which never materializes it, or pass" if use else "Pass"
        raise TooLargeError(
            f"The {what} [B,H,T,S] = {list(shape)} would take {size / GIB:,.1f} GiB "
            f"in {like.dtype}. The limit on {like.device} is "
            f"{total / share / GIB:,.1f} GiB, 1/{share} of its memory, because several "
            f"copies are alive at once. {fix} fewer queries at a time."
        )


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return HOST_MEMORY


def _host_memory() -> int:
    total = ASSUMED_MEMORY
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or the word "max"
            total = min(total, int(Path(path).read_text()))
    return total


HOST_MEMORY = _host_memory()  # read now, as torch.compile cannot trace a file read
