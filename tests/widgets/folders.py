"""Find the widgets: the library's, and the chapters' figures."""

import importlib
import pkgutil

import mha_book.figures
import mha_lab.widgets
from mha_lab.widgets.base import BookWidget


def widget_in(module):
    (widget,) = (
        w for w in BookWidget.__subclasses__() if w.__module__ == module.__name__
    )
    return widget


# Each widget's class, by the name of its folder.
WIDGETS = {
    name: widget_in(importlib.import_module(f"{package.__name__}.{name}"))
    for package in (mha_lab.widgets, mha_book.figures)
    for _, name, is_folder in pkgutil.iter_modules(package.__path__)
    if is_folder
}
