"""Read the text of the expression that a frame is running."""

import ast
from dataclasses import dataclass
from types import FrameType
from typing import Any

import executing


@dataclass
class Source:
    """The lines that hold a call, in three parts, and the call's syntax."""

    before: str
    call: str
    after: str
    function: str
    node: ast.AST | None  # None if only the line is known
    arguments: list[ast.expr]  # with a lone tuple opened: view((B, T)) has two
    targets: list[ast.expr]  # what the call's results are assigned to


def read_source(frame: FrameType) -> Source | None:
    """The expression that `frame` is running, if Python still has its text."""
    running = executing.Source.executing(frame)
    if not running.statements:
        return None
    function = frame.f_code.co_qualname.rpartition("<locals>.")[2]
    if (node := running.node) is None:  # unpacking, as in `q, k = x`, is no expression
        line = running.source.lines[frame.f_lineno - 1]
        return Source("", line.strip(), "", function, None, [], [])
    text = _text_around(node, running.source.lines)
    return Source(*text, function, node, _arguments(node), _targets(node))


def _text_around(node: Any, file: list[str]) -> tuple[str, str, str]:
    """The lines that hold `node`, as the text before it, its own, and that after it."""
    first, start = node.lineno, node.col_offset
    if link := _last_link(node):
        first = link.end_lineno or first
        start = max(file[first - 1].encode().rfind(b".", 0, link.end_col_offset), 0)
    lines = file[first - 1 : node.end_lineno]
    text = "\n".join(lines).encode()  # Python counts columns in bytes
    stop = len(text) - len(lines[-1].encode()) + node.end_col_offset
    indent = lines[0].removesuffix(lines[0].lstrip())
    call = text[start:stop].decode().replace("\n" + indent, "\n")
    return text[:start].decode().lstrip(), call, text[stop:].decode().rstrip()


def _last_link(node: ast.AST) -> ast.Attribute | None:
    """The `.view` of a chain such as `w_q(x).view(...)`, or of one that spans lines."""
    match node:
        case ast.Call(func=ast.Attribute() as link) | (ast.Attribute() as link):
            computed = not isinstance(link.value, ast.Name | ast.Attribute)
            if link.lineno != link.end_lineno or (computed and link is not node):
                return link
    return None


def _arguments(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(args=[ast.Tuple(elts) | ast.List(elts)]) | ast.Call(args=elts):
            return elts
    return []


def _targets(node: Any) -> list[ast.expr]:
    """`q` and `k`, if the statement is `q, k = <node>`."""
    match node.parent:  # which `executing` adds to every node
        case ast.Assign(targets=[target], value=value) if value is node:
            return target.elts if isinstance(target, ast.Tuple) else [target]
    return []
