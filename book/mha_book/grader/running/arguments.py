"""Work out how to call a solution, from the names of its parameters.

Public implementations agree on the mathematics and on little else: `n_embd` or
`d_model`, a config object or arguments, `x` or `query, key, value`.
"""

import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from mha_book.grader.running.sandbox import is_a

# What a parameter is for: the first role whose pattern fits its whole name.
_ROLES = {
    "config": r".*(config|cfg|conf)|args|h?params|opts?",
    "dropout": r".*drop.*|p",
    "bias": r"(.*_)?bias",
    "causal": r"(is_)?causal",
    "batch_first": r"batch_first",
    "num_kv_heads": r".*(kv|key_value).*heads?|[hn]_?kv|n.*_groups",
    "d_h": r"d_?[hkv]|(d|dim|size)_(per_)?head|head_(dim|size)",
    "num_heads": r"h|.*heads?(_num|_count)?",
    "capacity": r"(block|context)_size|n_(ctx|positions)|.*_len(gth)?|max.*",
    "base": r"(rope_)?(base|theta)",
    "layer": r"layer_(idx?|index)|(n|num)_layers?",
    "absent": r"device|dtype|(use_)?flash|(need|return|output)_.*",
    "d_model": r"[cd]|d_(in|out)|.*(dim|model|emb|hidden|size|width|feature|channel).*",
}
# The names that an exercise's last argument goes by, likeliest first.
_OPTIONS = {
    "mask": ("mask", r"(?!.*(key|pad)).*mask.*", ".*mask.*", "valid_lens?"),
    "key_mask": ("key_mask", r".*(key|pad|context).*mask", ".*mask.*", "valid_lens?"),
    "cache": ("cache", r"(?!use_).*(cache|past).*"),
    "block_size": ("block_size",),
    "window": ("window(_size)?",),
}


class CannotCall(Exception):
    """The signature is not one that the grader can use. The code may be right."""


def bind(function: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    """`function`, taking the arguments `names` by position however it wants them.

    The last may be keyword-only, or follow other optional arguments.
    """
    signature = signature_of(function)
    parameters = named_parameters(signature)
    keyword = option_named(names[-1], parameters)
    extras = {
        p.name: -1 if p.name in ("dim", "axis") else None
        for p in parameters[len(names) - bool(keyword) :]
        if is_required(p)
        and (p.name in ("dim", "axis") or role_of(p.name) == "dropout")
    }

    def call(*args: Any) -> Any:
        kwargs = dict(extras)
        if keyword:
            args, kwargs[keyword] = args[:-1], args[-1]
        elif args[-1] is None and accepts(signature, args[:-1], kwargs):
            args = args[:-1]
        try:
            return function(*args, **kwargs)
        except TypeError:
            if accepts(signature, args, kwargs):
                raise
            raise cannot_call(signature, names) from None

    return call


def signature_of(function: Any) -> inspect.Signature:
    try:
        module = is_a(function, "Module")
        return inspect.signature(function.forward if module else function)
    except (TypeError, ValueError):  # a built-in function
        return inspect.Signature([Parameter("args", Parameter.VAR_POSITIONAL)])


def role_of(name: str) -> str | None:
    fitting = (
        r for r, pattern in _ROLES.items() if re.fullmatch(pattern, name.lower())
    )
    return next(fitting, None)


def option_named(name: str, parameters: list[Parameter]) -> str | None:
    for pattern in _OPTIONS.get(name, ()):
        for p in parameters:
            if p.kind is not p.POSITIONAL_ONLY and re.fullmatch(pattern, p.name):
                return p.name
    return None


def named_parameters(signature: inspect.Signature) -> list[Parameter]:
    packed = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return [p for p in signature.parameters.values() if p.kind not in packed]


def is_required(p: Parameter) -> bool:
    return p.default is p.empty


def accepts(signature: inspect.Signature, args: Any, kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def cannot_call(signature: inspect.Signature, names: tuple[str, ...]) -> CannotCall:
    return CannotCall(
        f"Your code takes ({', '.join(signature.parameters)}), and the grader has "
        f"({', '.join(names)}) to give it."
    )
