"""Work out how to build a reader's class and call it, from its parameters' names."""

import inspect
import re
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from mha_book.grader.running.arguments import (
    accepts,
    cannot_call,
    is_required,
    named_parameters,
    option_named,
    role_of,
    signature_of,
)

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


@dataclass
class Constructor:
    """The arguments with which to build a layer."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    guessed: bool = False  # some of them are not the exercise's own
    doubtful: bool = False  # the names suggest that they mean something else


def constructor(make: Any, sizes: dict[str, int], causal: bool) -> Constructor:
    signature = signature_of(make)
    parameters = named_parameters(signature)
    roles = {p.name: role_of(p.name) for p in parameters}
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
    required = [p.name for p in parameters if is_required(p)]
    for p in parameters:
        role = roles[p.name]
        alone = len(parameters) == 1 and role is None
        if is_required(p) and (role == "config" or alone):
            kwargs[p.name], unplaced = _Config(known), {}
        elif role == "d_h" and p.default is None:
            continue  # it works that out itself
        elif role in unplaced or role in implied or (is_required(p) and role in known):
            kwargs[p.name] = known[role]
            unplaced.pop(role, None)
    for p in parameters:
        if roles[p.name] is None and p.name not in kwargs and unplaced:
            kwargs[p.name] = unplaced.pop(next(iter(unplaced)))

    if not unplaced and accepts(signature, (), kwargs):
        plain = all(roles[name] in (None, *sizes) for name in kwargs)
        plain &= len(kwargs) == len(sizes) >= len(required)
        return Constructor((), kwargs, guessed=not plain)
    if accepts(signature, tuple(sizes.values()), {}):
        odd = any(roles.values())
        return Constructor(tuple(sizes.values()), {}, guessed=odd, doubtful=odd)
    raise cannot_call(signature, tuple(sizes))


class _Config:
    """A config object, or dict, with every field whose role is known."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._fields = values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (role := role_of(name)) not in self._fields:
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
        parameters = named_parameters(self.signature)
        self.option = (
            option_named(names[-1], parameters[1:]) if len(names) > 1 else None
        )
        self.inputs = {p.name: "x" for p in parameters[:1]}  # by parameter
        if self.option:
            self.inputs[self.option] = names[-1]
        self.constants: dict[str, Any] = {}
        source = "context" if "context" in names else "x"
        for p in parameters[1:]:
            role = role_of(p.name)
            left = [name for name in names if name not in self.inputs.values()]
            if p.name in self.inputs:
                continue
            if re.fullmatch(_SOURCE, p.name.lower()):
                if is_required(p) or source == "context":
                    self.inputs[p.name] = source
            elif role == "causal" and (causal or is_required(p)):
                self.constants[p.name] = causal
            elif left and role not in ("dropout", "absent") and _is_input(p):
                self.inputs[p.name] = left[0]
            elif is_required(p) and (role in _HARMLESS or "mask" in p.name):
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
        if rest or any(
            is_required(p) and p.name not in values for p in self._parameters
        ):
            raise cannot_call(self.signature, self.names)
        bound = inspect.BoundArguments(self.signature, values)
        return self.function(*bound.args, **bound.kwargs)

    @property
    def _parameters(self) -> list[Parameter]:
        return named_parameters(self.signature)


def _is_input(p: Parameter) -> bool:
    return is_required(p) or p.default is None
