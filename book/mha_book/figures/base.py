"""What the chapters' figures share, on top of what every widget does."""

from pathlib import Path

from mha_lab.widgets import base

HERE = Path(__file__).parent
STORAGE = HERE / "storage.js"  # for a figure that the browser remembers


def assets(module: str, *shared: Path) -> tuple[str, str]:
    """A figure's JavaScript and CSS. `module` is its `__file__`."""
    return base.assets(module, *HERE.glob("shared.*"), *shared)
