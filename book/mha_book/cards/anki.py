"""The flash cards as an Anki deck."""

import base64
import html
import io
from collections.abc import Sequence

from IPython.display import HTML

from mha_book.cards import Card, Span, paragraphs
from mha_lab.notebook import is_static

FILE_NAME = "attention.apkg"

# Anki knows a deck and a note type by these numbers, and a note by its guid. While
# they stay the same, importing a newer deck updates the cards and keeps their history.
# A note type with other fields needs a new number, and the next version in its name.
DECK_ID = 1_684_302_917
NOTE_TYPE_ID = 1_927_460_358
NOTE_TYPE = "mha_lab card, version 1"

FRONT = '<div class="tex2jax_ignore mathjax_ignore"><b>{{Question}}</b></div>'
BACK = (
    '{{FrontSide}}<hr id="answer"><div class="tex2jax_ignore mathjax_ignore">'
    "{{Answer}}<small>Chapter {{Chapter}}</small></div>"
)
STYLE = ".card { max-width: 36em; margin: 1em auto; font: 19px/1.5 sans-serif; }"


def deck_bytes(cards: Sequence[Card]) -> bytes:
    """The contents of an .apkg file with one note for each card, tagged by chapter.

    Raises:
        ImportError: genanki is not installed.
    """
    try:
        import genanki
    except ImportError as error:
        raise ImportError(
            "Run `%pip install genanki`, or download the deck from the book's site."
        ) from error

    note_type = genanki.Model(
        NOTE_TYPE_ID,
        NOTE_TYPE,
        fields=[{"name": name} for name in ("Question", "Answer", "Chapter")],
        templates=[{"name": "Card", "qfmt": FRONT, "afmt": BACK}],
        css=STYLE,
    )
    deck = genanki.Deck(DECK_ID, "Attention, from one head to FlashAttention")
    for position, card in enumerate(cards):
        answer = "".join(_html(("p", spans)) for spans in paragraphs(card.answer))
        kind = "spoken" if card.spoken else "follow_up"
        note = genanki.Note(
            note_type,
            [_html(card.question), answer, _html(f"{card.chapter}. {card.title}")],
            tags=[f"attention::chapter_{card.chapter:02}", f"attention::{kind}"],
            guid=genanki.guid_for("mha_lab", card.id),
            due=position,  # new cards come in the book's order
        )
        deck.add_note(note)
    file = io.BytesIO()
    genanki.Package(deck).write_to_file(file)
    return file.getvalue()


def deck_link(cards: Sequence[Card]) -> HTML:
    """A download link. The site has the file beside the page; a notebook embeds it."""
    if is_static():
        address = FILE_NAME
    else:
        encoded = base64.b64encode(deck_bytes(cards)).decode()
        address = f"data:application/octet-stream;base64,{encoded}"
    return HTML(
        f'<p class="mha"><a href="{address}" download="{FILE_NAME}">'
        f"Download the Anki deck</a> ({len(cards)} cards)</p>"
    )


def _html(span: Span) -> str:
    if isinstance(span, str):
        # A field is HTML, in which Anki also acts on [sound:...] and [latex].
        return html.escape(span).replace("[", "&#91;")
    tag, inside = span
    return f"<{tag}>{''.join(map(_html, inside))}</{tag}>"
