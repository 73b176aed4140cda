"""Each notebook's exercise cell runs with no cell before it."""

import re

from mha_book.exercises import EXERCISES
from tests.book.pages import NOTEBOOKS, cells


def test_every_exercise_has_a_template_that_runs_on_a_fresh_kernel():
    blank = set()
    for cell in (cell for name in NOTEBOOKS for cell in cells(name, "code")):
        graded = re.search(r'\ncheck\("(\w+)", \w+\)\n?$', cell.source)
        if graded and graded[1] in EXERCISES:
            names = {"__name__": "cell"}
            exec(cell.source.replace("\ncheck(", "\nreport = check("), names)
            assert names["report"].bugs == ["not_implemented"], names["report"]
            blank.add(graded[1])
    assert blank == EXERCISES.keys()
