"""Hugging Face models, with their attention computed by this package."""

from importlib import import_module
from importlib.util import find_spec

from mha_lab._checks import versions

if find_spec("transformers") is None:
    raise ImportError(
        "mha_lab.pretrained needs the transformers library. Install the `models` "
        'extra: pip install -e ".[models]" in a copy of the book.'
    )
import_module("transformers")
versions.refuse_old("transformers")

from mha_lab.pretrained.loading import load  # noqa: E402
from mha_lab.pretrained.maps import attention_maps  # noqa: E402

__all__ = ["attention_maps", "load"]
