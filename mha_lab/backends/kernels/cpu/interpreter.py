"""Run a kernel on CPU tensors, one program after another, in Triton's interpreter.

Triton's own switch, TRITON_INTERPRET, is read at import, and `torch.optim` imports
Triton before a reader could set it. So we turn the interpreter on for one launch at a
time. That takes private API, which the tests try on each release that we support.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

# Imported during a launch, the compiler would keep our patched `min` and `max`.
import triton.compiler.code_generator  # noqa: F401
import triton.language as tl
from torch import Tensor
from triton.runtime import Autotuner
from triton.runtime import interpreter as stock
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

Grid = tuple[int, ...]  # how many programs, or which one, along each dimension

Handle = Any  # a value in the interpreter: a NumPy array `.data` and a Triton `.dtype`
Patches = Any  # `.set_attr(owner, name, value)`, until `.restore()`
Kind = Literal["load", "store", "atomic"]

_builder = stock.interpreter_builder  # carries out each operation in NumPy
_lock = threading.RLock()  # the patches below are global
# Triton patches the modules that it finds among a function's globals.
_LANGUAGE = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
# What @triton.jit makes, without TRITON_INTERPRET and with it.
_JIT_CLASSES = (JITFunction, stock.InterpretedFunction)
_TAG_SHIFT = np.uint64(52)  # no address reaches this bit


class Access(NamedTuple):
    """One `tl.load`, `tl.store` or atomic. The arrays have the shape of its tile."""

    kind: Kind
    program: Grid
    tensor: Tensor | None  # the argument that the pointers were computed from
    addresses: np.ndarray
    live: np.ndarray  # False where a lane is masked off
    values: np.ndarray | None  # what a store writes, or a load's `other=`


class Watcher(Protocol):
    """Is told of each access before it happens, and may raise to prevent it."""

    def access(self, access: Access) -> float | None:
        """A number, if one is returned, goes into the masked lanes of a load."""

    def dot(self, flops: int) -> None: ...


def interpret(
    kernel: JITFunction,
    grid: Grid,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    watcher: Watcher | None = None,
    max_operations: int | None = None,
) -> None:
    """Run each program in turn. Past `max_operations`, raise `TimeoutError`."""
    # A GPU does not warn about log(0) or an overflow, and kernels rely on both.
    with _lock, np.errstate(all="ignore"), _interpreting() as patches:
        _fix_bfloat16(patches)
        _poison_masked_loads(patches)
        if watcher is not None:
            _watch(patches, watcher)
        if max_operations is not None:
            _limit(patches, max_operations)
        try:
            function = _interpreted(kernel.fn)
            stock.GridExecutor(function, kernel.arg_names, grid)(*args, **kwargs)
        except InterpreterError as error:
            # The cause has the useful type, and the kernel's line in its traceback.
            raise error.__cause__ or error from None


@contextmanager
def intercept(
    runner: Callable[..., None], choose: Callable[[list[Any]], Any]
) -> Iterator[None]:
    """Send every `kernel[grid](...)` to `runner` meanwhile, with a plain grid.

    An autotuner has nothing to time, so `choose` picks one of its configs.
    """

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if warmup:
            raise RuntimeError("kernel.warmup() needs a GPU. Just launch the kernel.")
        if callable(grid):
            own = {name: x for name, x in kwargs.items() if name in kernel.arg_names}
            bound = inspect.signature(kernel.fn).bind(*args, **own)
            bound.apply_defaults()
            grid = grid(bound.arguments)
        if not isinstance(grid, tuple | list):
            raise TypeError(f"grid must be a tuple, such as (n,), got {grid!r}.")
        runner(kernel, tuple(grid), args, kwargs)

    def run_one_config(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> None:
        named = dict(zip(tuner.arg_names, args, strict=False))
        patches.set_attr(tuner, "nargs", named)  # pruning reads it
        config = choose(tuner.prune_configs(kwargs))
        if config.pre_hook is not None:
            config.pre_hook(named | kwargs | config.all_kwargs())
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    patches = stock._LangPatchScope()
    with _lock:
        try:
            for jit_class in _JIT_CLASSES:
                patches.set_attr(jit_class, "run", run)
            patches.set_attr(Autotuner, "run", run_one_config)
            yield
        finally:
            patches.restore()


@contextmanager
def _interpreting() -> Iterator[Patches]:
    """Point `triton.language` at NumPy, and put everything back afterwards."""
    patches = stock._LangPatchScope()
    try:
        # Triton would patch again at each call of a helper, and never undo that.
        patches._changes += stock._patch_lang(_LANGUAGE)._changes
        patches.set_attr(stock, "_patch_lang", lambda fn: stock._LangPatchScope())
        # Helpers under @triton.jit, such as tl.max and ours, and methods like x.max().
        for jit_class in _JIT_CLASSES:
            patches.set_attr(jit_class, "__call__", _call)
        for name, method in list(vars(tl.tensor).items()):
            if isinstance(method, JITFunction):
                patches.set_attr(tl.tensor, name, functools.partialmethod(method))
        # Triton 3.6 calls int() on an array of shape [1], which NumPy 2.4 refuses.
        patches.set_attr(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))
        patches.set_attr(stock.interpreter_semantic, "lane_by_lane", _lane_by_lane)
        # This check doubles the cost of integer arithmetic, and then is never read.
        options = dataclasses.replace(_builder.options, sanitize_overflow=False)
        patches.set_attr(_builder, "options", options)
        yield patches
    finally:
        patches.restore()


@functools.cache
def _interpreted(function: Any) -> Any:
    # Rewriting pours the interpreter's own globals, `T` and `__file__` among them,
    # into the function's, which may be a reader's notebook. It needs just two.
    keep = {*function.__globals__, "interpreter_semantic", "_InterpreterComparison"}
    rewriter = stock.FunctionRewriter(function)
    rewriter.ast_transformer = _LaneByLane()
    rewritten = rewriter.rewrite_ast()
    for name in function.__globals__.keys() - keep:
        del function.__globals__[name]
    if not function.__closure__:
        return rewritten
    # A kernel defined inside a function has lost that function's variables.
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    nested = FunctionType(rewritten.__code__, scope, argdefs=rewritten.__defaults__)
    nested.__annotations__ = rewritten.__annotations__
    return nested


def _call(helper: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(helper.fn)(*args, **kwargs)


class _LaneByLane(ast.NodeTransformer):
    """The compiler applies `and`, `or`, `min` and `max` to each lane of a tile.

    Python's own would pick one whole operand, so we call `_lane_by_lane` instead.
    """

    def visit_Module(self, node: ast.Module) -> ast.AST:
        return stock.ASTTransformer().visit(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        name = "and" if isinstance(node.op, ast.And) else "or"
        return self._call(name, node.values, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None)
        if name in ("min", "max") and len(node.args) > 1 and not node.keywords:
            return self._call(name, node.args, node)
        return self.generic_visit(node)

    def _call(self, name: str, operands: list[ast.expr], old: ast.expr) -> ast.AST:
        # Lambdas, since `x is not None and x > 0` must still stop early.
        lazy = ", ".join(f"lambda: ({ast.unparse(self.visit(x))})" for x in operands)
        source = f"interpreter_semantic.lane_by_lane({name!r}, {lazy})"
        new = ast.parse(source, mode="eval").body
        for part in ast.walk(new):
            ast.copy_location(part, old)
        return new


def _lane_by_lane(name: str, first: Callable[[], Any], *rest: Callable[[], Any]) -> Any:
    x = first()
    for operand in rest:
        if name in ("min", "max"):
            y = operand()
            tiles = isinstance(x, tl.tensor) or isinstance(y, tl.tensor)
            ours = (tl.minimum, tl.maximum) if tiles else (min, max)
            x = ours[name == "max"](x, y)
        elif isinstance(x, tl.tensor):
            x = x.logical_and(operand()) if name == "and" else x.logical_or(operand())
        else:
            x = (x and operand()) if name == "and" else (x or operand())
    return x


def _fix_bfloat16(patches: Patches) -> None:
    """NumPy has no bfloat16, so Triton keeps the bits, and computes on them as ints."""
    cast, dot, binary_op = _builder.cast_impl, _builder.create_dot, _builder.binary_op

    def widen(x: Handle) -> Handle:
        if x.dtype.scalar != tl.bfloat16:
            return x
        bits = x.data.astype(np.uint32) << 16
        return stock.TensorHandle(bits.view(np.float32), tl.float32)

    def narrow(x: Handle) -> Handle:
        """Round to nearest, ties to even, as the GPU does."""
        values = x.data.astype(np.float32)
        bits = values.view(np.uint32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = np.where(np.isnan(values), 0x7FC0, rounded)
        return stock.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)

    def fixed_cast(x: Handle, to: tl.dtype) -> Handle:
        return narrow(widen(x)) if to.scalar == tl.bfloat16 else cast(widen(x), to)

    def fixed_op(a: Handle, b: Handle, op: Callable[..., np.ndarray]) -> Handle:
        if a.dtype.scalar != tl.bfloat16:
            return binary_op(a, b, op)
        result = binary_op(widen(a), widen(b), op)
        return result if result.data.dtype == bool else narrow(result)

    def constant(value: float) -> Handle:
        return narrow(_builder.get_fp32(value))

    patches.set_attr(_builder, "cast_impl", fixed_cast)
    patches.set_attr(_builder, "binary_op", fixed_op)
    patches.set_attr(_builder, "get_bf16", constant)
    patches.set_attr(
        _builder, "create_dot", lambda a, b, *rest: dot(widen(a), widen(b), *rest)
    )


def _poison_masked_loads(patches: Patches) -> None:
    """Without `other=`, a GPU leaves junk in masked lanes. Triton's zeros hide that."""
    load = _builder.create_masked_load

    def poisoned(
        pointers: Handle, mask: Handle, other: Handle, *rest: Any, **hints: Any
    ) -> Handle:
        if other is None:
            dtype = pointers.get_element_ty()
            junk = np.empty(pointers.data.shape, stock._get_np_dtype(dtype))
            junk.view(np.uint8).fill(0xFF)  # NaN in every float format, and -1
            other = stock.TensorHandle(junk, dtype)
        return load(pointers, mask, other, *rest, **hints)

    patches.set_attr(_builder, "create_masked_load", poisoned)


