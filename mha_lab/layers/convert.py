"""Weight surgery behind `MultiHeadAttention.from_torch` and `.to_gqa`."""

import copy

import torch
from einops import rearrange
from torch import Tensor, nn


def state_from_torch(module: nn.MultiheadAttention) -> dict[str, Tensor]:
    """Copy PyTorch's layer into a state_dict with our names."""
    if not isinstance(module, nn.MultiheadAttention):
        raise TypeError(
            f"Expected an nn.MultiheadAttention, got {type(module).__name__}. "
            "For a Transformer layer, pass its .self_attn."
        )
    unmatched = {
        "kdim": module.kdim != module.embed_dim,
        "vdim": module.vdim != module.embed_dim,
        "add_bias_kv": module.bias_k is not None,
        "add_zero_attn": module.add_zero_attn,
    }
    if used := [name for name, is_used in unmatched.items() if is_used]:
        raise ValueError(
            f"This module uses {', '.join(used)}, which MultiHeadAttention cannot "
            "match. Build it without, or keep PyTorch's layer."
        )
    if type(module).forward is not nn.MultiheadAttention.forward:
        _check_subclass(module)
    if not module.batch_first:
        raise ValueError(
            "This module takes [T,B,d_model] (batch_first=False), but its copy would "
            "take [B,T,d_model]. Set module.batch_first = True, which changes no "
            "weight, and give both layers x.transpose(0, 1)."
        )

    # Each in_proj stacks Q above K above V.
    parts = {"weight": (*module.in_proj_weight.chunk(3), module.out_proj.weight)}
    in_bias, out_bias = module.in_proj_bias, module.out_proj.bias
    if in_bias is not None or out_bias is not None:
        zeros = module.in_proj_weight.new_zeros(module.embed_dim)
        qkv = (zeros,) * 3 if in_bias is None else in_bias.chunk(3)
        parts["bias"] = (*qkv, zeros if out_bias is None else out_bias)
    return {
        f"w_{name}.{kind}": part.detach().clone()
        for kind, four in parts.items()
        for name, part in zip("qkvo", four, strict=True)
    }


@torch.no_grad()
def _check_subclass(module: nn.MultiheadAttention) -> None:
    """A forward of its own may never use the weights that we copy, so try it."""
    name = f"{type(module).__module__}.{type(module).__name__}"
    x = torch.randn(3, 3, module.embed_dim, generator=torch.Generator(), device="cpu")
    try:
        trial = copy.deepcopy(module).eval()  # so that the caller's stays untouched
        x = x.to(trial.in_proj_weight)
        stock, _ = nn.MultiheadAttention.forward(trial, x, x, x)
        own = trial(x, x, x)
        own = own if isinstance(own, Tensor) else own[0]
        same = bool((own - stock).norm() <= 0.01 * stock.norm())
    except Exception as error:  # its forward is the user's code
        raise ValueError(
            f"{name} has a forward of its own, which failed on (x, x, x) with "
            f"{error!r}, so a copy might compute something else. To copy only its "
            "weights, load its state_dict into a plain nn.MultiheadAttention, and "
            "pass that."
        ) from error
    if not same:
        raise ValueError(
            f"{name} has a forward of its own, whose output differs from "
            "nn.MultiheadAttention's on the same weights, so a copy would be wrong. "
            "Pass the plain nn.MultiheadAttention that it was made from, or keep it."
        )


def pool_heads(linear: nn.Linear, H_kv: int, d_h: int, method: str) -> nn.Linear:
    """Shrink a key or value projection to `H_kv` heads."""
    if method not in ("mean", "first", "random"):
        raise ValueError(f'method must be "mean", "first" or "random", got {method!r}.')
    weight, has_bias = linear.weight, linear.bias is not None
    pooled = nn.Linear(linear.in_features, H_kv * d_h, has_bias, "meta", weight.dtype)
    pooled.to_empty(device=weight.device).requires_grad_(weight.requires_grad)
    if method == "random":
        pooled.reset_parameters()
        return pooled
    with torch.no_grad():
        for name, new in pooled.named_parameters():
            # Neighbours share a head, as `h // group size` in attention() expects.
            pattern = "(H_kv group d_h) ... -> group (H_kv d_h) ..."
            heads = rearrange(getattr(linear, name), pattern, H_kv=H_kv, d_h=d_h)
            new.copy_(heads.mean(dim=0) if method == "mean" else heads[0])
    return pooled
