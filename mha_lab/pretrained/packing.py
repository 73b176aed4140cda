"""Keep apart the texts that are packed into one row.

A hook on the model finds where each text starts, and sends that with the other keyword
arguments to `adapter.attend` in every layer. Where that is not enough, it refuses.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mha_lab._torch import tracing
from mha_lab.pretrained import adapter, inputs
from mha_lab.pretrained.inputs import ArgsAndKwargs, Arguments
from mha_lab.pretrained.refusals import refuse_if

# What DataCollatorWithFlattening can return besides tokens, labels and positions.
BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
MARK = "mha_lab_packed"  # an attribute of a cache: whether a row holds several texts


def keep_texts_apart(model: Any, stack: Any) -> None:
    """Add the hooks to `stack`, the part of `model` that reads text."""
    # RoBERTa and its kin number a text's tokens from just after the padding's id.
    after_padding = (getattr(stack.config, "pad_token_id", None) or 0) + 1
    for first in () if model.config.is_encoder_decoder else (0, after_padding):
        hook = partial(_separate, first=first, ours=True, theirs=True)
        with stack.register_forward_pre_hook(hook, with_kwargs=True):
            ours = _stay_apart(model, stack, first, adapter.PREFIX + "naive")
            theirs = _stay_apart(model, stack, first, "eager")
        if ours or theirs:
            hook = partial(_separate, first=first, ours=ours, theirs=theirs)
            stack.register_forward_pre_hook(hook, with_kwargs=True)
            stack.register_forward_hook(_mark_cache, with_kwargs=True)
            if type(model.base_model.config) is not type(stack.config):
                model.base_model.register_forward_pre_hook(_note_mask, with_kwargs=True)
            return
    for part in {model, stack}:  # the model may not pass all its arguments down
        part.register_forward_pre_hook(_refuse_packing, with_kwargs=True)


@torch.enable_grad()
def _stay_apart(model: Any, stack: nn.Module, first: int, implementation: str) -> bool:
    """Try it: does a text that is packed behind another give what it gives alone?

    It does not if anything but attention mixes tokens, as a recurrence or a convolution
    does, or if the model drops our arguments on their way to attention. A weak leak
    could pass for rounding, so the gradient to the other text must also be exactly 0.
    """

    def last_three(ids: Tensor, **bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Their outputs, and how much the tokens before them matter."""
        nudge, outputs = torch.zeros(1, ids.shape[1], 1, requires_grad=True), []
        embedding = model.get_input_embeddings()
        with (
            embedding.register_forward_hook(lambda _, __, x: x + nudge * x.flip(-1)),
            stack.register_forward_hook(lambda _, __, x: outputs.append(x[0][0, -3:])),
        ):
            model(input_ids=ids, use_cache=False, **bounds)
        (gradient,) = torch.autograd.grad(outputs[0][:, 0].sum(), nudge)
        return outputs[0].detach(), gradient[0, :-3]

    ids = torch.arange(4, 11)[None]
    forms = [{"position_ids": first + torch.tensor([[0, 1, 2, 3, 0, 1, 2]])}]
    if implementation != "eager":
        forms.append({"cu_seq_lens_q": torch.tensor([0, 4, 7])})
    with adapter.running_on(model, implementation):
        try:
            alone, _ = last_three(ids[:, 4:])
            packed = [last_three(ids, **form) for form in forms]
        except Exception:  # it cannot take such a row, and says so in its own way
            return False
    return all(
        (out - alone).norm() <= 1e-3 * alone.norm() and not leak.any()
        for out, leak in packed
    )


def _separate(
    stack: Any, args: Any, kwargs: Arguments, *, first: int, ours: bool, theirs: bool
) -> ArgsAndKwargs | None:
    """Turn restarting positions, or the collator's offsets, into `text_starts`.

    `first` is the position of a text's first token. `ours` and `theirs` say whether
    texts stayed apart in `_stay_apart`, by this hook and by transformers' own mask.
    """
    given = inputs.by_name(stack, args, kwargs)
    if inputs.tokens_in(given) is None:
        return None  # the model has an error for that
    mask = given.pop("callers_mask", given.get("attention_mask"))
    positions = given.get("position_ids")
    own_mask = _find_4d(mask)  # which says who sees whom, whatever the positions are
    if own_mask is None:
        _refuse_packed_cache(given)
    else:
        _refuse_packed_static_prompt(given, own_mask)
    found = inputs.find_texts(given, mask, positions if own_mask is None else None)
    if found is None:
        return (), given
    starts, packed = found

    on_ours = stack.config._attn_implementation.startswith(adapter.PREFIX)
    if not (ours and on_ours):
        if not (
            theirs and mask is None and _transformers_separates(stack.config, given)
        ):
            refuse_if(packed, "not_ours" if ours else "dropped", given)
    elif obstacle := _obstacle(stack.config, given, T=starts.shape[1]):
        refuse_if(packed, obstacle, given)
    else:
        if given.get("attention_mask") is None:
            # Without one, transformers would look for texts too, and build a T×T mask.
            given["attention_mask"] = torch.ones_like(starts)
        if not tracing.has_values(packed) or packed:
            given["text_starts"] = starts
            if positions is None:
                given["position_ids"] = first + adapter.index_in_text(starts)
    if first and positions is not None:
        refuse_if(packed & (starts & (positions < first)).any(), "low_start", given)
    return (), _without_bounds(given)


