"""Read a call to a model: its tokens, which are padding, and where each text starts."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from mha_lab import _checks
from mha_lab.pretrained import adapter
from mha_lab.pretrained.refusals import REASONS, refuse_if

Arguments = dict[str, Any]
ArgsAndKwargs = tuple[tuple[Any, ...], Arguments]  # what a hook hands on to `forward`


def by_name(module: nn.Module, args: Any, kwargs: Arguments) -> Arguments:
    names = list(inspect.signature(module.forward).parameters)
    return dict(zip(names, args, strict=False)) | kwargs


def tokens_in(given: Arguments) -> Tensor | None:
    """The ids [B,T] or the embeddings [B,T,d_model]."""
    ids = given.get("input_ids")
    return given.get("inputs_embeds") if ids is None else _rows(ids)


def _rows(x: Tensor) -> Tensor:
    """[...,T] → [B,T]. Some models take ids with no batch axis, or with two."""
    return x.reshape(-1, x.shape[-1])


def cache_in(values: Any) -> Cache | None:
    """Found by its type, since its name varies between releases of transformers."""
    values = values.values() if isinstance(values, Mapping) else values
    caches = [x for x in values if isinstance(x, Cache)]
    return caches[0] if caches else None


def slots_of(tokens: Tensor, cache: Cache | None) -> Tensor:
    """Each new token's index [T] in its row, counting cached tokens and padding."""
    seen = 0 if cache is None else cache.get_seq_length()
    return seen + torch.arange(tokens.shape[1], device=tokens.device)


def find_texts(
    given: Arguments, mask: Any, positions: Any
) -> tuple[Tensor, Tensor] | None:
    """Bools [B,T], True at each text's first token, and whether any row has several.

    A text starts at the collator's offsets, where its `seq_idx` changes, and where
    `positions` stop rising. None if the call has none of the three.
    """
    tokens, seq_idx = tokens_in(given), given.get("seq_idx")
    offsets = given.get("cu_seq_lens_q")
    ids = given.get("input_ids")
    if positions is not None and positions.ndim == 3 and getattr(ids, "ndim", 2) == 2:
        # With images these are time, height and width, which need not rise. Only if
        # there are four does one of them, the first, count the tokens.
        positions = positions[0] if positions.shape[0] == 4 else None
    if tokens is None or (positions is None and offsets is None and seq_idx is None):
        return None

    real, count = _real_tokens(tokens, mask, cache_in(given))  # [B,T]
    first = real & (count == 1)
    marks = torch.zeros_like(real)
    if offsets is not None:
        marks = marks | _at_offsets(given, real)
    if seq_idx is not None:
        marks = marks | (seq_idx.diff(prepend=seq_idx[:, :1]) != 0).to(real.device)
    if positions is not None:
        positions = _rows(positions).to(real.device).expand_as(real)
        # Positions on padding are arbitrary. So a token that follows padding, or the
        # cache, is compared with the row's first position instead.
        opening = torch.where(first, positions, 0).amax(dim=1, keepdim=True)  # [B,1]
        before = torch.where(_shifted(real), _shifted(positions), opening)
        marks = marks | (real & (positions <= before))

    # A mark on padding moves to the next real token.
    text = torch.where(real, marks.cumsum(dim=1), 0).cummax(dim=1).values
    later = (text > _shifted(text)) & ~first
    return first | later, later.any()


def _shifted(x: Tensor) -> Tensor:
    """Each token gets the value of the one before it, and the first gets 0."""
    return F.pad(x, (1, 0))[:, :-1]


def _real_tokens(
    tokens: Tensor, mask: Any, cache: Cache | None
) -> tuple[Tensor, Tensor]:
    """Which new tokens [B,T] are not padding, and how many such there are so far."""
    B, T = tokens.shape[:2]
    slots = slots_of(tokens, cache)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        real = mask.to(tokens.device).bool()  # [B,S]
        slots = slots.clamp(max=real.shape[1] - 1)
        return real[:, slots].expand(B, T), real.cumsum(dim=1)[:, slots].expand(B, T)
    # For a static cache generate() makes the masks early, one for each type of layer.
    for part in mask.values() if isinstance(mask, Mapping) else [mask]:
        if isinstance(part, adapter.Rules) and part.key_mask is not None:
            real = part.key_mask[:, -T:]
            return real, real.cumsum(dim=1)
        if isinstance(part, Tensor) and part.ndim == 4:  # padding does not see itself
            allowed = adapter.allowed_by(part)[:, 0].expand(B, T, -1)  # [B,T,S]
            own = slots.clamp(max=allowed.shape[2] - 1).expand(B, T)
            real = allowed.gather(2, own[..., None])[..., 0]
            return real, real.cumsum(dim=1)
    return slots.new_ones(B, T, dtype=torch.bool), (slots + 1).expand(B, T)


def _at_offsets(given: Arguments, real: Tensor) -> Tensor:
    """True [B,T] at each offset. As in FlashAttention, they run through all rows."""
    B, T = real.shape
    offsets = _checks.integers(given["cu_seq_lens_q"], "cu_seq_lens_q").to(real.device)
    of_keys = offsets
    if given.get("cu_seq_lens_k") is not None:
        of_keys = _checks.integers(given["cu_seq_lens_k"], "cu_seq_lens_k").to(offsets)
    if offsets.ndim != 1 or offsets.shape[0] < 2 or offsets.shape != of_keys.shape:
        shapes = f"{list(offsets.shape)} and {list(of_keys.shape)}"
        raise ValueError(f"{REASONS['offsets']} Got the shapes {shapes}.")
    slots = torch.arange(B * T, device=real.device).view(B, T)
    wrong = (offsets[0] != 0) | (offsets.diff() < 0).any() | (offsets[-1] > B * T)
    wrong = wrong | (real & (slots >= offsets[-1])).any()  # only padding may follow
    refuse_if(wrong | (offsets != of_keys).any(), "offsets", given)
    return torch.isin(slots, offsets)
