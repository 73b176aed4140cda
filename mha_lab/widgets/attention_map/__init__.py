"""Attention weights as a heat map and as lines from token to token."""

from typing import Any

import traitlets

from mha_lab.widgets.attention_map.inputs import Labels, Weights, read_input
from mha_lab.widgets.base import BookWidget, assets

__all__ = ["AttentionMap"]

# Past this many keys, a typical weight is too faint to see on a linear scale.
LINEAR_UP_TO = 48


class AttentionMap(BookWidget):
    """Attention weights as a heat map and as lines, with a thumbnail per head.

    Hover, tap or use the arrow keys to read a weight. It takes at most 4,194,304
    weights (all of GPT-2's maps at 170 tokens, or one layer's at 591), 2,048 tokens
    a side and 256 thumbnails. Each weight adds about 5 bytes to a saved page.

    Args:
        weights: `[T,S]`, `[H,T,S]` or `[layers,H,T,S]`, as a tensor of any float
            dtype on any device, a NumPy array or nested lists. Or the `attentions` of
            a transformers model's forward pass: one `[1,H,T,S]` per layer.
        tokens: A label for each of the T queries. By default, their positions.
        key_tokens: A label for each of the S keys. By default `tokens` if T = S,
            and otherwise their positions.
        axes: Names for the axes before `[T,S]`, such as `"layer head"`. An axis
            with no name shows only its size. transformers' tuple needs none.
        layer: The layer to start on.
        head: The head to start on.

    Attributes:
        layer: The index shown along the first of two leading axes. Like the
            attributes below, it follows the reader's choice, and can be set.
        head: The index shown along the last leading axis, which has the thumbnails.
        query: The selected row, or None.
        key: The selected column, or None.
        shading: `"linear"`, or `"log"` to bring out faint weights. It starts as
            `"log"` past 48 keys.

    Raises:
        TypeError: If `weights` is not real numbers, or labels are a single string.
        ValueError: If the map is empty, too large or a batch of several texts, holds
            NaN, inf or a negative number, or does not match its labels or `axes`.
    """

    _esm, _css = assets(__file__)

    layer = traitlets.CInt(0).tag(sync=True)
    head = traitlets.CInt(0).tag(sync=True)
    query = traitlets.CInt(None, allow_none=True).tag(sync=True)
    key = traitlets.CInt(None, allow_none=True).tag(sync=True)
    shading = traitlets.Enum(["linear", "log"], "linear").tag(sync=True)

    # These must agree with each other, so only set_data() changes them.
    data = traitlets.Bytes(read_only=True).tag(sync=True)
    shape = traitlets.List(traitlets.Int(), read_only=True).tag(sync=True)
    axes = traitlets.List(traitlets.Unicode(), read_only=True).tag(sync=True)
    tokens = traitlets.List(traitlets.Unicode(), read_only=True).tag(sync=True)
    key_tokens = traitlets.List(traitlets.Unicode(), read_only=True).tag(sync=True)

    def __init__(
        self,
        weights: Weights,
        tokens: Labels = None,
        key_tokens: Labels = None,
        *,
        axes: str | None = None,
        layer: int = 0,
        head: int = 0,
    ) -> None:
        state = read_input(weights, tokens, key_tokens, axes)
        layer = _index("layer", layer, state["shape"])
        head = _index("head", head, state["shape"])
        super().__init__()
        shading = "linear" if state["shape"][-1] <= LINEAR_UP_TO else "log"
        self._replace(state | {"layer": layer, "head": head, "shading": shading})

    def set_data(
        self,
        weights: Weights,
        tokens: Labels = None,
        key_tokens: Labels = None,
        *,
        axes: str | None = None,
    ) -> None:
        """Show other weights in the same figure. A call that fails changes nothing.

        The arguments are the constructor's. The layer, head and selection stay if
        they still exist, and so do the axes' names if there are as many axes.
        """
        state = read_input(weights, tokens, key_tokens, axes)
        if not state["axes"] and len(state["shape"]) == len(self.shape):
            state["axes"] = self.axes
        for name, size in _sizes(state["shape"]).items():
            if (getattr(self, name) or 0) >= size:
                state[name] = 0 if name in ("layer", "head") else None
        self._replace(state)

    def _replace(self, state: dict[str, Any]) -> None:
        # As one change, so that neither the browser nor an observer sees half of it.
        with self.hold_sync(), self.hold_trait_notifications():
            for name, value in state.items():
                self.set_trait(name, value)

    @traitlets.validate("layer", "head", "query", "key")
    def _within_the_map(self, proposal: Any) -> int | None:
        value = proposal.value
        return None if value is None else _index(proposal.trait.name, value, self.shape)


def _sizes(shape: list[int]) -> dict[str, int]:
    """The length of the axis that each trait indexes. A missing axis has length 1."""
    names = ("layer", "head", "query", "key")
    return dict(zip(names, [1, 1, *shape][-4:], strict=True))


def _index(name: str, value: int, shape: list[int]) -> int:
    """A checked index. A negative one counts from the end, as in Python."""
    size = _sizes(shape)[name]
    if not -size <= value < size:
        raise ValueError(
            f"{name}={value} is outside weights of shape {shape}: "
            f"choose from 0 to {size - 1}."
        )
    return int(value) % size
