"""The page of cards: on the site, after a chapter is edited, and away from the book."""

import shutil
import textwrap
from types import SimpleNamespace

import nbformat
import pytest

from mha_book.cards import load_cards
from mha_book.figures.drills import KINDS
from tests.book.pages import BOOK, SITE
from tests.book.test_publishing import RUN_NOTEBOOK, stranger  # noqa: F401
from tests.browser import state
from tests.cards.test_cards import query, write_chapter


def test_a_change_to_the_chapters_reaches_the_page_and_the_deck(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BOOK / "_ext")
    monkeypatch.setattr("mha_book.cards.PACKED", tmp_path / "cards.json")
    from book_interview import QUESTIONS, refresh_cards, write_deck

    env = SimpleNamespace(found_docs={QUESTIONS})
    builder = SimpleNamespace(format="html")
    app = SimpleNamespace(srcdir=tmp_path, outdir=tmp_path, env=env, builder=builder)
    (book := tmp_path / "book").mkdir()
    (deck := book / "interview/attention.apkg").parent.mkdir()
    for change in (
        lambda: write_chapter(book, 1, [("A?", "old")]),
        lambda: write_chapter(book, 1, [("A?", "new")]),
        lambda: write_chapter(book, 2, []),
        (book / "01_x.ipynb").unlink,
    ):
        change()
        assert refresh_cards(app, env) == [QUESTIONS]
        assert refresh_cards(app, env) == []
        assert load_cards() == load_cards(book)
        write_deck(app, None)
        notes = query(deck.read_bytes(), "select flds from notes", tmp_path)
        for card, (fields,) in zip(load_cards(book), notes, strict=True):
            assert card.question in fields and card.answer.split()[-1] in fields
    # Without this, reading the page again would take its old outputs from the cache.
    notebook = nbformat.read(BOOK / "interview/questions.ipynb", 4)
    assert notebook.metadata.mystnb.execution_mode == "force"


@pytest.mark.site
def test_the_site_has_every_card_and_the_deck(open_page, site_url, tmp_path):
    cards = load_cards(BOOK)
    page = open_page(f"{site_url}/book/interview/questions.html")
    page.wait_for_selector("[data-widget=FlashCards][data-ready]")
    assert [card["id"] for card in state(page, "cards")] == [card.id for card in cards]
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the Anki deck").click()
    assert download.value.suggested_filename == "attention.apkg"
    deck = download.value.path().read_bytes()
    assert query(deck, "select count(*) from notes", tmp_path) == [(len(cards),)]


@pytest.mark.site
@pytest.mark.parametrize(
    ("link", "menu", "choice"),
    [("chapters 6 to 9", "Up to", "9"), (KINDS["speed"], "Drill", KINDS["speed"])],
)
def test_the_plans_links_land_on_their_widget(open_page, site_url, link, menu, choice):
    from playwright.sync_api import expect

    page = open_page(f"{site_url}/book/interview/plan.html", width=390)
    page.get_by_role("link", name=link).click()
    control = page.get_by_label(menu, exact=True)
    expect(control).to_have_value(choice, timeout=30_000)
    expect(control).to_be_in_viewport()


@pytest.mark.site
def test_it_runs_alone_with_the_wheel_and_no_genanki(stranger):  # noqa: F811
    for pattern in ("interview/questions.ipynb", "*.whl"):
        shutil.copy(*(SITE / "notebooks").glob(pattern), stranger.folder)
    (stranger.packages / "genanki.py").write_text("raise ImportError")
    notebook = nbformat.read(stranger.folder / "questions.ipynb", 4)
    proof = f"""
        import sys, mha_book, mha_lab
        assert all(p.__file__.startswith(sys.prefix) for p in (mha_book, mha_lab))
        assert "genanki" not in sys.modules
        assert [card.id for card in cards] == {[card.id for card in load_cards()]}
    """
    notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(proof)))
    nbformat.write(notebook, stranger.folder / "questions.ipynb")
    run = stranger(RUN_NOTEBOOK, "questions.ipynb")
    assert run.returncode == 0, run.stderr
