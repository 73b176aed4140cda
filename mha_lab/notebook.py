"""What the chapters use to display things, live and on the static site alike."""

import ast
import html
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from IPython import get_ipython
from IPython.display import HTML, Markdown, display
from tqdm import tqdm

from mha_lab._checks import versions
from mha_lab._static import is_static
from mha_lab.palette import GREY

Item = TypeVar("Item")
_missing: set[str] = set()  # what `optional` could not get


def show_source(thing: Any) -> Markdown:
    """The real source of a class or function, without its docstrings."""
    source = textwrap.dedent(inspect.getsource(getattr(thing, "fn", thing)))
    lines: list[str | None] = list(source.splitlines())
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            start, stop = node.body[0].lineno - 1, node.body[1:2]
            end = node.body[0].end_lineno or start
            if stop and not lines[end]:
                end += 1  # and the blank line after it
            lines[start:end] = [None] * (end - start)
    code = "\n".join(line for line in lines if line is not None)
    return Markdown(f"```python\n{code}\n```")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], note: str = ""
) -> HTML:
    """A small table. Format numbers first; `note` goes below, as for the hardware."""
    cells = [[str(cell) for cell in row] for row in rows]
    numeric = [
        all(re.match(r"[-+−≤<~]?\d|nan|-?inf|–$|$", row[i]) for row in cells)
        for i in range(len(header))
    ]

    def line(tag: str, row: Sequence[str]) -> str:
        sides = ("right" if right else "left" for right in numeric)
        return "".join(
            f'<{tag} style="text-align:{side}">{html.escape(text)}</{tag}>'
            for text, side in zip(row, sides, strict=True)
        )

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in cells)
    below = f"<small>{html.escape(note)}</small>" if note else ""
    return HTML(
        '<div class="mha mha-table tex2jax_ignore mathjax_ignore" tabindex="0" '
        f'style="overflow-x:auto"><table><thead><tr>{line("th", header)}</tr></thead>'
        f"<tbody>{body}</tbody></table>{below}</div>"
    )


def progress(items: Iterable[Item], label: str) -> Iterable[Item]:
    """A progress bar in a live notebook, and nothing on the site."""
    return tqdm(items, desc=label, disable=is_static(), leave=False)


@contextmanager
def optional(name: str) -> Iterator[None]:
    """Run a block that needs a download or a library which the reader may lack.

    If it fails for that reason, or `name` is a library that is too old, say so. Each
    later cell whose first line is `# needs: <name>` then shows a note and does not run.
    """
    _missing.discard(name)
    try:
        try:
            yield
        finally:  # an old release may fail in any way, here or only in a later cell
            versions.refuse_old(name)
    except (ImportError, OSError) as error:
        _missing.add(name)
        note_left_out(f"The cells that need {name} were left out. {error}")
        transformers = get_ipython().input_transformers_post
        if _leave_out not in transformers:
            transformers.append(_leave_out)


def note_left_out(text: str) -> None:
    style = f"border-left:4px solid {GREY};padding:.3em .8em;overflow-wrap:anywhere"
    note = f'<p class="mha mha-left-out" style="{style}">{html.escape(text)}</p>'
    display(HTML(note))


def _leave_out(lines: list[str]) -> list[str]:
    # A copy for Colab has a title above the first line of each folded cell.
    first = next((line for line in lines if not line.startswith("# @title")), "")
    if not first.startswith("# needs:"):
        return lines
    needed = {name.strip() for name in first.removeprefix("# needs:").split(",")}
    if not (lacking := sorted(needed & _missing)):
        return lines
    text = f"Left out: this cell needs {' and '.join(lacking)}."
    return [f"__import__('mha_lab.notebook').notebook.note_left_out({text!r})\n"]
