"""Run what a reader typed in the site's editor, and hand their function to the grader.

In the browser this file lies in site-packages, so the grader does not take its lines
for the reader's. It guards against accidents, and is no defence against hostile code.
"""

import ast
import builtins
import io
import linecache
import math
import random
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any

import einops
import numpy as np

from mha_book.grader import check

FILE = "<editor>"
MAX_PRINTED = 20_000  # characters
CALLS_HEARD, CALLS_SHOWN = 30, 5  # printing arrays in every call would be slow
# What word processors, web pages and phones put in the place of plain characters.
PLAIN = str.maketrans("“”‘’−–\u00a0", "\"\"''-- ", "\u200b\ufeff")
TORCH = ("torch", "triton", "nn", "F")

Definition = ast.FunctionDef | ast.ClassDef


class Refusal(BaseException):
    """Ends the run. Not an Exception, so the reader's own `except` lets it through."""

    def __init__(
        self, message: str, line: int | None = None, status: str = "error"
    ) -> None:
        self.result = {"status": status, "message": message, "line": line}


def run(
    exercise: str,
    template: str,
    source: str,
    write: Callable[[str], None],
    on_grading: Callable[[], None],
) -> dict[str, Any]:
    """The verdict on `source`. What it prints goes to `write` as it is printed.

    The result has a `status`, `notes`, perhaps a `line` to mark, and either the
    grader's `html` or a plain `message`. The page words the status "torch" itself.
    """
    notes: list[str] = []
    output = Output(write)
    names = {"__name__": "__main__", "print": output.print, "check": check}
    try:
        with leaving_no_trace(), redirect_stdout(output), redirect_stderr(output):
            tree = parse(source, notes)
            refuse_torch(tree)
            asked = take_out_checks(tree, exercise)
            execute(tree, names)
            name = asked or choose(tree, template, names, notes)
            if name not in names:
                raise Refusal(f"check(...) names {name}, but nothing has that name.")
            output.grading = True
            on_grading()
            report = check(exercise, names[name])
            output.show_calls()
    except Refusal as refusal:
        return refusal.result | {"notes": notes}
    except BaseException as error:
        return explain(error) | {"notes": notes}
    finally:
        names.clear()  # frees the reader's arrays now
    place = re.search(r"\bIn \S+, line (\d+)", report.message)
    if place and re.search(r"name '(torch|nn|F)' is not defined", report.message):
        return {"status": "torch", "line": int(place[1]), "notes": notes}
    return {
        "status": "blank" if report.bugs == ["not_implemented"] else report.status,
        "html": report._repr_html_(),
        "line": int(place[1]) if place and not report.passed else None,
        "notes": notes,
    }


def parse(source: str, notes: list[str]) -> ast.Module:
    # Tracebacks and the grader quote the reader's lines from here.
    linecache.cache[FILE] = (len(source), None, source.splitlines(True), FILE)
    try:
        return ast.parse(source, FILE)
    except SyntaxError as error:
        if not error.msg.startswith(("invalid character", "invalid non-printable")):
            raise
    tree = ast.parse(source.translate(PLAIN), FILE)
    notes.append(
        "Curly quotes, dashes or special spaces were read as plain ones. "
        "Python itself refuses them, so retype them before you use this code elsewhere."
    )
    return tree


