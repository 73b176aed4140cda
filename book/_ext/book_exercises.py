"""The exercises that run in the browser, and the HTML that shows them."""

import tomllib
from pathlib import Path
from typing import Any

import jinja2
from book_code import IndentedLines
from markdown_it import MarkdownIt
from markupsafe import Markup
from pygments import highlight
from pygments.lexers import PythonLexer

from mha_book.grader.folders import Spec, specs

FOLDER = Path(__file__).resolve().parents[1] / "_practice"
DIFFICULTIES = ["Easy", "Medium", "Hard"]


def load_exercises() -> dict[str, Spec]:
    """Those with a NumPy template, easiest first, and then in the book's order."""
    listed = [(name, spec) for name, spec in specs().items() if spec.numpy.template]
    return dict(sorted(listed, key=lambda pair: DIFFICULTIES.index(pair[1].difficulty)))


def load_turns() -> list[dict[str, Any]]:
    return tomllib.loads((FOLDER / "interview.toml").read_text("utf-8"))["turns"]


def load_parts() -> Any:
    """The macros of parts.html, each a function that returns HTML."""
    loader = jinja2.FileSystemLoader(FOLDER)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["specs"] = load_exercises()
    markdown = MarkdownIt("commonmark", {"typographer": True}).enable("smartquotes")
    environment.filters["markdown"] = lambda text: Markup(markdown.render(text))
    environment.filters["python"] = lambda code: Markup(
        highlight(code, PythonLexer(), IndentedLines())
    )
    return environment.get_template("parts.html").module
