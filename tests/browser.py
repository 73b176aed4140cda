"""Fixtures that drive Chromium. Each page fails its test on any console error."""

import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

NO_CHROMIUM = (
    "no Chromium found: install it with your package manager, "
    "or run `.venv/bin/playwright install chromium`"
)
QUIET = ["--disable-background-networking", "--disable-component-update"]
NAMES = ("chromium", "chromium-browser", "google-chrome")
# All that a widget shows, less its controls.
DRAWING = """(el) => {
  const copy = el.cloneNode(true);
  copy.querySelectorAll("button, input, select, .mha-value").forEach((n) => n.remove());
  return copy.innerHTML + [...el.querySelectorAll("canvas")].map((c) => c.toDataURL());
}"""
# Press controls until one changes the drawing. Each widget's own test goes deeper.
RESPONDS = """async (el) => {
  const drawing = DRAWING;
  const before = drawing(el);
  for (const control of el.querySelectorAll("button, input[type=range]")) {
    if (control.type === "range") {
      control.value = control.value === control.max ? control.min : control.max;
      control.dispatchEvent(new Event("input", { bubbles: true }));
    } else control.click();
    await new Promise(requestAnimationFrame);
    if (drawing(el) !== before) return true;
  }
  return false;
}""".replace("DRAWING", DRAWING)


@pytest.fixture(scope="session")
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        paths = [*map(shutil.which, NAMES), playwright.chromium.executable_path]
        path = next((path for path in paths if path and Path(path).exists()), None)
        if path is None:
            pytest.skip(NO_CHROMIUM)
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium):
    """open_page(url, width=1280, dark=False, touch=False) -> Page.

    `page.faults` gathers console errors and outside requests, and must end empty.
    """
    pages = []

    def open_page(url, width=1280, dark=False, touch=False):
        context = chromium.new_context(
            viewport={"width": width, "height": 844},
            color_scheme="dark" if dark else "light",
            has_touch=touch,
        )
        page = context.new_page()
        page.faults = faults = []
        pages.append(page)

        def on_console(message):
            if message.type == "error":
                faults.append(f"{message.text} ({message.location['url']})")

        def refuse(route):
            faults.append(f"outside request: {route.request.url}")
            route.abort()

        page.on("console", on_console)
        page.on("pageerror", lambda error: faults.append(str(error)))
        context.route(is_outside, refuse)
        page.goto(url)
        return page

    yield open_page
    faults = [fault for page in pages for fault in page.faults]
    for page in pages:
        page.context.close()
    assert not faults


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Serve a folder on loopback, and give its address."""
    handler = partial(QuietHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def widget_server(tmp_path_factory):
    """On file://, Chromium sometimes loses localStorage across a quick reload."""
    folder = tmp_path_factory.getbasetemp()
    (folder / "favicon.ico").touch()  # a 404 would be a console error
    with serving(folder) as url:
        yield url


@pytest.fixture
def open_widget(open_page, tmp_path, widget_server):
    """open_widget(widget, **as for open_page) -> Page, from its to_html()."""

    def open_widget(widget, **options):
        path = tmp_path / f"widget{len(list(tmp_path.iterdir()))}.html"
        path.write_text(
            '<!doctype html><meta name="color-scheme" content="light dark">'
            f'<meta charset="utf-8">{widget.to_html()}',
            "utf-8",
        )
        page = open_page(f"{widget_server}/{tmp_path.name}/{path.name}", **options)
        page.wait_for_selector("[data-ready]")
        settle(page)
        return page

    return open_widget


def is_outside(url):
    parts = urlsplit(url)
    return parts.scheme.startswith("http") and parts.hostname != "127.0.0.1"


def settle(page):
    """Wait for drawing that a widget put off until it knew its width."""
    page.evaluate(
        "async () => { for (let i = 0; i < 3; i++) "
        "await new Promise(requestAnimationFrame) }"
    )


def state(page, key):
    """A trait of the page's first widget, as the browser has it."""
    return page.locator("[data-ready]").first.evaluate(
        "(el, key) => el.model.get(key)", key
    )


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def touch_drag(page, start, end):
    """Drag one finger between two (x, y) points. The page needs touch=True."""
    session = page.context.new_cdp_session(page)
    middle = [(a + b) / 2 for a, b in zip(start, end, strict=True)]
    for kind, points in [
        ("touchStart", [start]),
        ("touchMove", [middle]),
        ("touchMove", [end]),
        ("touchEnd", []),
    ]:
        touches = [{"x": x, "y": y} for x, y in points]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})
    settle(page)