def refuse_torch(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            plain = isinstance(node, ast.Import)
            modules = [x.name for x in node.names] if plain else [vars(node)["module"]]
            if any(str(module).partition(".")[0] in TORCH for module in modules):
                raise Refusal("", node.lineno, "torch")


def take_out_checks(tree: ast.Module, exercise: str) -> str | None:
    """Drop a notebook's `check(...)` lines. Return the name that they would grade."""
    asked = None
    for statement in list(tree.body):
        match statement:
            case ast.Expr(
                ast.Call(ast.Name("check"), [ast.Constant(which), ast.Name(name)])
            ):
                tree.body.remove(statement)
                asked = name if which == exercise else asked
    return asked


def execute(tree: ast.Module, names: dict[str, Any]) -> None:
    """As in a notebook, an expression on the last line shows its value."""
    last = [x for x in tree.body[-1:] if isinstance(x, ast.Expr)]
    rest = tree.body[: len(tree.body) - len(last)]
    exec(compile(ast.Module(rest, []), FILE, "exec"), names)
    for statement in last:
        value = eval(compile(ast.Expression(statement.value), FILE, "eval"), names)
        if value is not None:
            print(repr(value))


def choose(
    tree: ast.Module, template: str, names: dict[str, Any], notes: list[str]
) -> str:
    """The template's function or, if the reader has renamed it, the one they mean."""
    (wanted,) = definitions(ast.parse(template))
    defined = definitions(tree)
    alike = [x for x in defined if arity(x) == arity(wanted) and not is_stub(x)]
    # The template may still be there, untouched, above a pasted `my_softmax`.
    own = [x for x in defined if x.name == wanted.name]
    if own and is_stub(own[-1]):
        alike = [x for x in alike if wanted.name in x.name and x.name != wanted.name]
        if len(alike) != 1:
            return wanted.name
    elif wanted.name in names:
        return wanted.name
    candidates = alike or defined
    helpers = {
        node.id
        for definition in candidates
        for node in ast.walk(definition)
        if isinstance(node, ast.Name) and node.id != definition.name
    }
    mains = {x.name for x in candidates} - helpers
    if len(mains) != 1:
        found = ", ".join(x.name for x in defined) or "no function"
        raise Refusal(
            f"The grader looks for a function named {wanted.name}, and this code "
            f"defines {found}. Give that name to the one that it should check."
        )
    (name,) = mains
    notes.append(f"You have not written {wanted.name}, so {name} was checked.")
    return name


def is_stub(node: Definition) -> bool:
    return [ast.unparse(line) for line in node.body] == ["raise NotImplementedError"]


def definitions(tree: ast.Module) -> list[Definition]:
    return [node for node in tree.body if isinstance(node, Definition)]


def arity(node: Definition) -> int | None:
    return len(node.args.args) if isinstance(node, ast.FunctionDef) else None


def explain(error: BaseException) -> dict[str, Any]:
    """A traceback that holds only the reader's own lines."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == FILE][-6:]
    line = own[-1].lineno if own else None
    if isinstance(error, SyntaxError) and error.filename == FILE:
        line = error.lineno
    if isinstance(error, NameError) and error.name in TORCH:
        return {"status": "torch", "line": line}
    parts = traceback.format_list(own) + traceback.format_exception_only(error)
    text = "".join(parts).replace(f'  File "{FILE}", line', "Line")[:3000]
    if isinstance(error, MemoryError) or "array is too big" in text:
        text += "\nThat needs more memory than the editor has. Try smaller sizes."
    if isinstance(error, ImportError):
        text = text.partition("\nThe module ")[0]  # Pyodide's advice on installing
        text += "\nThe editor has NumPy, einops and Python's standard library."
    return {"status": "error", "message": text.rstrip(), "line": line}


class Output(io.TextIOBase):
    """The reader's standard output, which ends after MAX_PRINTED characters."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.send = write
        self.room = MAX_PRINTED
        self.grading = False
        self.calls: dict[FrameType, io.StringIO] = {}  # what each of them printed

    def write(self, text: str) -> int:
        if text and self.room >= 0:
            cut = "\n[The rest is not shown.]\n" if len(text) > self.room else ""
            self.send(text[: self.room] + cut)
        self.room -= len(text)
        if self.room < 0 and not self.grading:
            raise Refusal(
                f"Stopped: your code printed more than {MAX_PRINTED:,} characters. "
                "Look for a print in a loop that never ends.",
                next((frame.f_lineno for frame in readers_frames()), None),
            )
        return len(text)

    def print(self, *values: Any, file: Any = None, **options: Any) -> None:
        """The reader's `print`, since the grader swallows what goes to sys.stdout."""
        if file not in (None, sys.stdout, sys.stderr):
            print(*values, file=file, **options)
        elif not self.grading:
            print(*values, file=self, **options)
        elif len(self.calls) <= CALLS_HEARD:
            printed = self.calls.setdefault(readers_frames()[-1], io.StringIO())
            if printed.tell() <= MAX_PRINTED:
                print(*values, file=printed, **options)

    def show_calls(self) -> None:
        """The grader calls a solution many times, so leave out what repeats."""
        texts = [printed.getvalue() for printed in self.calls.values()]
        shown = list(dict.fromkeys(texts[:CALLS_HEARD]))[:CALLS_SHOWN]
        for text in shown:
            self.write(f"[The grader's call {texts.index(text) + 1}]\n{text}")
        if len(shown) < len(texts):
            self.write("[Its other calls are not shown.]\n")


def readers_frames() -> list[FrameType]:
    """Innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if frame.f_code.co_filename == FILE]


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Put back the settings and library functions that a run may have changed."""
    with ExitStack() as stack:
        for module in (builtins, math, np, einops):
            stack.callback(restore, vars(module), dict(vars(module)))
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(np.errstate())
        stack.enter_context(np.printoptions())
        stack.enter_context(warnings.catch_warnings())
        yield


def restore(names: dict[str, Any], before: dict[str, Any]) -> None:
    names.update(before)
    for added in names.keys() - before.keys():
        if not isinstance(names[added], type(sys)):  # a submodule, imported since
            del names[added]
