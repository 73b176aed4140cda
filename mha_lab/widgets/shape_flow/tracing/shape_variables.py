"""Learn the reader's name for each tensor from the text of their code.

A tensor that the text does not identify gets no name, and the figure shows the
expression that made it instead.
"""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mha_lab.widgets.shape_flow.tracing.shape_site import Site

# `2 - x` arrives as its own operation, but `2 * x` arrives as `x * 2`.
_ORDERED = (ast.Sub, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_REFLECTED = ("__rsub__", "__rdiv__", "__rfloordiv__", "__rmod__", "__rpow__")

Pairs = list[tuple[ast.expr, Any]]  # an expression, and the value that it had


class Variables:
    """Remembers what tensors were called, as parameters, results and operands."""

    def __init__(self, target: Callable[..., Any], inputs: Sequence[Any]) -> None:
        # tensor → its latest name, and the call that it was assigned from, if any
        self._known = WeakIdKeyDictionary()
        function = target.forward if isinstance(target, nn.Module) else target
        with suppress(TypeError, ValueError):  # a built-in, or a call that will fail
            for name, x in inspect.signature(function).bind(*inputs).arguments.items():
                if isinstance(x, Tensor):
                    self._known.setdefault(x, (name, None))

    def of_operands(
        self,
        site: Site,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        operands: list[Tensor],
    ) -> dict[int, str]:
        """The variable that holds each operand of `func`, by its id."""
        known = {id(x): self._known[x] for x in operands if x in self._known}
        if site.source is None or site.source.node is None:
            return {i: v for i, (v, _) in known.items() if site.in_readers_code}

        # A name from earlier counts if this expression uses it too. The exception
        # is `x = layer(x)`, where the layer's partial results are not x yet.
        written = set(map(_variable, ast.walk(site.source.node)))
        names = {
            i: variable
            for i, (variable, call) in known.items()
            if variable in written and (site.is_direct or call != site.source.call)
        }
        for node, x in _unpacked(_pairs(site, site.source.node, func, args, kwargs)):
            if isinstance(x, Tensor) and (variable := _variable(node)):
                names[id(x)] = variable
                self._known[x] = variable, None
        return names

    def note_results(self, site: Site, outputs: list[Tensor]) -> None:
        if site.source and len(site.source.targets) == len(outputs):
            for node, x in zip(site.source.targets, outputs, strict=True):
                if variable := _variable(node):
                    self._known[x] = variable, site.source.call


def _pairs(
    site: Site, node: ast.AST, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Pairs:
    """Match an expression's parts with their values, where that is certain."""
    if not site.is_direct:
        return _zip(node.args, site.layer_args) if isinstance(node, ast.Call) else []
    name = getattr(func, "__name__", "")
    match node:
        case ast.Call(func=ast.Attribute(attr=called) | ast.Name(id=called)):
            if called != name:  # a wrapper, which may pass on anything
                return []
            parts = node.args
            if isinstance(node.func, ast.Attribute) and _is_method(func, node.func):
                parts = [node.func.value, *parts]
            named = [(k.value, kwargs[k.arg]) for k in node.keywords if k.arg in kwargs]
            return _zip(parts, args) + named
        case ast.Attribute() | ast.Subscript() | ast.UnaryOp():
            return _zip(_parts(node), args)
        case ast.BinOp() | ast.AugAssign() | ast.Compare(ops=[_]):
            sides = _parts(node)
            if name in _REFLECTED:
                return _zip(sides[::-1], args)
            if (
                all(isinstance(x, Tensor) for x in args)
                or isinstance(node, ast.AugAssign)
                or (isinstance(node, ast.BinOp) and isinstance(node.op, _ORDERED))
            ):
                return _zip(sides, args)
            unknown = [side for side in sides if not isinstance(side, ast.Constant)]
            return _zip(unknown, args) if len(unknown) == 1 else []
    return []


def _is_method(func: Any, written: ast.Attribute) -> bool:
    """Whether this is `x.view(...)`, and not `torch.cat(...)` or `Tensor.view(...)`."""
    on_the_class = ast.unparse(written.value).endswith("Tensor")
    return getattr(Tensor, written.attr, None) is func and not on_the_class


def _parts(node: ast.AST) -> list[ast.expr]:
    """The expressions directly inside this one, from left to right."""
    return [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]


def _zip(nodes: Sequence[ast.expr], values: Sequence[Any]) -> Pairs:
    """Pair by position, up to a `*rest`, which stands for any number of values."""
    starred = (i for i, node in enumerate(nodes) if isinstance(node, ast.Starred))
    return list(zip(nodes[: next(starred, None)], values, strict=False))


def _unpacked(pairs: Pairs) -> Iterator[tuple[ast.expr, Any]]:
    """Open lists that are written out, as in `torch.cat([a, b])`."""
    for node, value in pairs:
        if isinstance(node, ast.List | ast.Tuple) and isinstance(value, list | tuple):
            yield from _unpacked(_zip(node.elts, value))
        else:
            yield node, value


def _variable(node: ast.AST) -> str | None:
    """`x` for `x` or `self.x`, and None for anything computed."""
    match node:
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return None
