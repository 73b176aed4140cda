"""What the tile search, and every step of a report, is told."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mha_lab.bench.cases import Workload
from mha_lab.bench.implementations import Implementation
from mha_lab.bench.timing import compare


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    rounds: int
    rehearsal: bool = False  # tiny sizes, the interpreter allowed, and no time kept
    # What the tile search has found faster than the launch table, by kernel.
    better_tiles: dict[str, Sequence[int]] = field(default_factory=dict)

    def sized(self, case: Workload) -> Workload:
        if not self.rehearsal:
            return case
        tiny = replace(case, B=1, H=2, H_kv=2 if case.H_kv == case.H else 1, d_h=16)
        tiny = replace(tiny, d_v=case.d_v and 12)
        return tiny.shortened(max(case.S // 48, 1))

    def compare(
        self, case: Workload, impls: Sequence[Implementation]
    ) -> dict[str, Any]:
        return compare(case, impls, self.device, self.dtype, self.rounds)
