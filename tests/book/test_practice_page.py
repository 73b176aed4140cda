"""The editor in Chromium. Python is slow to start, so few tests start it."""

import json

import pytest
from playwright.sync_api import expect

from tests.book.pages import SITE
from tests.book.test_practice import ALL
from tests.book.test_site import serious_faults
from tests.browser import scrolls_sideways

pytestmark = pytest.mark.site
PAGE = "book/interview/practice.html"
SOFTMAX = ALL["softmax"]
PATIENCE = 120_000  # ms; a busy machine must not fail a test


class Editor:
    def __init__(self, page, name=None):
        self.page = page
        if name and page.locator(f"#{name}.mha-listed").count():
            page.evaluate("name => location.hash = name", name)
        mine = f'.mha-editor[data-exercise="{name}"]'
        self.root = page.locator(mine if name else ".mha-interview [data-part=editor]")

    def __getitem__(self, part):
        return self.root.locator(f"[data-part={part}]")

    def focus(self):
        self.root.locator("textarea, .cm-content").click()
        expect(self.root.locator(".cm-content")).to_be_focused()

    def write(self, text):
        self.focus()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(text)

    @property
    def text(self):
        """Read in one step, as CodeMirror may replace the textarea at any moment."""
        return self.root.evaluate(
            """root => root.querySelector("[data-part=code]")?.value ??
              [...root.querySelectorAll(".cm-line")]
                .map(line => line.textContent).join("\\n")"""
        )

    def verdict(self):
        self.root.locator("xpath=self::*[@data-status]").wait_for(timeout=PATIENCE)
        return self.root.get_attribute("data-status"), self["verdict"].inner_text()

    def check(self, text):
        self.write(text)
        self.page.keyboard.press("Control+Enter")
        return self.verdict()


@pytest.fixture
def practice(open_page, site_url):
    """The page. Unless python=True, its worker is an empty script."""

    def practice(python=False, **options):
        page = open_page(f"{site_url}/{PAGE}", **options)
        if not python:
            empty = {"body": "", "content_type": "text/javascript"}
            page.context.route("**/worker.js", lambda route: route.fulfill(**empty))
        return page

    return practice


def stored(page):
    entries = page.evaluate("Object.entries(localStorage)")
    return {k[8:]: text for k, text in entries if k.startswith("mha_lab.")}


def test_a_chapter_loads_nothing_until_used_and_then_names_the_bug(open_page, site_url):
    page = open_page(f"{site_url}/book/01_single_head.html")
    editor = Editor(page, "single_head")
    editor.root.scroll_into_view_if_needed()
    loaded = page.evaluate("performance.getEntriesByType('resource').map(r => r.name)")
    ours = {url.split("/")[-1].split("?")[0] for url in loaded if "/practice/" in url}
    assert ours == {"main.js", "practice.css"} and not page.workers

    solution = ALL["single_head"].solution
    editor.write(solution.replace(" / q.shape[-1] ** 0.5", ""))
    expect(editor["loading"]).to_be_visible()
    editor["check"].click()
    status, report = editor.verdict()
    assert status == "failed" and "scale" in report
    chapter = editor["verdict"].get_by_role("link", name="chapter 1")
    assert chapter.get_attribute("href") == page.url
    pasted = "from mha_lab.practice import check\n"  # as a notebook's cell begins
    solution = pasted + solution + 'check("single_head", single_head)\n'
    assert editor.check(solution)[0] == "passed"
    page.reload()
    assert editor.text == solution
    record = editor.root.locator("[data-standing]")
    expect(record).to_contain_text("Solved · best 0:")
    expect(record).to_contain_text("2 attempts")


