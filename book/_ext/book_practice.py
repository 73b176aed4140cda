"""Sphinx glue: an editor at each "Your turn", and the practice page's moving parts.

Only the site's pages change. The notebooks, and their downloads, stay as they are.
"""

import re
from pathlib import Path
from typing import Any

from book_exercises import FOLDER, load_exercises, load_parts, load_turns
from book_runtime import FetchError, write_runtime, write_styles
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.osutil import relative_uri

from mha_book.grader.folders import BOOKS_EXERCISES

PRACTICE = "book/interview/practice"


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("doctree-read", add_editors)
    app.connect("env-updated", add_runtime)
    app.connect("html-page-context", add_script)
    return {"parallel_read_safe": True}


def add_editors(app: Sphinx, doctree: nodes.document) -> None:
    page = app.env.docname
    exercises, parts = load_exercises(), load_parts()
    links = {
        "practice": relative_uri(f"{page}.html", f"{PRACTICE}.html"),
        "running": relative_uri(f"{page}.html", "book/reference/running.html"),
        "notebooks": relative_uri(f"{page}.html", "notebooks/"),
    }
    cells = [cell for cell in doctree.findall(nodes.container) if is_exercise(cell)]
    if page == PRACTICE:
        cells = [cell for cell in doctree.findall(nodes.container) if graded_as(cell)]
        fill(doctree, "exercises", parts.exercises(links))
        fill(doctree, "interview", parts.interview(load_turns(), links))
        fill(doctree, "backup", parts.backup(links))
    # Where a chapter's own exercise needs PyTorch, a related one stands in on the site.
    notebook = page.removeprefix("book/")
    stand_in = next((n for n, x in exercises.items() if notebook in x.stands_in), None)

    for cell in cells:
        name = graded_as(cell) or ""
        triton = name.startswith("triton_")
        pointer = raw(parts.pointer(links, notebook, triton))
        del cell[1:]  # the output, which could only say "not written yet"
        if triton:
            cell.parent.insert(cell.parent.index(cell) + 1, pointer)
        elif page == PRACTICE:
            fold(cell, f"{exercises[name].title}, in PyTorch")
        elif name in exercises:
            editor = raw(parts.editor(name, links))
            fold(cell, "In PyTorch, in the notebook", [editor], [pointer])
        else:
            first = [raw(parts.editor(stand_in, links))] if stand_in else []
            fold(cell, "One more, in PyTorch, in the notebook", first, [pointer])
            stand_in = None

    if cells:
        doctree["has_exercises"] = True
        specs = BOOKS_EXERCISES.glob("*/exercise.toml")
        for source in [*FOLDER.glob("*.*"), *specs, Path(__file__)]:
            app.env.note_dependency(str(source))


def code_of(cell: nodes.Element) -> str:
    is_code = cell.get("nb_element") == "cell_code" and cell.children
    return cell[0].astext().strip() if is_code else ""


def graded_as(cell: nodes.Element) -> str | None:
    """The exercise, if the cell's last line is `check("exercise", solution)`."""
    match = re.search(r'^check\("(\w+)", \w+\)\Z', code_of(cell), re.MULTILINE)
    return match[1] if match else None


def is_exercise(cell: nodes.Element) -> bool:
    name = graded_as(cell)
    if name and name.startswith("triton_"):
        return True  # these come all through their chapter
    if not name and "raise NotImplementedError" not in code_of(cell):
        return False
    section = cell.parent
    while section is not None and "your turn" not in section.get("names", ()):
        section = section.parent
    return section is not None


def fold(
    cell: nodes.Element,
    summary: str,
    before: list[nodes.raw] | None = None,
    inside: list[nodes.raw] | None = None,
) -> None:
    """Fold a cell away, with the task above it and the hint and solution below it."""
    siblings = cell.parent.children
    start = end = cell.parent.index(cell)
    while not isinstance(siblings[start - 1], nodes.title | nodes.raw):
        start -= 1
    depth = 0
    for sibling in siblings[end + 1 :]:
        text = sibling.astext() if isinstance(sibling, nodes.raw) else ""
        if not depth and not text.startswith("<details"):
            break
        depth += text.count("<details") - text.count("</details>")
        end += 1
    opening = raw(f"<details><summary>{summary}</summary>")
    cell.parent.insert(end + 1, raw("</details>"))
    cell.parent[start:start] = [*(before or []), opening, *(inside or [])]


def fill(doctree: nodes.document, name: str, html: str) -> None:
    """Replace the comment `<!-- name -->`, and give its section that name as an id."""
    (comment,) = (
        node
        for node in doctree.findall(nodes.raw)
        if node.astext().strip() == f"<!-- {name} -->"
    )
    if name not in comment.parent["ids"]:
        comment.parent["ids"].append(name)
    comment.replace_self(raw(html))


def raw(html: str) -> nodes.raw:
    return nodes.raw("", str(html).strip(), format="html")


def add_runtime(app: Sphinx, env: Any) -> None:
    """Before the pages are written, so that their links carry the files' checksums."""
    if app.builder.format != "html":
        return
    target = Path(app.outdir, "_static", "practice")
    write_styles(target)
    try:
        write_runtime(target)
    except FetchError as error:
        logging.getLogger(__name__).warning(str(error))


def add_script(
    app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any
) -> None:
    if doctree is not None and doctree.get("has_exercises"):
        app.add_css_file("practice/practice.css")
        app.add_js_file("practice/main.js", loading_method="defer")
