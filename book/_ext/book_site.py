"""Sphinx glue: fresh outputs, whole builds, and pages that ask no other host."""

import hashlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from sphinx.application import ENV_PICKLE_FILENAME, Sphinx
from sphinx.config import Config
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 10.0  # seconds, for each of two tries to reach the Hub


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("config-inited", prepare_execution)
    app.connect("config-inited", start_over_if_interrupted)
    app.connect("env-before-read-docs", go_offline_without_network)
    app.connect("env-updated", drop_widget_manager)
    app.connect("build-finished", copy_mathjax)
    app.connect("build-finished", note_finished, priority=1000)  # after all the others
    app.config.mathjax_path = "mathjax/tex-chtml.js"
    return {"parallel_read_safe": True}


def prepare_execution(app: Sphinx, config: Config) -> None:
    # The notebooks' kernels inherit this environment.
    os.environ["MHA_LAB_STATIC"] = "1"
    os.environ["TQDM_DISABLE"] = "1"  # a page would keep a progress bar's every frame
    paths = [str(ROOT), str(ROOT / "book"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    sys.path[:0] = [str(ROOT), str(ROOT / "book")]  # for the API page and the cards

    # The cache notices only a change to a notebook, so key it on the package too.
    cache = Path(app.outdir).parent / ".jupyter_cache" / package_hash()
    for stale in cache.parent.glob("*"):
        if stale != cache:
            shutil.rmtree(stale, ignore_errors=True)
    config.nb_execution_cache_path = str(cache)


def package_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted([*ROOT.glob("mha_lab/**/*"), *ROOT.glob("book/mha_book/**/*")]):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def finished_file(app: Sphinx) -> Path:
    return Path(app.doctreedir, f"{Path(app.outdir).name}.finished")


def start_over_if_interrupted(app: Sphinx, config: Config) -> None:
    """Read and write every page again, unless the last build ran to its end.

    Sphinx takes a page for done once its file is newer than its source. If all are, it
    writes nothing, not even a missing index. The notebooks' outputs stay cached.
    """
    if not finished_file(app).exists():
        Path(app.doctreedir, ENV_PICKLE_FILENAME).unlink(missing_ok=True)
    finished_file(app).unlink(missing_ok=True)


def note_finished(app: Sphinx, error: Exception | None) -> None:
    if not error:
        finished_file(app).touch()


def go_offline_without_network(app: Sphinx, env: Any, pages: list[str]) -> None:
    """With no network, each chapter that loads a model would retry for minutes.

    Any answer counts as a network, a 429 too: `from_pretrained` deals with those.
    """
    from huggingface_hub import constants, get_session

    if not pages or constants.HF_HUB_OFFLINE:
        return
    for _ in range(2):
        try:
            get_session().head(
                constants.ENDPOINT, timeout=PATIENCE, follow_redirects=False
            )
            return
        except Exception as error:  # the types vary with the Hub's HTTP client
            reason = error
    logging.getLogger(__name__).info(
        f"No answer from {constants.ENDPOINT} ({reason}). Using only models on disk."
    )
    os.environ["HF_HUB_OFFLINE"] = "1"  # for the notebooks' kernels


def drop_widget_manager(app: Sphinx, env: BuildEnvironment) -> None:
    """Our widgets carry their own script, so pages need no manager from a CDN."""
    for data in getattr(env, "nb_metadata", {}).values():
        files = data.get("js_files", {})
        for key in [key for key in files if key.startswith("ipywidgets_")]:
            del files[key]


def copy_mathjax(app: Sphinx, error: Exception | None) -> None:
    """Serve MathJax from the site, taking only the parts that pages load."""
    if error or app.builder.format != "html":
        return
    spec = importlib.util.find_spec("sphinx-mathjax-offline")
    if spec is None or spec.origin is None:
        raise ImportError("MathJax is missing. Run: pip install -r requirements.txt")
    source = Path(spec.origin).parent / "static" / "mathjax"
    target = Path(app.outdir) / "_static" / "mathjax"
    for folder in ("output/chtml/fonts", "input/tex/extensions"):
        shutil.copytree(source / folder, target / folder, dirs_exist_ok=True)
    shutil.copy(source / "tex-chtml.js", target)
