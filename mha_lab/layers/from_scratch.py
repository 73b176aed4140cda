"""Multi-head attention as you would write it on a whiteboard."""

import math

from torch import Tensor, nn

from mha_lab import _checks
from mha_lab._checks.layer_input import read_whiteboard_call


class MultiHeadAttentionFromScratch(nn.Module):
    """Multi-head self-attention with every step in one `forward`, and no loop.

    Args:
        d_model: The model dimension, of the input and the output.
        num_heads: The number of heads `H`, which must divide `d_model`.
    """

    def __init__(self, d_model: int, num_heads: int) -> None:
        super().__init__()
        self.d_model, self.num_heads = d_model, num_heads
        self.d_h = _checks.head_dim(d_model, num_heads)
        self.w_q = nn.Linear(d_model, d_model, bias=False)
        self.w_k = nn.Linear(d_model, d_model, bias=False)
        self.w_v = nn.Linear(d_model, d_model, bias=False)
        self.w_o = nn.Linear(d_model, d_model, bias=False)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map `[B,T,d_model]` to `[B,T,d_model]`. In `mask`, True may attend."""
        mask = read_whiteboard_call(self, x, mask)  # only checks, and makes it bool
        B, T, _ = x.shape
        H, d_h = self.num_heads, self.d_h

        # Project, split the features into heads, and put the heads beside the batch.
        q = self.w_q(x).view(B, T, H, d_h).transpose(1, 2)  # [B,H,T,d_h]
        k = self.w_k(x).view(B, T, H, d_h).transpose(1, 2)
        v = self.w_v(x).view(B, T, H, d_h).transpose(1, 2)

        # Scale q first: in float16 the unscaled matmul can overflow.
        scores = (q / math.sqrt(d_h)) @ k.transpose(-2, -1)  # [B,H,T,T]
        if mask is not None:
            # A whole row of -inf would give NaN, so a query with no key is left out.
            has_key = mask.any(dim=-1, keepdim=True)
            scores = scores.masked_fill(~mask & has_key, -math.inf)
        weights = scores.softmax(dim=-1)
        if mask is not None:
            weights = weights.masked_fill(~has_key, 0)
        heads = weights @ v  # [B,H,T,d_h]

        # Concatenate each token's heads, and let W_O mix them.
        heads = heads.transpose(1, 2).contiguous()  # [B,T,H,d_h]
        return self.w_o(heads.view(B, T, self.d_model))  # [B,T,d_model]
