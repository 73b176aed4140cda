"""What a backend is told, beside q, k and v."""

from dataclasses import dataclass

from torch import Tensor

from mha_lab.masks import MaskRules

TINY_SCALE = 1e-30


@dataclass(frozen=True)
class Call:
    """The options of one call to `attention`, already checked."""

    rules: MaskRules
    bias: Tensor | None  # broadcasts to [B,H,T,S]
    scale: float
    dropout_p: float = 0.0
    return_lse: bool = False
    softcap: float | None = None
    sinks: Tensor | None = None  # [H]. `attention` applies them, given the logsumexp.

    @property
    def needs_lse(self) -> bool:
        return self.return_lse or self.sinks is not None

    @property
    def in_linear_memory(self) -> str:
        """What an error should advise, if T×S is too large."""
        return 'backend="tiled"' + (" with no dropout" if self.dropout_p else "")


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The same scores from a scale above 0: fused kernels scale their -inf too."""
    if scale < 0:
        q, scale = -q, -scale  # exact, where q · scale would be rounded
    return (q * scale, 1.0) if scale < TINY_SCALE else (q, scale)
