"""Where the book's sources and built pages are."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[2]
BOOK = ROOT / "book"
SITE = ROOT / "_build" / "html"

PAGES = re.findall(r"(?:root|file): book/(\S+)", (ROOT / "_toc.yml").read_text())
NOTEBOOKS = sorted(
    path.relative_to(BOOK).as_posix()
    for path in BOOK.rglob("*.ipynb")
    if ".ipynb_checkpoints" not in path.parts
)
CHAPTERS = [name for name in NOTEBOOKS if name[0].isdigit()]


def cells(name, kind):
    import nbformat

    notebook = nbformat.read(BOOK / name, as_version=4)
    return [cell for cell in notebook.cells if cell.cell_type == kind]


def prose(name):
    return "\n\n".join(cell.source for cell in cells(name, "markdown"))


def definitions(name, *variables):
    """A chapter's imports, functions, classes and `variables`, with nothing else run.

    Cells that need a download are left out.
    """
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    chapter = SimpleNamespace()
    for cell in cells(name, "code"):
        if cell.source.startswith("# needs: smollm2"):
            continue
        for node in ast.parse(cell.source).body:
            targets = [x for t in getattr(node, "targets", []) for x in ast.walk(t)]
            assigned = {x.id for x in targets if isinstance(x, ast.Name)}
            if isinstance(node, kinds) or assigned & {*variables}:
                exec(compile(ast.Module([node], []), name, "exec"), vars(chapter))
    return chapter
