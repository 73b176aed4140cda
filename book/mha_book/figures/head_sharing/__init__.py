"""Chapter 7's figure: which query heads share a KV head, and what it saves."""

from typing import Any

import traitlets

from mha_book.figures.base import assets
from mha_lab import _checks
from mha_lab.widgets.base import BookWidget, check_index

MAX_HEADS = 128
CONTEXTS = [2**n for n in range(10, 18)]  # 1,024 to 131,072 tokens
BYTES_PER_NUMBER = 2


class HeadSharing(BookWidget):
    """A slider for `H_kv` that redraws the wiring and the size of a 16-bit KV cache.

    The defaults are the sizes of Llama 3 8B.

    Args:
        num_heads: The number of query heads `H`, at most 128.
        num_kv_heads: The `H_kv` to start on, which must divide `H`.
        head_dim: The head dimension `d_h`.
        num_layers: The number of layers, each with its own KV cache.
    """

    _esm, _css = assets(__file__)

    num_kv_heads = traitlets.Int(1).tag(sync=True)
    context = traitlets.Enum(CONTEXTS, 8192).tag(sync=True)
    head = traitlets.Int(0).tag(sync=True)  # the query head whose wire is traced

    # All that the sliders can reach is worked out here, so JavaScript only looks it up.
    sizes = traitlets.Dict(read_only=True).tag(sync=True)
    designs = traitlets.List(traitlets.Dict(), read_only=True).tag(sync=True)

    def __init__(
        self,
        num_heads: int = 32,
        num_kv_heads: int = 8,
        *,
        head_dim: int = 128,
        num_layers: int = 32,
    ) -> None:
        H = _checks.positive_int("num_heads", num_heads)
        d_h = _checks.positive_int("head_dim", head_dim)
        layers = _checks.positive_int("num_layers", num_layers)
        if H > MAX_HEADS:
            raise ValueError(f"The figure has room for {MAX_HEADS} heads, got {H}.")
        H_kv = _checks.kv_heads(_checks.positive_int("num_kv_heads", num_kv_heads), H)
        super().__init__()
        flops = [4 * layers * H * d_h * S for S in CONTEXTS]  # QKᵀ and PV, one query
        sizes = {"H": H, "d_h": d_h, "layers": layers}
        self.set_trait("sizes", sizes | {"contexts": CONTEXTS, "flops": flops})
        self.set_trait("designs", [_design(H, n, d_h, layers) for n in _divisors(H)])
        self.num_kv_heads = H_kv
        self.head = H * 2 // 5  # away from the ends, whose wires show less

    @traitlets.validate("num_kv_heads")
    def _equal_groups(self, proposal: Any) -> int:
        return _checks.kv_heads(proposal.value, self.sizes["H"])

    @traitlets.validate("head")
    def _is_a_head(self, proposal: Any) -> int:
        return check_index("head", proposal.value, self.sizes["H"])


def _divisors(H: int) -> list[int]:
    return [n for n in range(1, H + 1) if H % n == 0]


def _design(H: int, H_kv: int, d_h: int, layers: int) -> dict[str, Any]:
    """One stop of the slider."""
    group_size = H // H_kv
    per_token = 2 * layers * H_kv * d_h * BYTES_PER_NUMBER  # a key and a value
    return {
        "H_kv": H_kv,
        "group_size": group_size,
        "reads": [h // group_size for h in range(H)],
        "per_token": per_token,
        "cache": [per_token * S for S in CONTEXTS],
    }
