"""What the cards and the drills store stays as it was released.

released_records.json is what `sitting` left in the browser on the first release.
"""

import json
from pathlib import Path

import pytest

from mha_book.figures.drills import Drills
from mha_book.figures.flash_cards import FlashCards
from tests.browser import state
from tests.figures.test_drills import play, solve
from tests.figures.test_flash_cards import (
    CARDS,
    GOT_IT,
    MISSED,
    SHAKY,
    forget,
    press,
    rate,
    reload,
    store,
    tally,
)

RELEASED = Path(__file__).with_name("released_records.json")
STOPPED_CLOCK = "Date.now = () => 1_800_000_000_000"


def sitting(cards, drills):
    """Make every kind of record on these two pages, and return them all."""
    store(cards, {"mha_lab.card.q0": "damaged", "mha_lab.settings.cards": "damaged"})
    reload(cards, STOPPED_CLOCK)
    rate(cards, GOT_IT, MISSED, SHAKY)
    cards.get_by_label("Chapter").select_option("2. Title")
    rate(cards, GOT_IT)
    forget(cards)
    cards.get_by_label("Chapter").select_option("All chapters")
    press(cards, "60 s")

    answer = solve("token", play(drills, [("token", 0, "")])[0]["givens"])
    play(drills, [("token", 0, str(answer))])
    first, second = (page.evaluate("({...localStorage})") for page in (cards, drills))
    return first | second


@pytest.fixture
def released():
    return json.loads(RELEASED.read_text("utf-8"))


def test_a_sitting_stores_the_text_that_the_release_did(open_widget, released):
    assert sitting(open_widget(FlashCards(CARDS)), open_widget(Drills())) == released


def test_the_released_records_open(open_widget, released):
    cards, drills = open_widget(FlashCards(CARDS)), open_widget(Drills())
    for page in (cards, drills):
        store(page, released)
        reload(page, STOPPED_CLOCK)
    assert tally(cards) == "1 known 1 shaky 1 missed 9 new"
    assert state(cards, "seconds") == 60 and cards.locator(".mha-warning").is_hidden()
    press(cards, "Undo")
    assert tally(cards) == "2 known 1 shaky 1 missed 8 new"
    assert state(drills, "kind") == "token"
    assert drills.inner_text(".mha-streak") == "1 in a row"
