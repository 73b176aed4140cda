"""The helpers that chapters display and measure with."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from mha_lab import MultiHeadAttentionFromScratch, measure, notebook, plots
from mha_lab._checks import versions


def test_peak_bytes_counts_what_is_alive_at_once():
    def one_after_another():
        for _ in range(5):
            torch.empty(1000)

    assert measure.peak_bytes(one_after_another) == 4000
    assert measure.peak_bytes(lambda: [torch.empty(1000) for _ in range(5)]) == 20000


def test_contestants_take_turns_and_the_median_is_per_call(monkeypatch):
    order, clock = [], [0.0]
    monkeypatch.setattr(measure.time, "perf_counter", lambda: clock[0])

    def taking(name, seconds):
        def run():
            order.append(name)
            clock[0] += seconds

        return run

    times = measure.time_ms({"a": taking("a", 0.02), "b": taking("b", 0.004)}, rounds=2)
    assert times == pytest.approx({"a": 20, "b": 4})
    assert "".join(order).endswith("abbabb")


def test_text_stays_text_in_tables_and_plots():
    assert "<b>" not in notebook.table(["<b>"], [["<b>"]], note="<b>").data
    ax = plots.axes(title="<b>")
    ax.plot([1, 2], color="black")
    page = plots.show(ax, alt='say "<b>"').data
    assert ElementTree.fromstring(page).get("aria-label") == 'say "<b>"'
    assert "<b>" not in page
    assert "currentColor" in page and "#000000" not in page


def test_show_source_drops_only_docstrings():
    shown = notebook.show_source(MultiHeadAttentionFromScratch).data
    assert '"""' not in shown and "# [B,H,T,d_h]" in shown
    compile(shown.removeprefix("```python").removesuffix("```"), "shown", "exec")


@pytest.mark.parametrize("title", ["", "# @title Folded code\n"])
@pytest.mark.parametrize(("module", "runs"), [("math", True), ("no_such_one", False)])
def test_cells_that_need_something_missing_show_a_note(module, runs, title):
    shell = InteractiveShell.instance()
    try:
        shell.user_ns["optional"] = notebook.optional
        with capture_output() as shown:
            for cell in (
                f"with optional('it'):\n    import {module}",
                f"{title}# needs: it\ndependent = True",
                "independent = True",
            ):
                shell.run_cell(cell).raise_error()
        assert "independent" in shell.user_ns
        assert ("dependent" in shell.user_ns) == runs
        notes = [output.data["text/html"] for output in shown.outputs]
        assert ["mha-left-out" in note for note in notes] == (
            [] if runs else [True] * 2
        )
    finally:
        InteractiveShell.clear_instance()


@pytest.mark.parametrize("block", ["pass", "None.a_newer_name", "import no_such_one"])
@pytest.mark.parametrize(
    ("library", "found"), [("transformers", "4.57.6"), ("triton", "3.2.0+git1")]
)
def test_a_library_that_is_too_old_is_named_with_the_version_needed(
    monkeypatch, library, found, block
):
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(__version__=found))
    monkeypatch.setattr(notebook, "_missing", set())
    shell = InteractiveShell.instance()
    try:
        shell.user_ns["optional"] = notebook.optional
        with capture_output() as shown:
            shell.run_cell(f"with optional({library!r}):\n    {block}").raise_error()
            shell.run_cell(f"# needs: {library}\n1 / 0").raise_error()
        needed = f"{library} {versions.OLDEST[library]} or later, but {found} is"
        assert needed in shown.outputs[0].data["text/html"]
    finally:
        InteractiveShell.clear_instance()


@pytest.mark.parametrize("found", ["3.6.0", "3.10.0", "4.0.0rc1"])
def test_with_a_new_enough_library_a_bug_is_not_hidden(monkeypatch, found):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=found))
    with pytest.raises(ZeroDivisionError), notebook.optional("triton"):
        print(1 / 0)


def test_the_oldest_versions_are_those_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"].values()
    oldest = dict(extra.split(",")[0].split(">=") for (extra,) in extras)
    assert oldest == versions.OLDEST
