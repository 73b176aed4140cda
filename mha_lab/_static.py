"""Whether the code is running for the static site. This needs no IPython."""

import os


def is_static() -> bool:
    """True while the site is being built, when no kernel will answer the page."""
    return os.environ.get("MHA_LAB_STATIC") == "1"
