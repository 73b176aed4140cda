"""The editor's exercises, its checking of a draft and its build, with no browser."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.book.pages import BOOK, CHAPTERS, ROOT, SITE, cells, prose
from tests.practice.catalog import EXERCISES

sys.path.insert(0, str(BOOK / "_ext"))
import book_runtime
from book_exercises import FOLDER, load_exercises, load_turns

ALL = {name: spec.numpy for name, spec in load_exercises().items()}
PRACTICE = "interview/practice.ipynb"
SOFTMAX = ALL["softmax"].solution

spec = importlib.util.spec_from_file_location("check_draft", FOLDER / "check_draft.py")
check_draft = importlib.util.module_from_spec(spec)
spec.loader.exec_module(check_draft)


def run(source, name="softmax"):
    printed = []
    verdict = check_draft.run(
        name, ALL[name].template, source, printed.append, lambda: None
    )
    return verdict | {"printed": "".join(printed)}


def test_every_exercise_is_in_the_browser():
    assert ALL.keys() == EXERCISES.keys()


@pytest.mark.parametrize("name", ALL)
def test_the_template_is_blank_and_the_solution_passes(name):
    exercise = ALL[name]
    assert run(exercise.template, name)["status"] == "blank"
    verdict = run(exercise.solution, name)
    assert f">{name}: passed<" in verdict["html"]  # with no note or warning
    assert not verdict["notes"]
    assert 2 <= len(exercise.hints) <= 3
    signature = re.search(rf"def {name}\(.*", exercise.template)[0]
    assert signature in exercise.solution


def test_the_practice_notebooks_cells_and_solutions_each_run_alone():
    def grade(source):
        names = {"__name__": "cell"}
        exec(source.replace("\ncheck(", "\nreport = check("), names)
        return names["report"]

    templates = [grade(cell.source) for cell in cells(PRACTICE, "code")]
    solutions = [*map(grade, re.findall(r"```python\n(.*?)```", prose(PRACTICE), re.S))]
    assert templates and all(report.bugs == ["not_implemented"] for report in templates)
    assert [r.exercise for r in solutions if r] == [r.exercise for r in templates]


def test_each_row_of_the_table_gives_the_same_in_both_libraries():
    rows = re.findall(r"^\| `(.*)` \| `(.*)` \|$", prose(PRACTICE), re.MULTILINE)
    assert len(rows) > 10
    tensors = dict(zip("xkv", torch.randn(3, 2, 3, 4), strict=True))
    tensors |= {"w": torch.randn(4, 5), "mask": torch.rand(3, 4) > 0.5}
    tensors["i"] = torch.rand(2, 3, 4).argsort()
    names = {"T": 3, "S": 5, "n": 2, "math": math, "np": np, "torch": torch}
    names["F"] = torch.nn.functional
    for theirs, ours in rows:
        copies = {name: x.clone() for name, x in tensors.items()}
        arrays = {name: x.numpy().copy() for name, x in tensors.items()}
        expected, got = eval(theirs, names | copies), eval(ours, names | arrays)
        got = arrays["x"] if got is None else got  # it worked in place
        assert np.shape(got) == np.shape(expected), ours
        assert np.allclose(np.array(got), np.asarray(expected), atol=1e-5), ours


def test_the_mock_interview_keeps_the_whiteboards_times():
    text = prose("interview/whiteboard.ipynb")
    spans = re.findall(r"^\| (\d+) to (\d+) \|", text, re.MULTILINE)
    minutes = [turn["minutes"] for turn in load_turns()]
    assert minutes == [int(end) - int(start) for start, end in spans]


RENAMED = SOFTMAX.replace("def softmax", "def mine")


@pytest.mark.parametrize(
    ("source", "note"),
    [
        (RENAMED, "so mine was checked"),
        (RENAMED + "def stable(x):\n    return mine(x)", "so stable was checked"),
        (RENAMED + "def test():\n    pass", "so mine was checked"),
        (RENAMED + "def test():\n    mine(np.ones(2))", "so mine was checked"),
        (ALL["softmax"].template + RENAMED.replace("mine", "my_softmax"), "so my_"),
        (ALL["softmax"].template + RENAMED + 'check("softmax", mine)', None),
        (f"from mha_lab.practice import check\n{SOFTMAX}check('gqa', other)", None),
        (SOFTMAX + "print(“hi”, 1\u00a0−\u00a01)", "Curly quotes"),
        (SOFTMAX + "print('“hi”')", None),
    ],
)
def test_right_code_passes_however_it_arrives(source, note):
    verdict = run(source)
    assert verdict["status"] == "passed"
    assert [note in text for text in verdict["notes"]] == ([True] if note else [])


@pytest.mark.parametrize(
    ("source", "status", "line", "words"),
    [
        ("x = 1\ndef f(:\n", "error", 2, "SyntaxError"),
        ("def f():\n    x = 1\n\ty = 2", "error", 3, "TabError"),
        ("x = 1\nreturn x", "error", 2, "'return' outside function"),
        ("def f():\n    1 / 0\n\nf()", "error", 2, "Line 4, in <module>\n    f()"),
        ("def f():\n    f()\nf()", "error", 2, "RecursionError"),
        ("\nraise SystemExit", "error", 2, "SystemExit"),
        ("import scipy_or_so", "error", 1, "has NumPy, einops"),
        ("while True:\n    print('x')", "error", 2, "more than 20,000 characters"),
        ("", "error", None, "named softmax, and this code defines no function"),
        ("def f(x): 1\ndef g(x): 2", "error", None, "defines f, g"),
        ("check('softmax', gone)", "error", None, "names gone"),
        ("\nimport torch.nn as nn", "torch", 2, ""),
        ("def softmax(x):\n    from torch import exp", "torch", 2, ""),
        ("class A(nn.Module): ...", "torch", 1, ""),
        ("def softmax(x):\n    return torch.exp(x)", "torch", 2, ""),
        ("def softmax(x):\n    y = x\n    return y.nope", "failed", 3, "y.nope"),
    ],
)
def test_a_fault_is_shown_at_its_own_line(source, status, line, words):
    verdict = run(source)
    assert (verdict["status"], verdict["line"]) == (status, line)
    text = verdict.get("html") or verdict.get("message", "")
    assert words in text and "check_draft.py" not in text
    assert len(verdict["printed"]) < check_draft.MAX_PRINTED + 100


def test_prints_show_for_the_first_calls_and_never_spoil_a_verdict():
    talkative = SOFTMAX.replace("    p =", "    print('in', x.shape)\n    p =")
    verdict = run(f"{talkative}print('top')")
    assert verdict["status"] == "passed"
    assert verdict["printed"].startswith("top\n[The grader's call 1]\nin (")
    shapes = re.findall(r"^in .*", verdict["printed"], re.MULTILINE)
    assert 1 < len(set(shapes)) == len(shapes) <= check_draft.CALLS_SHOWN
    flood = run(talkative.replace("'in'", "'x' * 10**6"))
    assert flood["status"] == "passed" and flood["printed"].endswith("not shown.]\n")


def test_the_last_expression_shows_as_in_a_notebook():
    assert run(SOFTMAX + "1\nsoftmax(np.ones((2, 3))).shape")["printed"] == "(2, 3)\n"
    assert run(SOFTMAX + "print('once')")["printed"] == "once\n"
    assert "printed more than" in run(SOFTMAX + "'x' * 10**6")["message"]


def test_a_run_leaves_nothing_for_the_next():
    errors, exp = np.geterr(), np.exp
    meddling = "import numpy as np\nleft = 1\nnp.exp = np.softmax = abs\n"
    run(meddling + "np.seterr(all='raise')\n1 / 0")
    assert (np.geterr(), np.exp, hasattr(np, "softmax")) == (errors, exp, False)
    assert "NameError" in run("left")["message"]


@pytest.mark.slow
def test_the_browser_gets_the_files_that_it_runs_and_no_others(tmp_path):
    files = book_runtime.grader_files()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    assert not any("solution =" in files[x] for x in files if x.endswith(".toml"))
    program = """
