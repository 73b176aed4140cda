"""Put a traced operation into the reader's words: its label, and its axes' names."""

import ast
import re
from typing import Any

from torch import Tensor

from mha_lab.widgets.shape_flow.tracing.shape_site import Site

# Other people's words for the book's axes. They only ever choose between equal sizes.
_SPELLINGS = {
    "H": r"h|nh|heads|(n|num)_?(attention_)?heads?",
    "H_kv": r"h_?kv|(n|num)_?(kv|key_value)_?heads?",
    "d_h": r"d|dh|hs|d_?k|d_head|head_?(dim|size)",
}


def label(
    name: str,
    args: Any,
    kwargs: dict[str, Any],
    site: Site,
    variables: dict[int, str],
    layer_names: dict[int, str],
) -> str:
    """The operation as the reader wrote it, or else as they would have."""

    def spell(x: Any) -> str:
        if isinstance(x, Tensor):
            return variables.get(id(x), "…")
        if isinstance(x, list | tuple):
            return ", ".join(map(spell, x))
        if isinstance(x, slice):
            ends = [x.start, x.stop] + ([] if x.step is None else [x.step])
            return ":".join("" if end is None else spell(end) for end in ends)
        return "..." if x is ... else f"{x:.4g}" if isinstance(x, float) else repr(x)

    if site.layer is not None and not (site.in_einops or list(site.layer.children())):
        layer = layer_names.get(id(site.layer), "")
        if not layer or layer.isdigit():  # nn.Sequential only numbers its layers
            layer = type(site.layer).__name__
        return f"{layer}({spell(args[:1])})"
    if site.source and site.source.node and site.is_direct:
        text = re.sub(r"\bself\.|(?<=[(\[])\s+|,?\s+(?=[)\]])", "", site.source.call)
        return " ".join(text.split())
    words = [*map(spell, args), *(f"{k}={spell(v)}" for k, v in kwargs.items())]
    if name == "__getitem__":
        return f"{words[0]}[{words[1]}]"
    if args and isinstance(args[0], Tensor) and hasattr(Tensor, name):
        brackets = (
            f"({', '.join(words[1:])})" if callable(getattr(Tensor, name)) else ""
        )
        return f"{words[0].strip('…')}.{name}{brackets}"
    return f"{name}({', '.join(words)})"


def axis_hints(site: Site, ndim: int) -> list[str | None]:
    """What the code calls each axis of a reshape: `view(B, T, self.n_head, -1)`."""
    if site.in_einops:
        words = re.findall(r"[\w.]+", _einops_pattern(site).partition("->")[0])
    elif site.source and site.is_direct:
        words = list(map(ast.unparse, site.source.arguments))
    else:
        words = []
    # A leading *x.shape[:-1] or "..." stands for any number of axes.
    for i in reversed(range(len(words))):
        if words[i].startswith(("*", "...")):
            words = [""] * (ndim - len(words) + i + 1) + words[i + 1 :]
            break
    if len(words) != ndim:
        return []
    return [_in_our_notation(word.removeprefix("self.")) for word in words]


def _einops_pattern(site: Site) -> str:
    """The pattern of an einops layer, or the one that is written out in the call."""
    if site.layer is not None:
        return getattr(site.layer, "pattern", "")
    if site.source is None or not isinstance(call := site.source.node, ast.Call):
        return ""
    nodes = [*call.args, *(keyword.value for keyword in call.keywords)]
    texts = (str(node.value) for node in nodes if isinstance(node, ast.Constant))
    return next((text for text in texts if "->" in text), "")


def _in_our_notation(word: str) -> str:
    for name, spellings in _SPELLINGS.items():
        if re.fullmatch(spellings, word):
            return name
    return word
