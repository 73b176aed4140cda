"""What a run records about where it ran."""

import datetime
import importlib.metadata
import platform
from contextlib import suppress

import torch

from mha_lab.bench.results import Results
from mha_lab.bench.timing import copy_rate
from mha_lab.measure import hardware


def new_run(device: torch.device, dtype: torch.dtype, shrink: int = 1) -> Results:
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": hardware(device),
        "dtype": str(dtype).removeprefix("torch."),
        "versions": versions(),
        "copy GB/s": copy_rate(device, shrink),
        "cases": [],
        "growth": [],
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("triton", "flash_attn"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    # A virtual machine may give CPUs of several generations the same name.
    found["vector instructions"] = torch.backends.cpu.get_cpu_capability()
    return found
