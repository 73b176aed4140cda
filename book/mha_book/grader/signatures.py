"""Work out how to call a solution, from the names of its parameters.

Public implementations agree on the mathematics and on little else: `n_embd` or
`d_model`, a config object or arguments, `x` or `query, key, value`.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from mha_book.grader.sandbox import is_a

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
# For a parameter that must be given and does not change the mathematics.
_HARMLESS = {
    "dropout": 0.0,
    "bias": False,
    "capacity": 64,
    "base": 10_000.0,
    "layer": 1,
    "absent": None,
}
_SOURCE = r"(.*_)?(k|v|kv|keys?|values?)(_(x|in|input|states))?|context|memory|enc.*"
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
    parameters = _named(signature)
    keyword = _option(names[-1], parameters)
    extras = {
        p.name: -1 if p.name in ("dim", "axis") else None
        for p in parameters[len(names) - bool(keyword) :]
        if _required(p) and (p.name in ("dim", "axis") or _role(p.name) == "dropout")
    }

    def call(*args: Any) -> Any:
        kwargs = dict(extras)
        if keyword:
            args, kwargs[keyword] = args[:-1], args[-1]
        elif args[-1] is None and _accepts(signature, args[:-1], kwargs):
            args = args[:-1]
        try:
            return function(*args, **kwargs)
        except TypeError:
            if _accepts(signature, args, kwargs):
                raise
            raise _cannot_call(signature, names) from None

    return call


@dataclass
class Constructor:
    """The arguments with which to build a layer."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    guessed: bool = False  # some of them are not the exercise's own
    doubtful: bool = False  # the names suggest that they mean something else


def constructor(make: Any, sizes: dict[str, int], causal: bool) -> Constructor:
    signature = signature_of(make)
    parameters = _named(signature)
    roles = {p.name: _role(p.name) for p in parameters}
    if "d_model" not in roles.values() and parameters[:1] and "h" in roles:
        roles["h"] = None if parameters[0].name == "h" else "num_heads"  # or hidden?
    D, H = sizes["d_model"], sizes["num_heads"]
    # These are set even where they have a default.
    implied = {"d_h": D // H, "batch_first": True} | (
        {"causal": True} if causal else {}
    )
    known = _HARMLESS | {"causal": False, "num_kv_heads": H} | implied | sizes

    kwargs: dict[str, Any] = {}
    unplaced = dict(sizes)
    required = [p.name for p in parameters if _required(p)]
    for p in parameters:
        role = roles[p.name]
        alone = len(parameters) == 1 and role is None
        if _required(p) and (role == "config" or alone):
            kwargs[p.name], unplaced = _Config(known), {}
        elif role == "d_h" and p.default is None:
            continue  # it works that out itself
        elif role in unplaced or role in implied or (_required(p) and role in known):
            kwargs[p.name] = known[role]
            unplaced.pop(role, None)
    for p in parameters:
        if roles[p.name] is None and p.name not in kwargs and unplaced:
            kwargs[p.name] = unplaced.pop(next(iter(unplaced)))

    if not unplaced and _accepts(signature, (), kwargs):
        plain = all(roles[name] in (None, *sizes) for name in kwargs)
        plain &= len(kwargs) == len(sizes) >= len(required)
        return Constructor((), kwargs, guessed=not plain)
    if _accepts(signature, tuple(sizes.values()), {}):
        odd = any(roles.values())
        return Constructor(tuple(sizes.values()), {}, guessed=odd, doubtful=odd)
    raise _cannot_call(signature, tuple(sizes))


class _Config:
    """A config object, or dict, with every field whose role is known."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._fields = values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (role := _role(name)) not in self._fields:
            raise AttributeError(f"the grader's config has no field {name!r}")
        return self._fields[role]

    __getitem__ = __getattr__

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)


class Forward:
    """A layer's forward pass, which takes the exercise's `names` by keyword."""

    def __init__(self, layer: Any, names: tuple[str, ...], causal: bool) -> None:
        self.function = layer if callable(layer) else layer.forward
        self.signature, self.names = signature_of(self.function), names
        parameters = _named(self.signature)
        self.option = _option(names[-1], parameters[1:]) if len(names) > 1 else None
        self.inputs = {p.name: "x" for p in parameters[:1]}  # by parameter
        if self.option:
            self.inputs[self.option] = names[-1]
        self.constants: dict[str, Any] = {}
        source = "context" if "context" in names else "x"
        for p in parameters[1:]:
            role = _role(p.name)
            left = [name for name in names if name not in self.inputs.values()]
            if p.name in self.inputs:
                continue
            if re.fullmatch(_SOURCE, p.name.lower()):
                if _required(p) or source == "context":
                    self.inputs[p.name] = source
            elif role == "causal" and (causal or _required(p)):
                self.constants[p.name] = causal
            elif left and role not in ("dropout", "absent") and _is_input(p):
                self.inputs[p.name] = left[0]
            elif _required(p) and (role in _HARMLESS or "mask" in p.name):
                self.constants[p.name] = None
        # Does it take the query, key and value apart, as most libraries do?
        self.foreign = len(self.inputs) > len(set(self.inputs.values()))

    def __call__(self, **given: Any) -> Any:
        values = {p: given.get(name) for p, name in self.inputs.items()}
        rest = [given.get(n) for n in self.names if n not in self.inputs.values()]
        while rest and rest[-1] is None:
            rest.pop()
        for p in self.signature.parameters.values():
            if p.kind is p.VAR_POSITIONAL:
                values[p.name], rest = tuple(rest), []
        values |= self.constants
        if rest or any(_required(p) and p.name not in values for p in self._parameters):
            raise _cannot_call(self.signature, self.names)
        bound = inspect.BoundArguments(self.signature, values)
        return self.function(*bound.args, **bound.kwargs)

    @property
    def _parameters(self) -> list[Parameter]:
        return _named(self.signature)


def signature_of(function: Any) -> inspect.Signature:
    try:
        module = is_a(function, "Module")
        return inspect.signature(function.forward if module else function)
    except (TypeError, ValueError):  # a built-in function
        return inspect.Signature([Parameter("args", Parameter.VAR_POSITIONAL)])


def _role(name: str) -> str | None:
    fitting = (
        r for r, pattern in _ROLES.items() if re.fullmatch(pattern, name.lower())
    )
    return next(fitting, None)


def _option(name: str, parameters: list[Parameter]) -> str | None:
    for pattern in _OPTIONS.get(name, ()):
        for p in parameters:
            if p.kind is not p.POSITIONAL_ONLY and re.fullmatch(pattern, p.name):
                return p.name
    return None


def _named(signature: inspect.Signature) -> list[Parameter]:
    packed = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return [p for p in signature.parameters.values() if p.kind not in packed]


def _required(p: Parameter) -> bool:
    return p.default is p.empty


def _is_input(p: Parameter) -> bool:
    return _required(p) or p.default is None


def _accepts(signature: inspect.Signature, args: Any, kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _cannot_call(signature: inspect.Signature, names: tuple[str, ...]) -> CannotCall:
    return CannotCall(
        f"Your code takes ({', '.join(signature.parameters)}), and the grader has "
        f"({', '.join(names)}) to give it."
    )
