"""The figure of chapters 6 and 8: what fits on a GPU, and how fast it can decode."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
import traitlets

from mha_book.figures.base import assets
from mha_lab import costs
from mha_lab.widgets.base import BookWidget

BATCHES = [2**n for n in range(11)]
CONTEXTS = [2**n for n in range(7, 18)]
COUNTS = [1, 2, 4, 8, 16, 32]
BITS = [32, 16, 8, 4]


class CacheCalculator(BookWidget):
    """The KV cache beside the weights, and the roofline's latency and throughput.

    Args:
        model: The model to start on: a key of `models`.
        models: The models on offer, by name, each as anything that `mha_lab.costs`
            takes. The default is its presets.
        start: Where other controls start: `gpu`, `gpu_count`, `batch`, `context`,
            `weight_bits` and `cache_bits`. The numbers are powers of two.
    """

    _esm, _css = assets(__file__)

    model = traitlets.Unicode().tag(sync=True)
    gpu = traitlets.Enum(list(costs.GPUS), "h100").tag(sync=True)
    gpu_count = traitlets.Enum(COUNTS, 1).tag(sync=True)
    batch = traitlets.Enum(BATCHES, 1).tag(sync=True)
    context = traitlets.Enum(CONTEXTS, 8192).tag(sync=True)
    weight_bits = traitlets.Enum(BITS, 16).tag(sync=True)
    cache_bits = traitlets.Enum(BITS, 16).tag(sync=True)
    tables = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        model: str | None = None,
        *,
        models: Mapping[str, Any] = costs.MODELS,
        **start: Any,
    ) -> None:
        if not isinstance(models, Mapping) or not models:
            raise ValueError('models must map names to models, as {"mine": config}.')
        offered = {
            "model": [str(name) for name in models],
            "gpu": list(costs.GPUS),
            "gpu_count": COUNTS,
            "batch": BATCHES,
            "context": CONTEXTS,
            "weight_bits": BITS,
            "cache_bits": BITS,
        }
        start["model"] = str(next(iter(models))) if model is None else model
        for name, value in start.items():
            if name not in offered:
                raise TypeError(f"There is no control {name!r}, only {list(offered)}.")
            _check_offered(name, value, offered[name])
        tables = {
            "offered": offered,
            "gpus": [asdict(gpu) for gpu in costs.GPUS.values()],
            "models": [_tabulate(costs.describe(m)) for m in models.values()],
        }
        super().__init__(tables=tables, **start)

    @traitlets.validate("model")
    def _check_model(self, proposal: Any) -> str:
        _check_offered("model", proposal.value, self.tables["offered"]["model"])
        return proposal.value


def _check_offered(name: str, value: object, offered: Any) -> None:
    if value not in offered:
        raise ValueError(f"{name} must be one of {offered}, got {value!r}.")


def _tabulate(m: costs.Model) -> dict[str, Any]:
    """One sequence's costs at each context. JavaScript scales by batch and bits."""
    one_byte = torch.int8  # so that a count of bytes is a count of numbers
    doublings = (BATCHES[-1] * CONTEXTS[-1]).bit_length()
    at, after = (costs.kv_bytes(m, (m.window or 1) + n, dtype=one_byte) for n in (0, 1))
    return {
        "summary": _summarise(m),
        "max_context": m.max_context,
        "parameters": costs.parameters(m),
        "per_token": costs.kv_bytes_per_token(m, one_byte),
        "state": m.state + m.conv_state,
        # What a token adds once it is past the window, and only global layers grow.
        "past_window": after - at if m.window else None,
        "cache": [costs.kv_bytes(m, S, dtype=one_byte) for S in CONTEXTS],
        "decode": [float(costs.decode(m, S).flops) for S in CONTEXTS],
        "prefill": [float(costs.prefill(m, T).flops) for T in CONTEXTS],
        # The weights read for 1, 2, 4, ... tokens: more tokens reach more experts.
        "read": [
            costs.decode(m, 1, batch=2**n, dtype=one_byte).weight_bytes
            for n in range(doublings)
        ],
    }


def _summarise(m: costs.Model) -> list[list[str | None]]:
    """The sizes that set the cache, as [text, the axis that colours it or None]."""
    parts: list[list[str | None]] = [[f"{m.num_layers} layers", None]]
    parts += [[f"H = {m.num_heads}", "H"]]
    if m.kv_latent:
        parts += [[f"latent {m.kv_latent} + RoPE key {m.d_rope}", "H_kv"]]
    else:
        parts += [[f"H_kv = {m.num_kv_heads}", "H_kv"], [f"d_h = {m.d_h}", "d_h"]]
        if m.d_v not in (None, m.d_h):
            parts += [[f"d_v = {m.d_v}", "d_v"]]
    if m.window:
        local = m.num_layers - m.global_layers - m.uncached_layers
        some = f" in {local} layers" if local < m.num_layers else ""
        parts += [[f"window {m.window:,}{some}", "S"]]
    if m.uncached_layers:
        kind = "hybrid: " if m.state + m.conv_state else ""
        parts += [[f"{kind}no KV cache in {m.uncached_layers} layers", "S"]]
    if m.num_experts:
        parts += [[f"{m.active_experts} of {m.num_experts} experts", None]]
    return parts
