"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def module_name(path, home):
    return ".".join(path.relative_to(home).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {
    module_name(path, package.parent): path
    for package in (ROOT / "mha_lab", ROOT / "book/mha_book")
    for path in package.rglob("*.py")
}


def imported_by(path):
    """Every module of ours that a file imports, inside a function too."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which we would miss"
            parts = {f"{node.module}.{alias.name}" for alias in node.names}
            # A name that is no module comes from the package's own __init__.py.
            names |= {part if part in MODULES else node.module for part in parts}
    return names & MODULES.keys()


GRAPH = {name: imported_by(path) for name, path in MODULES.items()}


def reached_from(name):
    found, todo = set(), [name]
    while todo:
        todo += (new := GRAPH[todo.pop()] - found)
        found |= new
    return found


def test_no_files_import_each_other():
    order = graphlib.TopologicalSorter(GRAPH).static_order()  # raises on a cycle
    assert {"mha_lab", "mha_lab.backends", "mha_book"} < set(order)


def test_no_file_of_the_core_reaches_a_higher_level():
    levels = {"masks": 0, "backends": 1, "functional": 2}
    levels |= dict.fromkeys(["cache", "rope", "paged", "layers"], 3)

    def level(name):
        return levels.get([*name.split("."), None][1])

    core = [name for name in GRAPH if name.startswith("mha_lab.")]
    core = [name for name in core if level(name) is not None]
    assert {level(name) for name in core} == {0, 1, 2, 3}
    for name in core:
        assert all(level(x) <= level(name) for x in reached_from(name) & {*core}), name


def test_the_core_imports_no_extra():
    extras = (
        "widgets costs pretrained distributed bench plots notebook measure practice"
    )
    assert not {name.split(".")[1] for name in reached_from("mha_lab")} & {
        *extras.split()
    }


def test_only_practice_reaches_from_the_library_into_the_course():
    reaching = {
        name
        for name, imports in GRAPH.items()
        if name.startswith("mha_lab") and any(x.startswith("mha_book") for x in imports)
    }
    assert reaching == {"mha_lab.practice"}
