"""A teacher's own exercise: the manual's example, and all that can be wrong with it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from mha_book.grader.folders import BOOKS_EXERCISES, specs
from mha_lab.practice import check, contract
from tests.book.pages import BOOK
from tests.practice.in_numpy import build

MANUAL = (BOOK / "reference/exercises.md").read_text("utf-8")
TOML, EXERCISE, STUDENT, PRINTED = re.findall(r"```\w+\n(.*?)```", MANUAL, re.S)


def write(folder, toml=TOML, python=EXERCISE):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "exercise.toml").write_bytes(toml.encode())
    (folder / "exercise.py").write_bytes(python.encode())
    return folder


def edit(text, old, new):
    assert old in text
    return text.replace(old, new)


def in_pytorch(x):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], torch.ones(x.shape[-1]), 0)


def in_numpy(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True) * np.sqrt(x.shape[-1])


def no_root(x):
    return x / np.mean(x * x, axis=-1, keepdims=True)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "rms_norm")


def test_the_manuals_example_runs_as_written(folder, capsys):
    assert len([line for line in EXERCISE.splitlines() if line]) <= 10
    exec(STUDENT, {})
    assert capsys.readouterr().out == PRINTED


def test_it_grades_both_libraries_by_any_spelling_of_its_path(folder):
    for path in (folder, str(folder), "./rms_norm", "rms_norm/", Path("rms_norm")):
        assert repr(check(path, in_pytorch)) == "rms_norm: passed"
        assert repr(check(path, in_numpy)) == "rms_norm: passed"
        assert check(path, no_root).bugs == ["no_root"]
        assert contract(path).startswith("rms_norm(x) -> out\n\nDivide each row")


def test_other_faults_get_the_usual_reports(folder):
    assert check(folder, lambda x: 2 * in_numpy(x)).bugs == ["mismatch"]
    assert check(folder, lambda x: x[0]).bugs == ["wrong_shape"]
    assert "Divide each row" in check(folder, lambda x: ...).message
    adapter = f'check("{folder.as_posix()}", adapter)'
    assert adapter in check(folder, lambda x, gain: x).message


def test_the_optional_members(folder):
    checked = edit(
        EXERCISE, "    mistakes", '    differentiable = ("x",)\n    mistakes'
    )
    write(folder, TOML + "chapter = 14\n", checked)
    assert check(folder, in_pytorch)
    report = check(folder, lambda x: x / x.square().mean(-1, True).sqrt().detach())
    assert report.bugs == ["detached_gradient"]
    assert "chapter 14 (14_transformer)" in check(folder, no_root).message

    two = edit(EXERCISE, "    mistakes", '    results = ("out", "ms")\n    mistakes')
    write(folder, python=two.rstrip() + ", mean_square\n")
    assert check(folder, lambda x: (in_numpy(x), np.mean(x * x, -1, keepdims=True)))
    assert check(folder, in_numpy).bugs == ["wrong_type"]

    def only_short_rows(x):
        return in_numpy(x) * (1 if x.shape[-1] == 2 else 2)

    write(folder, python=edit(EXERCISE, "(3, 8)}", '(3, 8)}, optional="Try more."'))
    assert check(folder, only_short_rows).message.endswith("a note\n\nTry more.")
    write(folder, python=edit(EXERCISE, "(3, 8)}", "(3, 8)}, tolerance=1e-2"))
    assert check(folder, only_short_rows).bugs == ["mismatch"]


def test_a_signature_that_disagrees_with_the_cases(folder):
    write(folder, edit(TOML, "(x)", "(gain, x)"))
    with pytest.raises(ValueError, match="Case 0 passes x.*Make the two agree"):
        check(folder, in_numpy)


def test_the_gradient_of_a_scalar_result(folder):
    loss = edit(EXERCISE, "    mistakes", '    differentiable = ("x",)\n    mistakes')
    write(
        folder, python=edit(loss, "return x / (", "return (x / (").rstrip() + ").sum()"
    )
    assert repr(check(folder, lambda x: in_pytorch(x).sum())) == "rms_norm: passed"
    assert not check(folder, lambda x: in_pytorch(x.detach()).sum() + 0 * x.sum())


def test_a_model_may_edit_its_inputs(folder):
    in_place = edit(EXERCISE, "return x / (", "x /= (") + "        return x\n"
    write(folder, python=in_place)
    assert check(folder, in_numpy) and check(folder, no_root).bugs == ["no_root"]


def test_files_saved_on_windows(folder):
    write(folder, *("\ufeff" + text.replace("\n", "\r\n") for text in (TOML, EXERCISE)))
    assert check(folder, no_root).bugs == ["no_root"]


def test_an_edit_shows_at_once_and_leaves_earlier_reports_alone(folder):
    before = check(folder, no_root)
    write(folder, edit(TOML, "Divide", "DIVIDE"), edit(EXERCISE, "no_root", "NO_ROOT"))
    assert check(folder, no_root).bugs == ["NO_ROOT"] and "DIVIDE" in contract(folder)
    assert "The root is missing (no_root)" in before.message
    assert not (folder / "__pycache__").exists()


def test_folders_with_one_name_and_the_books_own_stay_apart(folder, tmp_path):
    first = write(tmp_path / "softmax")
    second = write(tmp_path / "b/softmax", python=edit(EXERCISE, "no_root", "other"))
    for _ in range(2):
        assert check(first, no_root).bugs == ["no_root"]
        assert check(second, no_root).bugs == ["other"]
        assert check("softmax", build("softmax")) and check("./softmax", in_numpy)
    with pytest.raises(ValueError, match=r'no exercise .*"\./rms_norm"'):
        check("rms_norm", in_numpy)


def test_a_missing_folder_or_file(folder):
    with pytest.raises(ValueError, match="no folder .*gone. Check the path"):
        check("./gone", in_numpy)
    with pytest.raises(ValueError, match="Give the folder that it is in"):
        contract(folder / "exercise.toml")
    for name in ("exercise.py", "exercise.toml"):
        (folder / name).unlink()
        with pytest.raises(ValueError, match=f"has no {name}"):
            check(folder, in_numpy)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format = 1", "format = ", "not valid TOML.*line 1"),
        ("format = 1", "", "has no format"),
        ("format = 1", "format = 2\nnew_key = 1", "format = 2.*upgrade"),
        ("format = 1", "format = true", "format must be of type int"),
        ("format = 1", 'format = "1"', "format must be of type int"),
        ("Divide", r"\frac", "single quotes"),
        ("task =", "[numpy]\ntask =", "has no task"),
        ("task =", "chaptre = 1\ntask =", "unknown key, chaptre"),
        ("task =", "chapter = '1'\ntask =", "chapter must be of type int"),
        ("task =", "chapter = 99\ntask =", "chapter = 99"),
        ("task =", "numpy.hints = 'x'\ntask =", "hints must be of type list"),
    ],
)
def test_a_malformed_toml(folder, old, new, words):
    write(folder, toml=edit(TOML, old, new))
    with pytest.raises(ValueError, match=words) as error:
        check(folder, in_numpy)
    assert str(folder / "exercise.toml") in str(error.value)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("class RMSNorm", "class RMS Norm", "SyntaxError.*line 5"),
        ("(FunctionExercise)", "", "defines none"),
        ("class ", "class A(FunctionExercise): ...\nclass ", "defines A, RMSNorm"),
        ("def model", "def answer", "abstract.*model"),
        ("return [", "return [] and [", "a case that is not optional"),
        ("return [", "return [1, ", "must return a list"),
        ('{"x": np.random.randn(3, 8)}', "np.ones(2)", "arguments by name"),
        ("np.random.randn", "__import__('torch').randn", "Give a NumPy array"),
        ("[[1.0, 7.0]]", "[[0.0, 0.0]]", "NaN on case 0"),
        ("bugs, x)", "bugs, y)", "unexpected keyword argument 'x'"),
        ("bugs, x)", "x)", r"Write model\(self, bugs, x\)"),
        ("[[1.0, 7.0]]", "[[1, 7]]", "integers in case 0"),
        ("(3, 8)}", "(3, 8)}, optional=True", "the note to show"),
        ("    mistakes", "    differentiate = ['x']\n    mistakes", "differentiable"),
        ("    mistakes", "    results = ('out')\n    mistakes", "Add a comma"),
        ("(mean_square if", "(typo if", "NameError"),
        ("return x / ", "return x, ", "returns 2 results"),
        ("return x / ", "x / ", "must return an array"),
        ('"no_root" in', '"noroot" in', "'no_root' changes no result"),
        ("Mistake(", "(", "must be a Mistake"),
        ('RMS.")', 'RMS.", 99)', "names a chapter"),
        ("    mistakes", "    families = [['x']]\n    mistakes", "Describe each"),
        ("    mistakes", "    differentiable = ['y']\n    mistakes", "names 'y'"),
    ],
)
def test_a_fault_in_the_exercise_is_not_blamed_on_the_solution(folder, old, new, words):
    write(folder, python=edit(EXERCISE, old, new))
    with pytest.raises(
        ValueError, match=rf"exercise\.py, not in the solution.*{words}"
    ):
        check(folder, in_numpy)


@pytest.mark.parametrize("name", specs())
def test_a_copy_of_the_books_own_is_a_valid_folder(name, tmp_path):
    shutil.copytree(BOOKS_EXERCISES / name, tmp_path / "mine")
    assert contract(tmp_path / "mine") == contract(name)
