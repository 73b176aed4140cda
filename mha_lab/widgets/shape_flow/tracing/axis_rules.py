"""Where each PyTorch operation sends its operands' axes.

An operation with no rule here gives axes with no names.
"""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mha_lab.widgets.shape_flow.tracing.axis_names import (
    Axes,
    Axis,
    Factor,
    Hints,
    Namer,
    agree,
    name_of,
    repeated,
    size_of,
    unnamed,
)

RESHAPES = "view reshape flatten unflatten view_as reshape_as ravel"
PERMUTES = "transpose swapaxes swapdims permute movedim moveaxis t T mT mH adjoint"
CASTS = "to type type_as float double half bfloat16 bool int long cpu cuda detach data"
# PyTorch tags most elementwise operations itself. These keep their axes too.
SAME_AXES = (
    f"{CASTS} contiguous softmax log_softmax dropout layer_norm rms_norm batch_norm "
    "group_norm normalize tril triu cumsum cumprod cummax flip roll sort argsort "
    "masked_fill fill zero zeros_like ones_like empty_like full_like rand_like "
    "randn_like expand broadcast_to gelu silu invert and or xor rsub rdiv rpow "
    "floordiv floor_divide divide multiply subtract isneginf isfinite"
)
# These only move numbers, so a result in new storage is a copy.
MOVES = (
    f"{RESHAPES} {CASTS} contiguous clone getitem index_select gather cat concat "
    "concatenate stack repeat tile repeat_interleave flip roll"
)
REDUCTIONS = "sum mean prod amax amin max min argmax argmin all any logsumexp var std"


@dataclass
class Operation:
    """One operation that has run, and what is known about its operands."""

    name: str  # without underscores at either end: add_ and __add__ are both add
    args: Sequence[Any]
    kwargs: dict[str, Any]
    operands: list[Tensor]
    axes: Callable[[Tensor], Axes]  # as they were before the call
    is_weight: Callable[[Tensor], bool]
    hints: Hints
    namer: Namer

    @property
    def first(self) -> Axes:
        return self.axes(self.operands[0])

    def arg(self, position: int, *keywords: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[k] for k in keywords if k in self.kwargs), default)


Shape = tuple[int, ...]
Rule = Callable[[Operation, Shape], Sequence[Axis]]
_RULES: dict[str, Rule] = {}


def result_axes(op: Operation, shape: Shape) -> Axes:
    """The axes of a result of this shape."""
    rule = _RULES.get(op.name, _broadcast if _is_pointwise(op.name) else None)
    if rule is None or not op.operands or not shape:
        return unnamed(shape)
    try:
        axes = tuple(rule(op, shape))
    except Exception:
        # A spelling that the rule does not know must not stop the reader's code.
        return unnamed(shape)
    return axes if tuple(map(size_of, axes)) == shape else unnamed(shape)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@cache
def _is_pointwise(name: str) -> bool:
    aten = getattr(torch.ops.aten, name, None)
    if aten is None or not hasattr(aten, "overloads"):
        return False
    return any(torch.Tag.pointwise in getattr(aten, o).tags for o in aten.overloads())


def _line_up(operands: Sequence[Axes], shape: Sequence[int]) -> list[Axis]:
    """Broadcasting: axes line up from the right."""
    return [
        agree([axes[i] for axes in operands if len(axes) >= -i], shape[i])
        for i in range(-len(shape), 0)
    ]


def _replace(axes: Axes, dim: int, *new: Axis) -> Axes:
    dim %= len(axes)
    return (*axes[:dim], *new, *axes[dim + 1 :])


def _insert(axes: Sequence[Axis], dim: int, new: Axis) -> Axes:
    dim %= len(axes) + 1
    return (*axes[:dim], new, *axes[dim:])


