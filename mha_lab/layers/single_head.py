"""One attention head: three projections and a soft lookup."""

from torch import Tensor, nn

from mha_lab import _checks
from mha_lab._checks.layer_input import check_tokens
from mha_lab._checks.mask_input import MaskLike
from mha_lab.functional import attention


class SingleHeadAttention(nn.Module):
    """Self-attention with one head: bias-free `w_q`, `w_k` and `w_v`, and no `w_o`.

    Args:
        d_model: The model dimension, of the input.
        head_dim: The head dimension `d_h`, of Q, K, V and the output. The
            default is `d_model`.
    """

    def __init__(self, d_model: int, head_dim: int | None = None) -> None:
        super().__init__()
        self.d_model = _checks.positive_int("d_model", d_model)
        self.d_h = _checks.positive_int(
            "head_dim", d_model if head_dim is None else head_dim
        )
        self.w_q = nn.Linear(d_model, self.d_h, bias=False)
        self.w_k = nn.Linear(d_model, self.d_h, bias=False)
        self.w_v = nn.Linear(d_model, self.d_h, bias=False)

    def forward(self, x: Tensor, mask: MaskLike = None) -> Tensor:
        """Map `[B,T,d_model]` to `[B,T,d_h]`. In `mask`, True may attend."""
        check_tokens("x", x, self.d_model, self.w_q)
        return attention(self.w_q(x), self.w_k(x), self.w_v(x), mask=mask)
