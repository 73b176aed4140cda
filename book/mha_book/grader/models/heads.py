"""The steps of a layer around the attention itself, each with its mistakes."""

import math

import numpy as np

from mha_book.grader.cases import Array
from mha_book.grader.models import attention
from mha_book.grader.switches import Bugs, variants

# Only a function that is handed its weights can use them wrongly. "k=q" makes the
# keys with w_q, and "k=" makes them with no projection.
PROJECT = (
    *variants("projection_transposed", "qkvo", "o", "qkv"),
    *variants("projection_missing", "k=q", "q=k", "kv=q", "q=", "k=", "v=", "qkv="),
    *variants("projection_missing", "o=v", "o=q", "o=k", "v=o"),
)
# In a layer, these two are a projection that is used twice.
OPERANDS = tuple(s for s in attention.OPERANDS if not s.endswith((":qq", ":kk")))
SPLIT = (
    "split_without_transpose:qkv",
    "attends_across_heads:merged",
    "heads_not_split:d_model",
    *variants("split_without_transpose", "q", "k", "v", "kv"),
    "attends_across_heads:scrambled",
    "attends_across_batch",
    "heads_not_split:d_h",
    *variants("head_sizes_swapped", "", "rescaled"),
    *variants("heads_interleaved", "split", "both"),
    "split_wrong_order",
    *variants("head_slices_overlap", "h", "0"),
)
# A variant is the order into which the axes of [B,H,T,d_h] are put.
MERGE = (
    "merge_without_transpose",
    *variants("merge_wrong_order", "0132", "0231", "0312", "0321", "1023", "2013"),
    *variants("heads_averaged", "mean", "sum"),
)
OUTPUT = (
    "no_output_projection",
    "residual_added",
    "output_projected_twice",
    *variants("activation_added", "before", "after"),
)
GROUPS = (
    *variants("heads_tiled", "kv", "k", "v"),
    *variants("one_kv_head", "first", "mean"),
)


def project(bugs: Bugs, name: str, x: Array, weights: dict[str, Array]) -> Array:
    """`x @ w` for the projection `name`: "q", "k", "v" or "o"."""
    affected, _, instead = bugs.get("projection_missing", "").partition("=")
    if name in affected and not instead:
        return x
    w = weights[f"w_{instead if name in affected else name}"]
    return x @ (w.T if name in bugs.get("projection_transposed", "") else w)


def split(bugs: Bugs, name: str, features: Array, d_h: int) -> Array:
    """[B,T,H·d_h] to [B,H,T,d_h]."""
    B, T, D = features.shape
    H = D // d_h
    if how := bugs.get("heads_not_split"):
        keeps_scale = how == "d_h" and name == "q"
        return features[:, None] * (math.sqrt(H) if keeps_scale else 1)
    if name in bugs.get("split_without_transpose", ""):
        return features.reshape(B, H, T, d_h)
    if start := bugs.get("head_slices_overlap"):
        starts = np.arange(H)[:, None] * (start == "h")
        return features[..., starts + np.arange(d_h)].swapaxes(1, 2)
    if "split_wrong_order" in bugs:
        return features.reshape(B, T, H, d_h).transpose(0, 2, 3, 1)
    if "heads_interleaved" in bugs:
        return features.reshape(B, T, d_h, H).transpose(0, 3, 1, 2)
    if "head_sizes_swapped" in bugs:
        if name == "q" and not bugs["head_sizes_swapped"]:  # still divided by √d_h
            features = features * math.sqrt(H / d_h)
        H, d_h = d_h, H
    return features.reshape(B, T, H, d_h).swapaxes(1, 2)


def per_query_head(bugs: Bugs, name: str, x: Array, H: int) -> Array:
    """Keys or values, from [B,H_kv,S,d_h] to [B,H,S,d_h]."""
    if how := bugs.get("one_kv_head"):
        x = x[:, :1] if how == "first" else x.mean(axis=1, keepdims=True)
    if name in bugs.get("heads_tiled", ""):
        return np.tile(x, (1, H // x.shape[1], 1, 1))
    return x.repeat(H // x.shape[1], axis=1)


def attend(bugs: Bugs, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    across = 1 if "attends_across_heads" in bugs else 2
    across = 0 if "attends_across_batch" in bugs else across
    q, k, v = (part.swapaxes(across, 2) for part in (q, k, v))
    return attention.attend(bugs, q, k, v, mask).swapaxes(across, 2)


def merge(bugs: Bugs, heads: Array, x: Array, weights: dict[str, Array]) -> Array:
    """[B,H,T,d_h] to the layer's output."""
    B = len(x)
    if how := bugs.get("heads_averaged"):
        heads = 0 * heads + getattr(heads, how)(axis=1, keepdims=True)
    order = "0231" if bugs.get("heads_interleaved") == "both" else "0213"
    scrambled = bugs.get("attends_across_heads") == "scrambled"
    if scrambled or "merge_without_transpose" in bugs:
        order = "0123"
    out = heads.transpose(*map(int, bugs.get("merge_wrong_order", order)))
    out = out.reshape(B, -1, x.shape[-1])
    if bugs.get("activation_added") == "before":
        out = np.maximum(out, 0)
    for _ in range(
        ("no_output_projection" not in bugs) + ("output_projected_twice" in bugs)
    ):
        out = project(bugs, "o", out, weights)
    if bugs.get("activation_added") == "after":
        out = np.maximum(out, 0)
    return out + x if "residual_added" in bugs else out


def self_attention(
    bugs: Bugs, x: Array, H: int, mask: Array | None, w: dict[str, Array]
) -> Array:
    """All of those steps, from x to the layer's output."""
    d_h = x.shape[-1] // H
    q, k, v = (split(bugs, n, project(bugs, n, x, w), d_h) for n in "qkv")
    return merge(bugs, attend(bugs, q, k, v, mask), x, w)
