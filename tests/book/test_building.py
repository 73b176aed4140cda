"""Builds that are interrupted, or have no network, on a book of two pages."""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

from tests.book.pages import BOOK


@pytest.fixture(autouse=True)
def extension(monkeypatch):
    """It changes the environment and the path, so give it copies."""
    monkeypatch.syspath_prepend(BOOK / "_ext")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def build(tmp_path):
    """Build, with Ctrl-C at the first `event`. Return the pages that were read."""
    (tmp_path / "conf.py").write_text("extensions = ['book_site']")
    (tmp_path / "index.rst").write_text("Title\n=====\n\n.. toctree::\n\n   page\n")
    (tmp_path / "page.rst").write_text("Page\n====\n\nAardvark\n")

    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    def run(event=None):
        read, out = [], tmp_path / "_build"
        with docutils_namespace():
            app = Sphinx(
                tmp_path, tmp_path, out / "html", out / "trees", "html", None, None
            )
            app.connect("source-read", lambda _, name, text: read.append(name))
            if event:
                app.connect(event, press_ctrl_c, priority=0)
            app.build()
        return read

    return run


# While reading, while writing pages, just after "generating indices", and at the end.
@pytest.mark.parametrize(
    "event",
    ["doctree-read", "html-page-context", "html-collect-pages", "build-finished"],
)
def test_the_build_after_an_interrupted_one_is_whole(build, tmp_path, event):
    site = tmp_path / "_build/html"
    for word in ("aardvark", "zebra"):  # a first build, and then one after an edit
        (tmp_path / "page.rst").write_text(f"Page\n====\n\n{word}\n")
        with pytest.raises(KeyboardInterrupt):
            build(event)
        build()
        for name in ("search.html", "objects.inv", "_static/mathjax/tex-chtml.js"):
            assert (site / name).exists()
        for name in ("page.html", "searchindex.js"):
            assert word in (site / name).read_text("utf-8")
    assert build() == []  # after a whole build, nothing is read again


class Busy(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(429)
        self.end_headers()


@pytest.mark.parametrize("hub", ["busy", "closed", "silent"])
def test_notebooks_run_offline_only_if_the_hub_gives_no_answer(build, monkeypatch, hub):
    os.environ.pop("HF_HUB_OFFLINE", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    if hub == "silent":
        monkeypatch.setattr("book_site.PATIENCE", 0.05)
    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        monkeypatch.setattr(
            constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}"
        )
        if hub == "busy":
            threading.Thread(target=server.handle_request, daemon=True).start()
        elif hub == "closed":
            server.server_close()
        build()
    assert ("HF_HUB_OFFLINE" in os.environ) == (hub != "busy")
