"""Each widget is a folder, and the library holds only those that suit any data."""

import inspect
import re
from pathlib import Path

import pytest

import mha_lab.widgets
from mha_lab.widgets.base import HERE
from tests.widgets.folders import WIDGETS


@pytest.mark.parametrize("widget", WIDGETS.values(), ids=WIDGETS)
def test_a_widget_loads_every_file_in_its_folder(widget):
    folder = Path(inspect.getfile(widget)).parent
    for pattern, loaded in [("*.js", widget._esm), ("*.css", widget._css)]:
        texts = [file.read_text("utf-8") for file in folder.glob(pattern)]
        assert texts and all(str(loaded).count(text) == 1 for text in texts)


def test_every_widget_in_the_library_is_public():
    ours = {w.__name__ for w in WIDGETS.values() if w.__module__.startswith("mha_lab")}
    assert ours == set(mha_lab.widgets.__all__)


def test_the_library_holds_no_helper_that_only_the_figures_use():
    scripts = "".join(file.read_text("utf-8") for file in HERE.rglob("*.js"))
    code = re.sub(r"/\*.*?\*/|// [^\n]*", "", scripts, flags=re.DOTALL)
    shared = (HERE / "shared.js").read_text("utf-8")
    helpers = re.findall(r"(?m)^(?:function|const) (\w+)", shared)
    uses = {
        name: len(re.findall(rf"(?<![\w.-]){name}\b", code)) - 1 for name in helpers
    }
    assert uses and not [name for name, count in uses.items() if not count]