def _limit(patches: Patches, max_operations: int) -> None:
    """Count operations and not seconds, so that a busy machine stops no sooner."""
    binary_op, count = _builder.binary_op, itertools.count(1)

    def counted(*args: Any) -> Handle:
        if next(count) > max_operations:
            raise TimeoutError(f"Stopped after {max_operations:,} operations.")
        return binary_op(*args)

    patches.set_attr(_builder, "binary_op", counted)


def _watch(patches: Patches, watcher: Watcher) -> None:
    # The interpreter turns unmasked loads and stores into masked ones.
    load, store = _builder.create_masked_load, _builder.create_masked_store
    modify, swap = _builder.create_atomic_rmw, _builder.create_atomic_cas
    dot, convert = _builder.create_dot, stock._implicit_cvt
    tensors: dict[int, Tensor] = {}

    def tagged(arg: Any) -> Any:
        """Number each tensor in its pointer's top bits, which arithmetic leaves alone.

        A pointer that strays then still says which tensor it has strayed from.
        """
        value = convert(arg)
        if isinstance(arg, Tensor):
            tag = len(tensors) + 1
            tensors[tag] = arg
            value.handle.data += np.uint64(tag) << _TAG_SHIFT
        return value

    def report(
        kind: Kind, pointers: Handle, mask: Handle, values: Handle
    ) -> tuple[Handle, float | None]:
        """Tell the watcher. Returns the true pointers, and the watcher's answer."""
        shape = pointers.data.shape
        live = np.broadcast_to(True if mask is None else mask.data, shape).astype(bool)
        tag = pointers.data.flat[live.argmax()] >> _TAG_SHIFT
        true = pointers.data - (tag << _TAG_SHIFT)
        data = None if values is None else np.broadcast_to(values.data, shape)
        tensor, addresses = tensors.get(int(tag)), true.astype(np.int64)
        access = Access(kind, _builder.grid_idx, tensor, addresses, live, data)
        return stock.TensorHandle(true, pointers.dtype), watcher.access(access)

    def watched_load(
        at: Handle, mask: Handle, other: Handle, *rest: Any, **hints: Any
    ) -> Handle:
        at, fill = report("load", at, mask, other)
        if fill is not None:
            fills = np.full(at.data.shape, fill, np.float32)
            other = stock.TensorHandle(fills, tl.float32)
            other = _builder.cast_impl(other, at.get_element_ty())
        return load(at, mask, other, *rest, **hints)

    def watched_store(at: Handle, x: Handle, mask: Handle, *rest: Any) -> None:
        store(report("store", at, mask, x)[0], x, mask, *rest)

    def watched_modify(op: Any, at: Handle, x: Handle, mask: Handle, *rest: Any) -> Any:
        return modify(op, report("atomic", at, mask, x)[0], x, mask, *rest)

    def watched_swap(at: Handle, *rest: Any) -> Handle:
        return swap(report("atomic", at, None, None)[0], *rest)

    def watched_dot(a: Handle, b: Handle, *rest: Any) -> Handle:
        watcher.dot(2 * a.data.size * b.data.shape[-1])
        return dot(a, b, *rest)

    patches.set_attr(stock, "_implicit_cvt", tagged)
    patches.set_attr(_builder, "create_masked_load", watched_load)
    patches.set_attr(_builder, "create_masked_store", watched_store)
    patches.set_attr(_builder, "create_atomic_rmw", watched_modify)
    patches.set_attr(_builder, "create_atomic_cas", watched_swap)
    patches.set_attr(_builder, "create_dot", watched_dot)
