"""Refuse an optional library that is too old: pip checks only the extras asked for."""

import re
import sys

OLDEST = {"transformers": "5.15", "triton": "3.6"}  # as in pyproject.toml


def refuse_old(library: str) -> None:
    """Raise ImportError if `library` has been imported, and is older than we need."""
    found = getattr(sys.modules.get(library), "__version__", None)
    if library in OLDEST and found and _numbers(found) < _numbers(OLDEST[library]):
        raise ImportError(
            f"This needs {library} {OLDEST[library]} or later, but {found} is "
            f'installed. Run: pip install "{library}>={OLDEST[library]}", and restart '
            "Python or the notebook's kernel."
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