import json, sys
import check_draft
for name, template, solution in json.load(sys.stdin):
    source = "from mha_lab.practice import check, contract\\n" + solution
    verdict = check_draft.run(name, template, source, print, lambda: None)
    assert verdict["status"] == "passed", verdict
assert "torch" not in sys.modules
ours = [x for name, x in sys.modules.items() if name.startswith(("mha_", "check_d"))]
print(json.dumps([module.__file__ for module in ours]))
"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        input=json.dumps([[name, x.template, x.solution] for name, x in ALL.items()]),
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    modules = {str(tmp_path / name) for name in files if "/exercises/" not in name}
    assert set(json.loads(result.stdout)) == modules


def test_a_failed_download_says_why_and_what_to_do(tmp_path, monkeypatch):
    (tmp_path / "wheels.txt").write_bytes((FOLDER / "wheels.txt").read_bytes())
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels/numpy.whl").write_text("cut short")
    monkeypatch.setattr(book_runtime, "CACHE", tmp_path)
    monkeypatch.setattr(book_runtime, "WHEELS", tmp_path / "wheels")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(book_runtime.FetchError, match="(?s)No matching.*make book"):
        book_runtime.fetch_wheels()


def test_every_download_is_pinned_by_hash():
    lock = (FOLDER / "deno.lock").read_text("utf-8")
    assert all("integrity" in package for package in json.loads(lock)["npm"].values())
    assert "://" not in lock


@pytest.mark.site
@pytest.mark.parametrize("name", [*CHAPTERS, "interview/whiteboard.ipynb"])
def test_no_page_ends_at_a_dead_cell_and_none_loses_its_pytorch(name):
    from bs4 import BeautifulSoup

    path = (SITE / "book" / name).with_suffix(".html")
    page = BeautifulSoup(path.read_text("utf-8"), "html.parser")
    assert not any("not written yet" in x.text for x in page.select(".cell_output"))
    section = page.select_one("#your-turn")
    assert section.select(".mha-pointer")
    source = prose(name).partition("## Your turn")[2]
    theirs = section.select("details:not([class]) > summary")
    solutions = [x for x in theirs if x.text.startswith("Solution")]
    assert len(solutions) == source.count("<summary>Solution") > 0
    if "triton" not in name:
        assert section.select(":scope > .mha-editor")
        assert all(x.parent.find_parent("details") for x in solutions)
        assert not page.select_one("#sources").find_parent("details")
        for editor in section.select(".mha-editor"):
            assert editor.textarea.text == ALL[editor["data-exercise"]].template


@pytest.mark.parametrize("sheet", ["_practice/editor/practice.css", "_static/book.css"])
def test_the_sites_styles_do_not_reach_into_a_widget(sheet):
    """A rule that names a class of a widget's must also name one that no widget has."""
    paths = [
        *ROOT.glob("mha_lab/widgets/*/*.js"),
        *BOOK.glob("mha_book/figures/*/*.js"),
    ]
    scripts = "".join(path.read_text("utf-8") for path in paths)
    theirs = set(re.findall(r"mha-[\w-]+", scripts))
    for selector in re.findall(r"([^{}]+)\{", (BOOK / sheet).read_text("utf-8")):
        named = set(re.findall(r"\.(mha-[\w-]+)", selector))
        assert not named or named - theirs, selector
