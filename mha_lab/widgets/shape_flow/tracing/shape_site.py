"""Find where a traced operation was called from: which line, and inside which layer."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
)

from mha_lab._torch import internals
from mha_lab.widgets.shape_flow.tracing.shape_source import Source, read_source

_LIBRARIES = ("torch", "einops")
_TRACER = __name__.rpartition(".")[0]


@dataclass
class Site:
    """The reader's expression that led to an operation, and what lies between them."""

    in_readers_code: bool  # False if only libraries are running
    source: Source | None
    in_einops: bool
    layer: nn.Module | None = None  # the library's layer that made the call, if one did
    layer_args: tuple[Any, ...] = ()  # what the reader's expression passed to a layer

    @property
    def is_direct(self) -> bool:
        """Whether the reader's expression is the operation itself."""
        return self.layer is None and not self.in_einops


@dataclass
class _LayerCall:
    layer: nn.Module
    args: tuple[Any, ...]
    caller: FrameType | None  # the reader's innermost frame when the layer began


class Sites:
    """Follows the layers that are running, to say where each operation comes from."""

    def __init__(self) -> None:
        self.inside_torch = False  # if True, PyTorch's attention is the reader's code
        self._running: list[_LayerCall] = []  # outermost first

    @contextmanager
    def following_layers(self) -> Iterator[None]:
        def begin(layer: nn.Module, args: tuple[Any, ...]) -> None:
            self._running.append(_LayerCall(layer, args, self._readers_frame()[0]))

        def end(layer: nn.Module, args: Any, output: Any) -> None:
            # If an earlier hook raised, this layer never began.
            if self._running and self._running[-1].layer is layer:
                self._running.pop()

        with (
            register_module_forward_pre_hook(begin),
            register_module_forward_hook(end, always_call=True),
        ):
            yield

    def current(self) -> Site:
        frame, in_einops = self._readers_frame()
        source = read_source(frame) if frame else None
        site = Site(frame is not None, source, in_einops)
        # A layer that the reader wrote has a frame of its own, so it is not in here.
        if calls := [call for call in self._running if call.caller is frame]:
            site.layer, site.layer_args = calls[-1].layer, calls[0].args
        return site

    def _readers_frame(self) -> tuple[FrameType | None, bool]:
        """The innermost frame that is not a library's, and whether it called einops."""
        frame, in_einops = inspect.currentframe(), False
        while frame is not None:
            module, code = frame.f_globals.get("__name__", ""), frame.f_code
            library = module.partition(".")[0]
            opened = self.inside_torch and internals.is_attention_body(code)
            if module.startswith(_TRACER):
                if code.co_name == "trace":  # the traced call starts here
                    break
            elif library not in _LIBRARIES or opened:
                return frame, in_einops
            in_einops |= library == "einops"
            frame = frame.f_back
        return None, in_einops
