"""Reading cards from the chapters, and writing them as an Anki deck."""

import base64
import html
import io
import json
import re
import sqlite3
import sys
import zipfile
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mha_book.cards import Card, load_cards, pack_cards, paragraphs
from mha_book.cards.anki import deck_bytes, deck_link
from tests.book.pages import BOOK, CHAPTERS, prose

OPENING = '## Say this out loud\n\n**"What is {}?"** {}\n\n> One\n> thing.\n>\n> More.'
FOLD = "<details>\n<summary>{}</summary>\n\n{}\n\n</details>"

# Readers' saved progress and Anki notes are filed under these.
PUBLISHED_IDS = """
13ce13e80381 e4456cd61fa4 feccb53b35db 8157c3d8040a d3c96f6cee1d 84c8f5c7dad5
06771330d1e0 6aedae3486a8 56700d61e7a6 3981df396d04 cd46bf97574c 6dce956bdc12
e34f7ec72910 6f6bf46d508c aa05cd8ff4c9 c5ef809773b0 dd0561ef71f4 e6837a8e4c2d
4311b4f265f0 da57995e87bd f5ce5e6c61da 13b1e9afad5b 11577a87a02d 80e225651e57
31360ba63b26 1d92a50966ef 16737deb6533 f1fa65f6f860 3df0381b86d2 416b22ae6f1f
43874702e646 09475cf434a2 033defd1f3e4 d21bed8d61f6 0f38a0767491 900d31c558d5
16f6c600b18f de3c95b9b4ef 6067d1330c7b 763e0600a277 44f68c8f29b2 5b3ba782a518
c01e6f69e0c2 b68fcc8b79f6 fa04cc002780 ad037ebd62d6 3ced66ba7045 472b581fb477
1cc95140696e 6a42a2fd27ff cd06df11a16c 1927e88e69d2 b254904a267a ad58ac00921a
4a8315d8da89 f726fcc6345d d903ccdebe9a 9d4d459fa9ea 1ba3abbc8ae6 30c6be154d7d
b1133e97fb10 c9ee5e68019e 47e6a736df1e b12ef607c1e5 5b5f0b13cec8 f9a8019c0c28
7a11f510c71f 7f56a5dc7363 c1398ac89776 27ceb4d09348 627133e8324f 3efe029d9164
3881fc56e6f9 3251b65ccfb3 137aca172558 1027a87e2a30 fbd392de6370 c61f93ad2a64
a6b4c6fdbea9 1e417c999689 efdeee2c63bf b475dfcf8465 c5eba34d0cec 69819c65c958
0b65538f40db 5bdeec3d95ca d8d1a76b4e4b 61e91f1798a3 caa08731b6e5
attention-in-a-transformer modern-attention why-qk-norm qk-norm-or-soft-capping
local-and-global-layers sink-or-gate why-yarn sinks-from-logsumexp
"""


def write_chapter(folder, number, follow_ups, edit=lambda text: text):
    """Follow-ups are (question, answer). Their ids are 1-a, 1-b... in chapter 1."""
    parts = [f"# {number}. Title", FOLD.format("Not a card?", "No.")]
    parts += [OPENING.format(number, f"<!-- card {number} -->")]
    parts += ["## Follow-ups to expect"]
    for letter, (question, answer) in zip("abc", follow_ups, strict=False):
        parts += [FOLD.format(f"{question} <!-- card {number}-{letter} -->", answer)]
    parts += ["## Your turn", FOLD.format("Hint", "Not a card either.")]
    cells = [{"cell_type": "markdown", "source": [edit(part)]} for part in parts]
    cells.insert(1, {"cell_type": "code", "source": "## Say this out loud"})
    (folder / f"{number:02}_x.ipynb").write_text(json.dumps({"cells": cells}))


def test_the_packed_cards_are_up_to_date():
    fix = "Run `make cards`, and commit book/mha_book/cards/cards.json."
    assert load_cards() == load_cards(BOOK), fix