def test_every_solution_passes_and_an_interview_runs_to_its_end(practice):
    page = practice(python=True)
    for name, exercise in ALL.items():
        status, report = Editor(page, name).check(exercise.solution)
        assert (status, report.splitlines()[0]) == ("passed", f"{name}: passed")
    expect(page.get_by_text(f"solved {len(ALL)} of {len(ALL)}")).to_be_visible()

    drafts = {k: v for k, v in stored(page).items() if k.startswith("draft.")}
    editor, next_turn = Editor(page), page.locator("[data-part=next]")
    page.get_by_role("button", name="Start the 45 minutes").click()
    next_turn.click()
    assert "def multi_head" in editor.text and "softmax" not in editor.text
    expect(next_turn).to_have_text("Skip this turn")
    assert editor.check(ALL["multi_head"].solution)[0] == "passed"
    expect(next_turn).to_have_text("Next turn")
    next_turn.dblclick()
    expect(page.locator("[data-part=pace]")).to_contain_text("Turn 3 of 7")
    assert "no assert yet" in editor.check(ALL["multi_head"].solution)[1]
    expect(next_turn).to_have_text("Skip this turn")
    editor.check(ALL["multi_head"].solution + "\n" * 40 + "assert multi_head")
    expect(next_turn).to_have_text("Next turn")
    for part in ("verdict", "clock"):  # though the editor is at its tallest
        expect(page.locator(f".mha-interview [data-part={part}]")).to_be_in_viewport()
    page.clock.set_fixed_time(page.evaluate("Date.now()") / 1000 + 46 * 60)
    page.reload()
    expect(page.locator("[data-part=clock]")).to_contain_text("Time is up")
    for _ in range(5):
        next_turn.click()
    expect(page.locator("[data-part=score]")).to_contain_text("passed 2 of 6 turns")
    assert drafts.items() <= stored(page).items()
    page.get_by_role("link", name="Practise").last.click()
    expect(Editor(page, "flash")["check"]).to_be_visible()


def test_accidents_are_explained_and_the_draft_survives(practice):
    page = practice(python=True, width=390, dark=True, touch=True)
    page.clock.install()
    editor = Editor(page, "softmax")
    markup = "<img src=x onerror=alert(1)>"
    status, report = editor.check(
        f"import einops\nprint('{markup}')\n"
        f"def softmax(x):\n    raise ValueError('{markup}')"
    )
    assert status == "failed" and markup in report and "line 4" in report
    assert editor["printed"].inner_text().strip() == markup
    assert not editor.root.locator("img").count()
    assert "raise ValueError" in editor.root.locator(".mha-faulty").inner_text()
    size = "node => getComputedStyle(node).fontSize"
    assert editor.root.locator(".cm-content").evaluate(size) == "16px"
    overflows = "node => node.scrollWidth > node.clientWidth"
    assert not editor.root.locator(".cm-scroller").evaluate(overflows)
    assert not scrolls_sideways(page) and not serious_faults(page)

    hoard = "import numpy as np\nx = []\nwhile True: x.append(np.empty(10**7))"
    for source, words in [
        (hoard, "more memory than the editor has"),
        ("import numpy as np\nnp.ones((10**6, 10**6))", "more memory"),
        ("while True: print('x')", "printed more than"),
        ("def softmax(x):\n    while True: pass", "undecided"),
        ("def f(): f()\nf()", "RecursionError"),
        ("import torch", "download the notebook"),
    ]:
        assert words in editor.check(source)[1]
    link = editor["verdict"].get_by_role("link", name="download the notebook")
    assert link.get_attribute("href").endswith("notebooks/09_flash_attention.ipynb")

    endless = "print('before')\nwhile True: pass"
    for stop in (lambda: page.clock.fast_forward(11_000), editor["stop"].click):
        editor.write(endless)
        editor["check"].click()
        expect(editor["printed"]).to_contain_text("before", timeout=PATIENCE)
        stop()
        status, message = editor.verdict()
        assert status == "stopped" and message.startswith("Stopped")
        assert editor.text == endless


def test_the_page_says_why_python_cannot_start(open_page, practice):
    editor = Editor(open_page((SITE / PAGE).as_uri()), "softmax")
    status, message = editor.check(SOFTMAX.solution)
    assert status == "stopped" and "file://" in message and "make serve" in message

    page = practice(python=True)
    page.context.route("**/*.wasm", lambda route: route.fulfill(status=404))
    message = Editor(page, "softmax").check(SOFTMAX.solution)[1]
    assert "pyodide.asm.wasm could not be downloaded (HTTP 404)" in message
    assert "attempts.softmax" not in stored(page)
    page.faults.clear()  # the 404


def test_keyboard_hints_and_reset(practice):
    page = practice()
    editor, keyboard = Editor(page, "softmax"), page.keyboard
    editor.write("def f():")
    keyboard.type("\nx = 1 / 2\n")  # Sphinx has a use for "/" too
    keyboard.press("Tab")
    mine = "def f():\n    x = 1 / 2\n        "
    assert editor.text == mine
    keyboard.press("Escape")
    keyboard.press("Tab")
    expect(editor["check"]).to_be_focused()

    folds = editor.root.locator("summary:visible")
    for shown in range(1, len(SOFTMAX.hints) + 1):
        expect(folds).to_have_count(shown)
        folds.last.press("Enter")
    expect(folds.last).to_have_text("Solution in NumPy")

    editor["reset"].click()
    assert editor.text == SOFTMAX.template
    expect(folds).to_have_count(1)
    editor.root.get_by_role("button", name="Undo reset").click()
    assert editor.text == mine
    editor["reset"].click()
    page.reload()  # the address has followed the open exercise
    editor["earlier"].select_option(label="Draft 1: 2 lines")
    assert editor.text == mine


