"""Right and wrong solutions, one file an exercise, as source text for `edited`.

Nothing here shares code with the grader's own models of the mistakes.
"""

import importlib
import pkgutil

from tests.practice.forms.form import FORMS

__all__ = ["FORMS", "IN_NUMPY"]

# Each file has a form called `numpy`, and importing it adds all its forms to FORMS.
_names = [x.name for x in pkgutil.iter_modules(__path__) if x.name != "form"]
_files = [importlib.import_module(f"{__name__}.{name}") for name in _names]
IN_NUMPY = {file.numpy.exercise: file.numpy.source for file in _files}