def _note_mask(wrapper: nn.Module, args: Any, kwargs: Arguments) -> ArgsAndKwargs:
    """A vision model makes 4-D masks for its stack, which would pass for a caller's."""
    mask = inputs.by_name(wrapper, args, kwargs).get("attention_mask")
    return args, kwargs | {"callers_mask": mask}


def _obstacle(config: Any, given: Arguments, T: int) -> str | None:
    """Why this call cannot keep texts apart, though the model can."""
    cache = inputs.cache_in(given)
    if cache is not None and (cache.is_compileable or cache.get_seq_length() > 0):
        return "busy_cache"
    if given.get("encoder_hidden_states") is not None:
        return "encoder"
    # Llama 4 reads slots instead of positions, but too far in for `_stay_apart` to see.
    if getattr(config, "attn_temperature_tuning", False) and T >= config.floor_scale:
        return "too_long"
    return None


def _transformers_separates(config: Any, given: Arguments) -> bool:
    """Its own attention heeds restarting positions only with no mask and no cache."""
    use_cache = given.get("use_cache")
    if use_cache is None:
        use_cache = getattr(config, "use_cache", False)
    others = ("encoder_hidden_states", *BOUNDS)
    return (
        not use_cache
        and inputs.cache_in(given) is None
        and all(given.get(name) is None for name in others)
        and not getattr(config, "attention_chunk_size", None)
    )


def _mark_cache(stack: nn.Module, args: Any, kwargs: Arguments, output: Any) -> None:
    starts = kwargs.get("text_starts")
    if starts is not None and (cache := inputs.cache_in(output)) is not None:
        setattr(cache, MARK, (starts.sum(dim=1) > 1).any())


def _refuse_packed_cache(given: Arguments) -> None:
    cache = inputs.cache_in(given)
    if cache is None or getattr(cache, MARK, None) is None:
        return
    if cache.get_seq_length() == 0:  # it has been emptied since
        setattr(cache, MARK, None)
    else:
        refuse_if(getattr(cache, MARK), "packed_cache", given)


def _refuse_packed_static_prompt(given: Arguments, mask: Tensor) -> None:
    """With a static cache, a 4-D mask may be generate()'s, which ignores packing."""
    cache, tokens = inputs.cache_in(given), inputs.tokens_in(given)
    if cache is None or tokens is None or not cache.is_compileable:
        return
    if (T := tokens.shape[1]) == 1 or mask.shape[2] != T:
        return
    allowed = adapter.allowed_by(mask)[:, 0, :, :T]  # [B,T,T], if nothing is cached
    real, sees_previous = allowed.diagonal(0, 1, 2), allowed.diagonal(-1, 1, 2)
    if found := inputs.find_texts(given, real, given.get("position_ids")):
        leaks = (found[0][:, 1:] & sees_previous).any()
        refuse_if(leaks & (cache.get_seq_length() == 0), "busy_cache", given)


def _refuse_packing(model: Any, args: Any, kwargs: Arguments) -> ArgsAndKwargs | None:
    """The hook for a model that failed `_stay_apart`."""
    given = inputs.by_name(model, args, kwargs)
    if inputs.tokens_in(given) is None:
        return None
    mask = given.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == mask.shape[3]:
        allowed = adapter.allowed_by(mask)
        real = allowed.diagonal(0, 2, 3)  # [B,1,T]
        cut = ~allowed.diagonal(-1, 2, 3)  # a token does not see the one before it
        refuse_if((real[..., 1:] & real[..., :-1] & cut).any(), "mixing", given)
    if (found := inputs.find_texts(given, mask, given.get("position_ids"))) is not None:
        refuse_if(found[1], "mixing", given)
    return (), _without_bounds(given)


def _find_4d(mask: Any) -> Tensor | None:
    parts = mask.values() if isinstance(mask, dict) else [mask]  # by type of layer
    found = [part for part in parts if isinstance(part, Tensor) and part.ndim == 4]
    return found[0] if found else None


def _without_bounds(given: Arguments) -> Arguments:
    return {name: x for name, x in given.items() if name not in BOUNDS}