def _dims(dim: int | Sequence[int] | None, ndim: int) -> set[int]:
    dims = range(ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return {d % ndim for d in dims}


@_rule(SAME_AXES + " expand_as")
def _broadcast(op: Operation, shape: Shape) -> Sequence[Axis]:
    # The other operands of these lend only a dtype, or statistics.
    alone = op.name in ("to", "type_as", "batch_norm", "group_norm")
    operands = op.operands[:1] if alone else op.operands
    return _line_up([op.axes(x) for x in operands], shape)


@_rule("setitem copy scatter scatter_add index_put index_copy index_add")
def _written_into(op: Operation, shape: Shape) -> Sequence[Axis]:
    return op.first


@_rule(RESHAPES)
def _reshape(op: Operation, shape: Shape) -> Sequence[Axis]:
    return op.namer.reshape(op.first, shape, op.hints)


@_rule(PERMUTES)
def _permute(op: Operation, shape: Shape) -> Sequence[Axis]:
    # Let PyTorch say where the axes go, on a tensor whose sizes all differ.
    probe = torch.empty([2 + i for i in range(len(shape))], device="meta")
    moved = getattr(probe, op.name)
    if callable(moved):
        kwargs = {k: v for k, v in op.kwargs.items() if k != "input"}
        moved = moved(*op.args[1:], **kwargs)
    return [op.first[size - 2] for size in moved.shape]


@_rule("unsqueeze")
def _unsqueeze(op: Operation, shape: Shape) -> Sequence[Axis]:
    return _insert(op.first, op.arg(1, "dim"), (Factor(1),))


@_rule("squeeze")
def _squeeze(op: Operation, shape: Shape) -> Sequence[Axis]:
    dims = _dims(op.arg(1, "dim"), len(op.first))
    return [a for i, a in enumerate(op.first) if i not in dims or size_of(a) != 1]


@_rule("getitem")
def _index(op: Operation, shape: Shape) -> Sequence[Axis]:
    index = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
    lookups = [i for i in index if isinstance(i, Tensor | list)]
    if lookups and (len(lookups) > 1 or any(isinstance(i, int) for i in index)):
        return unnamed(shape)  # PyTorch may move the indexed axes to the front
    axes: list[Axis] = []
    rest = list(op.first)
    skipped = len(rest) - sum(i is not None and i is not ... for i in index)
    for item in index:
        if item is None:
            axes.append((Factor(1),))
        elif item is ...:
            axes, rest = axes + rest[:skipped], rest[skipped:]
        elif isinstance(item, slice):
            axis = rest.pop(0)
            kept = range(size_of(axis))[item]
            if kept.step == 1:
                axes.append(op.namer.piece(axis, len(kept), kept.start))
            else:
                axes += unnamed([len(kept)])
        else:
            rest.pop(0)
            if isinstance(item, Tensor):
                axes += op.axes(item)
            elif isinstance(item, list):
                axes += unnamed([len(item)])
    return axes + rest


@_rule("select")
def _select(op: Operation, shape: Shape) -> Sequence[Axis]:
    return _replace(op.first, op.arg(1, "dim"))


@_rule("unbind")
def _unbind(op: Operation, shape: Shape) -> Sequence[Axis]:
    return _replace(op.first, op.arg(1, "dim", default=0))


@_rule("narrow")
def _narrow(op: Operation, shape: Shape) -> Sequence[Axis]:
    dim, start = op.arg(1, "dim"), op.arg(2, "start")
    piece = op.namer.piece(op.first[dim], shape[dim], start)
    return _replace(op.first, dim, piece)


@_rule("split chunk tensor_split split_with_sizes")
def _split(op: Operation, shape: Shape) -> Sequence[Axis]:
    dim = op.arg(2, "dim", default=0)
    sections = op.arg(1, "split_size", "split_size_or_sections", "split_sizes")
    axis = op.first[dim]
    if isinstance(sections, list | tuple) and len(set(sections)) > 1:
        return _replace(op.first, dim, (Factor(shape[dim]),))
    return _replace(op.first, dim, op.namer.piece(axis, shape[dim]))


@_rule("cat concat concatenate")
def _cat(op: Operation, shape: Shape) -> Sequence[Axis]:
    dim = op.arg(1, "dim", "axis", default=0)
    operands = [op.axes(x) for x in op.arg(0, "tensors")]
    axes = tuple(_line_up(operands, shape))
    piece, count = operands[0][dim], len(operands)
    if any(other[dim] != piece for other in operands):
        return _replace(axes, dim, (Factor(shape[dim]),))
    outer = op.namer.count_of((piece,), count)
    joined = op.namer.merge(outer + piece) if outer else repeated(piece, count)
    return _replace(axes, dim, joined)


@_rule("stack")
def _stack(op: Operation, shape: Shape) -> Sequence[Axis]:
    dim, tensors = op.arg(1, "dim", default=0), op.arg(0, "tensors")
    axes = _line_up([op.axes(x) for x in tensors], tensors[0].shape)
    outer = op.namer.count_of(tuple(axes), len(tensors))
    if outer is None or outer in axes:
        outer = (Factor(len(tensors)),)
    return _insert(axes, dim, outer)


@_rule("repeat tile repeat_interleave")
def _repeat(op: Operation, shape: Shape) -> Sequence[Axis]:
    if op.name == "repeat_interleave" and op.arg(2, "dim") is None:
        return unnamed(shape)  # it flattens first
    old = unnamed([1] * (len(shape) - len(op.first))) + op.first
    return [
        repeated(axis, size // max(size_of(axis), 1))
        for axis, size in zip(old, shape, strict=True)
    ]


@_rule("pad index_select topk")
def _resize(op: Operation, shape: Shape) -> Sequence[Axis]:
    return _line_up([op.first], shape)


@_rule(REDUCTIONS)
def _reduce(op: Operation, shape: Shape) -> Sequence[Axis]:
    dim = op.arg(1, "dim", "axis")
    if isinstance(dim, Tensor):  # torch.max(a, b)
        return _broadcast(op, shape)
    dims, keep = _dims(dim, len(op.first)), len(shape) == len(op.first)
    return [
        (Factor(1),) if i in dims else axis
        for i, axis in enumerate(op.first)
        if keep or i not in dims
    ]


@_rule("linear")
def _linear(op: Operation, shape: Shape) -> Sequence[Axis]:
    *leading, features = op.axes(op.arg(0, "input"))
    rows = op.axes(op.arg(1, "weight"))[0]
    return *leading, rows if name_of(rows) else op.namer.project(features, shape[-1])


@_rule("embedding")
def _embedding(op: Operation, shape: Shape) -> Sequence[Axis]:
    return *op.first, op.namer.project((Factor(0),), shape[-1])


@_rule("matmul mm bmm addmm baddbmm")
def _matmul(op: Operation, shape: Shape) -> Sequence[Axis]:
    left, right = op.operands[1:3] if "add" in op.name else op.operands[:2]
    a, b = op.axes(left), op.axes(right)
    if len(b) == 1:
        return a[:-1]
    columns = b[-1]
    if op.is_weight(right):
        columns = op.namer.project(a[-1], shape[-1])
    if len(a) == 1:
        return *b[:-2], columns
    return *_line_up([a[:-2], b[:-2]], shape[:-2]), a[-2], columns


@_rule("einsum")
def _einsum(op: Operation, shape: Shape) -> Sequence[Axis]:
    given, arrow, wanted = op.args[0].replace(" ", "").partition("->")
    if not arrow:
        once = [c for c in string.ascii_letters if given.count(c) == 1]
        wanted = "..." + "".join(sorted(once))
    seen: dict[str | int, list[Axis]] = {}
    for term, x in zip(given.split(","), op.operands, strict=True):
        for letter, axis in zip(_letters(term, x.ndim), op.axes(x), strict=True):
            seen.setdefault(letter, []).append(axis)
    letters = _letters(wanted, len(shape))
    return [agree(seen[c], size) for c, size in zip(letters, shape, strict=True)]


def _letters(term: str, ndim: int) -> list[str | int]:
    """An einsum term's letters. The axes of "..." are numbered from the right."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - ndim, 0), *after]


@_rule("scaled_dot_product_attention")
def _sdpa(op: Operation, shape: Shape) -> Sequence[Axis]:
    q, v = op.axes(op.arg(0, "query")), op.axes(op.arg(2, "value"))
    return *q[:-1], v[-1]