def test_packed_cards_load_as_they_were_written(tmp_path, monkeypatch):
    monkeypatch.setattr("mha_book.cards.PACKED", tmp_path / "cards.json")
    write_chapter(tmp_path, 1, [("√d?", "<b>a</b>")])
    pack_cards(tmp_path)
    assert load_cards() == load_cards(tmp_path)


def test_every_chapter_gives_all_its_cards():
    cards = load_cards(BOOK)
    assert len(cards) >= 60
    for name in CHAPTERS:
        own = [card for card in cards if card.chapter == int(name[:2])]
        text = prose(name).split("## Say this out loud")[1].split("## Your turn")[0]
        assert [c.spoken for c in own] == [True] + [False] * text.count("<summary>")
        assert all(c.answer.splitlines()[-1] in text for c in own)


def test_every_published_card_keeps_its_id():
    lost = set(PUBLISHED_IDS.split()) - {card.id for card in load_cards(BOOK)}
    assert not lost, (
        "Readers' progress is filed under these ids. Put each <!-- card ID --> back."
    )


def test_every_card_stands_alone_and_uses_only_what_a_card_can_show():
    for card in load_cards(BOOK):
        spans = [s for p in paragraphs(card.answer) for s in p if isinstance(s, str)]
        left_over = r"[$`]|\*\*|\]\(|</?[a-z]+>|\b(?:see|shown|figure|cell) above\b"
        assert not re.search(left_over, " ".join([card.question, *spans])), card
        assert not re.search(r"(?m)^(?:[-*|]|\d+\.) ", card.answer), card


def test_only_the_two_sections_are_read(tmp_path):
    write_chapter(tmp_path, 3, [("Is a &lt; b?", "Yes.")])
    assert load_cards(tmp_path) == [
        Card(3, "Title", "What is 3?", "One\nthing.\n\nMore.", spoken=True, id="3"),
        Card(3, "Title", "Is a < b?", "Yes.", id="3-a"),
    ]


def test_a_comment_in_a_code_block_is_no_heading(tmp_path):
    code = "```python\n# 2. Scale\n## Follow-ups to expect\n```\n\n# 1. Title"
    write_chapter(tmp_path, 1, [("A?", "a")], lambda t: t.replace("# 1. Title", code))
    assert load_cards(tmp_path)[1:] == [Card(1, "Title", "A?", "a", id="1-a")]


def test_a_fold_may_be_on_one_line_and_hold_html(tmp_path):
    fold = "<details><summary>`A`?<!--card x--></summary><b>a</b></details>"
    write_chapter(tmp_path, 1, [], lambda t: t.replace("expect", f"expect\n{fold}"))
    assert load_cards(tmp_path)[1:] == [Card(1, "Title", "`A`?", "<b>a</b>", id="x")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("# 1. Title", "# Title", "a title"),
        ("## Follow-ups", "## Questions", "Follow-ups to expect"),
        ('**"What', "What", "a quotation"),
        ("**", "", "a quotation"),
        ("\n>", "\n", "a quotation"),
        ("first\n\n</details>", "first", "closing tags"),
        ("first", "", "both a question and an answer"),
        ("card 1-b", "card 1-a", "so does chapter 1"),
        ("card 1-b", "crad 1-b", "an id of the form .* after 'B"),
        ("<!-- card 1-b -->", "", "an id of the form .* after 'B"),
        ("<!-- card 1 -->", "", "an id of the form .* after 'What is 1"),
    ],
)
def test_a_malformed_card_is_an_error_and_never_dropped(tmp_path, old, new, message):
    pairs = [("A?", "first"), ("B?", "second")]
    write_chapter(tmp_path, 1, pairs, lambda text: text.replace(old, new))
    with pytest.raises(ValueError, match=f"01_x.ipynb .*{message}"):
        load_cards(tmp_path)


