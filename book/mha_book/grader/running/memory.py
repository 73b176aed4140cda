"""How many numbers a solution holds at once."""

import tracemalloc
from typing import Any


class PythonHeap:
    """The peak of NumPy's and Python's own memory, counted in float32 numbers."""

    peak = 0

    def __enter__(self) -> None:
        self._was_tracing = tracemalloc.is_tracing()
        if not self._was_tracing:
            tracemalloc.start()
        tracemalloc.reset_peak()
        self._before, _ = tracemalloc.get_traced_memory()

    def __exit__(self, *error: Any) -> None:
        self.peak = (tracemalloc.get_traced_memory()[1] - self._before) // 4
        if not self._was_tracing:
            tracemalloc.stop()
