"""Steps that misbehave, and a report with invented times. Workers import this."""

import os
import time
from pathlib import Path
from unittest import mock

import torch

from mha_lab.bench import results, timing

EMPTY_CASE = {"sizes": "", "unit": "GB/s", results.BASELINE: None, "rows": []}


def fine(setting):
    return EMPTY_CASE | {"name": "fine", "pid": os.getpid()}


def raises(setting):
    raise RuntimeError("an illegal memory access was encountered")


def dies(setting):
    os._exit(11)


def hangs(setting):
    time.sleep(600)


def sees(path, setting):
    return EMPTY_CASE | {
        "name": "sees",
        "saved": len(results.load(Path(path))["cases"]),
    }


def clock(calls, device, rounds=3, warm_up=True):
    """Each implementation takes a little less than the one before."""
    return {name: [1 / (n + 1)] * rounds for n, name in enumerate(calls)}


def report():
    """Every step, run at tiny sizes in this process, under `clock`."""
    from mha_lab.bench.report import steps
    from mha_lab.bench.setting import Setting

    setting = Setting(torch.device("cpu"), torch.float16, 3, rehearsal=True)
    run = {"hardware": "Made-up <GPU>", "dtype": "float16", "date": "2001-01-01"}
    run |= {"copy GB/s": 1.0, "growth": [], "steps": [], "versions": {}}
    with mock.patch.object(timing, "time_rounds", clock):
        for step in steps.plan(torch.float16):
            entry = step.run(setting)
            run.setdefault(step.part, []).append(entry)
            run["steps"].append({"name": step.name, "done": True, "faults": []})
            setting.better_tiles.update(entry.get("better", {}))
    return run