def test_missing_or_broken_chapters_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="has none"):
        load_cards(tmp_path)
    for broken in ("{", "[]", '{"cells": [{}]}'):
        (tmp_path / "01_x.ipynb").write_text(broken)
        with pytest.raises(ValueError, match="01_x.ipynb is not a notebook.*Restore"):
            load_cards(tmp_path)


def test_marks():
    assert paragraphs("**1 `GiB`** is\n`2**30 &lt;`\n\n2 * 3 * 4, *not* d\\_h") == [
        [("strong", ["1 ", ("code", ["GiB"])]), " is ", ("code", ["2**30 &lt;"])],
        ["2 * 3 * 4, ", ("em", ["not"]), " d_h"],
    ]


@pytest.mark.parametrize(
    "text",
    [
        "__init__ and _private_",
        "<b>a</b> <!-- b --> <https://example.invalid>",
        "[a](b) ![c](d)",
        "[a]: b",
        "# a",
        "> a",
        "1. a",
    ],
)
def test_all_other_markup_stays_text(text):
    assert ["".join(spans) for spans in paragraphs(text)] == [text]


@given(st.text("ab_<>/[]{}√ᵀ· \n", min_size=1).filter(str.strip))
def test_text_with_no_marks_keeps_every_word(text):
    assert " ".join("".join(p) for p in paragraphs(text)).split() == text.split()


def query(deck, sql, folder):
    with zipfile.ZipFile(io.BytesIO(deck)) as package:
        path = package.extract("collection.anki2", folder)
    with closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


def test_the_deck_has_one_card_for_each_in_order(tmp_path):
    cards = load_cards()
    sql = "select flds, tags from cards join notes on nid = notes.id order by due"
    rows = query(deck_bytes(cards), sql, tmp_path)
    for card, (fields, tags) in zip(cards, rows, strict=True):
        question, answer, chapter = fields.split("\x1f")
        assert html.unescape(question) == card.question
        shown = html.unescape(re.sub(r"<[^>]+>", "", answer))
        assert re.sub(r"[\s*`\\]", "", shown) == re.sub(r"[\s*`\\]", "", card.answer)
        assert html.unescape(chapter) == f"{card.chapter}. {card.title}"
        assert f"attention::chapter_{card.chapter:02}" in tags.split()


def test_a_note_keeps_its_identity_however_its_card_is_reworded_or_moved(tmp_path):
    """Anki files a reader's history under these numbers, which were released."""
    sql = "select guid, mid, did from notes join cards on nid = notes.id order by due"
    card = Card(1, "Title", "A?", "a", id="13ce13e80381")
    later = replace(card, chapter=2, title="Other", question="B?", answer="b")
    for cards in ([card], [replace(card, id="new"), later]):
        *others, note = query(deck_bytes(cards), sql, tmp_path)
        assert (
            note == ("n:0&[kvD>9", 1_927_460_358, 1_684_302_917) and note not in others
        )


def test_text_stays_text_in_the_deck(tmp_path):
    text = "<img src=x onerror=alert(1)> [sound:x.mp3] [latex]x[/latex] a<b & c"
    deck = deck_bytes([Card(1, text, text, f"{text}\x1f`{text}`", id="x")])
    [(fields,)] = query(deck, "select flds from notes", tmp_path)
    assert set(re.findall(r"</?(\w+)", fields)) == {"p", "code"} and "[" not in fields
    question, answer, _ = map(html.unescape, fields.split("\x1f"))
    assert (question, answer) == (text, f"<p>{text} <code>{text}</code></p>")


def test_a_live_notebook_embeds_the_deck_or_says_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.delenv("MHA_LAB_STATIC", raising=False)
    cards = [Card(1, "Title", "A?", "a", id="1-a")]
    deck = base64.b64decode(re.search(r'base64,([^"]+)', deck_link(cards).data)[1])
    assert query(deck, "select sfld from notes", tmp_path) == [("A?",)]
    monkeypatch.setitem(sys.modules, "genanki", None)
    with pytest.raises(ImportError, match="pip install genanki"):
        deck_link(cards)