def test_two_tabs_share_a_draft(practice):
    first = practice()
    # No two readings are the same, as when the clock ticks in the middle of an edit.
    first.evaluate("() => { let ms = 0; performance.now = () => ++ms }")
    second = first.context.new_page()
    second.goto(first.url)
    left, right = Editor(first, "gqa"), Editor(second, "gqa")
    left.write("one = 1")
    expect(right["code"]).to_have_value("one = 1")
    assert set(stored(first)) == {"draft.gqa"}  # nothing was set aside as damaged
    right.write("two = 2")
    expect(left.root.locator(".cm-content")).to_have_text("two = 2")


def test_storage_that_is_blocked_damaged_or_newer_loses_nothing(practice):
    page = practice()
    records = {"draft.gqa": '{"version":1,"text', "draft.rope": '{"version":9}'}
    for key, text in records.items():
        page.evaluate("([k, v]) => localStorage['mha_lab.' + k] = v", [key, text])
    for name in ("gqa", "rope"):
        Editor(page, name).write("x = 1")
    now = stored(page)
    assert set(records.values()) <= set(now.values()) and "x = 1" in now["draft.gqa"]
    expect(Editor(page, "rope")["warning"]).to_contain_text("A newer edition")

    page.add_init_script("Storage.prototype.setItem = () => { throw new Error() }")
    page.reload()
    editor = Editor(page, "softmax")
    editor.write("y = 2")
    expect(editor["warning"]).to_contain_text("blocked or full")
    assert editor.text == "y = 2"
    page.faults.clear()  # the theme cannot store its own settings either


def test_export_and_import(practice):
    def load(page, text):
        outcome = page.locator("[data-part=outcome]")
        outcome.evaluate("node => node.textContent = ''")
        file = {"name": "p.json", "mimeType": "text/plain", "buffer": text.encode()}
        page.locator("[data-part=file]").set_input_files(file)
        expect(outcome).not_to_be_empty()
        return outcome.inner_text()

    def put(page, key, **fields):
        record = json.dumps({"version": 1} | fields)
        page.evaluate("([k, v]) => localStorage['mha_lab.' + k] = v", [key, record])

    laptop, phone = practice(), practice()
    for page, n, rating in [(laptop, 1, "known"), (phone, 2, "missed")]:
        Editor(page, "gqa").write(f"x = {n}")
        attempt = {"at": n, "status": "passed", "seconds": 60 * n, "helped": False}
        put(page, "attempts.gqa", list=[attempt])
        put(page, "card.both", rating=rating, streak=0, due=0)
    put(laptop, "card.old", rating="shaky", streak=0, due=5)
    put(laptop, "card.new", version=2, rating="known", streak=1, due=5, misses=3)
    with laptop.expect_download() as download:
        laptop.get_by_role("button", name="Export").click()
    text = download.value.path().read_text("utf-8")
    file, before = json.loads(text), stored(phone)

    def with_record(key, record):
        return json.dumps(file | {"records": file["records"] | {key: record}})

    for bad, cause in [
        ("", "empty"),
        ("PK\x03\x04", "not a progress file"),
        ('{"cells": []}', "not a progress file"),
        (text[:-30], "cut short"),
        (json.dumps(file | {"version": 2}), "newer edition"),
        (json.dumps(file | {"version": "1"}), "not a version number"),
        (json.dumps(file | {"records": []}), "no “records”"),
        (with_record("card.z", {"version": 99}), "“card.z” has version 99"),
        (with_record("draft.z", {"version": 1, "text": 5}), "“draft.z” cannot be"),
    ]:
        assert cause in load(phone, bad)
        assert stored(phone) == before

    assert "Imported 4 records" in load(phone, "\ufeff" + text.replace("\n", "\r\n"))
    assert "Imported 0 records" in load(phone, text)
    after = stored(phone)
    assert after["card.both"] == before["card.both"]
    for key in ("card.old", "card.new"):
        assert json.loads(after[key]) == json.loads(stored(laptop)[key])
    expect(phone.locator("#gqa > summary")).to_contain_text("best 1:00 · 2 attempts")
    editor = Editor(phone, "gqa")
    assert editor.text == "x = 2"
    editor["earlier"].select_option(index=1)
    assert editor.text == "x = 1"
