"""What every widget shares: one drawing, live in a notebook or static in a page."""

import base64
import inspect
import json
from pathlib import Path
from typing import Any

import anywidget

from mha_lab import palette
from mha_lab.notebook import is_static

HERE = Path(__file__).parent
_NOT_STATE = {"layout", "tabbable", "tooltip"}  # ipywidgets' own traits


def assets(module: str, *shared: Path) -> tuple[str, str]:
    """A widget's JavaScript and CSS: the shared files, then all of those in its folder.

    They are joined rather than imported, because a widget's module is loaded from
    a string and has no folder to import from. `module` is the widget's `__file__`.
    """
    files = [*HERE.glob("shared.*"), *shared, *sorted(Path(module).parent.iterdir())]
    script, css = (
        "\n".join(file.read_text("utf-8") for file in files if file.suffix == suffix)
        for suffix in (".js", ".css")
    )
    return script, palette.css_variables() + css


def check_index(name: str, value: int, count: int) -> int:
    """For a trait that picks one of `count` things."""
    if not 0 <= value < count:
        raise ValueError(f"{name} must be from 0 to {count - 1}, got {value}.")
    return int(value)


class BookWidget(anywidget.AnyWidget):
    """An ipywidget in a live kernel, and self-contained HTML on the site."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Or Sphinx shows the (*args, **kwargs) of traitlets' __new__.
        _, *parameters = inspect.signature(cls.__init__).parameters.values()
        cls.__signature__ = inspect.Signature(parameters)

    def to_html(self) -> str:
        """The same figure as an HTML fragment that needs no kernel and no network."""
        state, buffers = {}, {}
        for key, value in self.get_state().items():
            if isinstance(value, bytes | memoryview):
                buffers[key] = base64.b64encode(value).decode()
            elif not key.startswith("_") and key not in _NOT_STATE:
                state[key] = value
        payload = {"esm": self._esm, "state": state, "buffers": buffers}
        # With no "<" left, a token such as </script> cannot end the element.
        text = json.dumps(payload, allow_nan=False).replace("<", "\\u003c")
        host = (HERE / "static_host.js").read_text("utf-8")
        return (
            f"<style>{self._css}</style>"
            f'<div class="mha" data-widget="{type(self).__name__}">'
            f'<script type="application/json">{text}</script>'
            "This figure needs JavaScript.</div>"
            f"<script>({host})(document.currentScript.previousElementSibling)</script>"
        )

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        if is_static():
            return {"text/html": self.to_html(), "text/plain": repr(self)}, {}
        return super()._repr_mimebundle_(**kwargs)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # the default would print every tensor
