"""Flash cards. Each is written in a chapter, and the package ships a generated copy."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from mha_book.cards.chapters import read_chapter

CHAPTER_FILES = "[0-9][0-9]_*.ipynb"
PACKED = Path(__file__).with_name("cards.json")

# With no rule for HTML, links or images, these stay the text that was typed.
MARKS = MarkdownIt("zero").enable(["backticks", "emphasis", "escape", "entity"])

Span = str | tuple[str, list["Span"]]  # plain text, or (tag, what is inside it)


@dataclass(frozen=True)
class Card:
    """A question and its answer.

    Attributes:
        chapter: The chapter's number.
        title: The chapter's title.
        question: Plain text.
        answer: Markdown, of the kind that `paragraphs` reads.
        spoken: It is the chapter's "Say this out loud", rather than a follow-up.
        id: What saved progress and Anki know the card by. A chapter gives it in a
            comment after the question, so that the card can be reworded or moved and
            keep its history.
    """

    chapter: int
    title: str
    question: str
    answer: str
    spoken: bool = False
    id: str = field(kw_only=True)


def load_cards(folder: Path | str | None = None) -> list[Card]:
    """Every chapter's cards, in the book's order.

    Args:
        folder: Read the chapters there, and not the cards that come with the package.

    Raises:
        FileNotFoundError: There are no chapters there.
        ValueError: A card is malformed or has no id, or two cards have one id.
    """
    if folder is not None:
        return _collect(Path(folder))
    packed = json.loads(PACKED.read_text("utf-8"))
    return [Card(**fields) for fields in packed["cards"]]


def pack_cards(folder: Path | str) -> None:
    """Make the chapters in `folder` the source of what `load_cards()` returns."""
    packed = {
        "note": "Do not edit. `make cards` writes this file from the chapters.",
        "cards": [vars(card) for card in load_cards(folder)],
    }
    text = json.dumps(packed, ensure_ascii=False, indent=1) + "\n"
    if not PACKED.exists() or PACKED.read_text("utf-8") != text:  # it may be in use
        PACKED.write_text(text, "utf-8", newline="\n")


def _collect(folder: Path) -> list[Card]:
    paths = sorted(folder.glob(CHAPTER_FILES))
    if not paths:
        raise FileNotFoundError(
            f"Chapters are named like 01_single_head.ipynb, and {folder} has none. "
            "Name the book's folder, or call load_cards() for the package's own cards."
        )
    cards: dict[str, Card] = {}
    for path in paths:
        for fields in read_chapter(path):
            card = Card(**fields)
            if card.id in cards:
                raise ValueError(
                    f"{path.name} has a card with the id {card.id} ({card.question}), "
                    f"and so does chapter {cards[card.id].chapter}. Give the newer one "
                    "an id of its own, or remove it."
                )
            cards[card.id] = card
    return list(cards.values())


def paragraphs(answer: str) -> list[list[Span]]:
    """Parse `code`, **bold** and *italics*. All else, HTML included, is plain text."""
    texts = [token.content for token in MARKS.parse(answer) if token.type == "inline"]
    # One line each, since Anki ends a field at a control character that split() drops.
    lines = [MARKS.parseInline(" ".join(text.split())) for text in texts]
    return [_spans(SyntaxTreeNode(line).children[0]) for line in lines]


def _spans(parent: SyntaxTreeNode) -> list[Span]:
    spans: list[Span] = []
    for node in parent.children:
        if node.type == "text":
            spans.append(node.content)
        elif node.type == "code_inline":
            spans.append(("code", [node.content]))
        elif "_" in node.markup:  # in these answers, __init__ is a name and not bold
            spans += [node.markup, *_spans(node), node.markup]
        else:
            spans.append((node.tag, _spans(node)))
    return [span for span in spans if span]
