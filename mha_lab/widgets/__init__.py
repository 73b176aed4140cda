"""Figures for your own data. Each is an ipywidget, and `to_html()` needs no kernel.

Each has a folder: `__init__.py` computes, and the `.js` and `.css` beside it draw.
"""

from mha_lab.widgets.attention_map import AttentionMap
from mha_lab.widgets.shape_flow import ShapeFlow

__all__ = ["AttentionMap", "ShapeFlow"]
