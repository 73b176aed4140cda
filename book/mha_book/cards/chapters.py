"""Find the flash cards in a chapter: its spoken answer, and its follow-ups."""

import html
import json
import re
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

# Only what outlines a chapter. A fence counts because a "# comment" in one is no title.
OUTLINE = MarkdownIt("zero").enable(["heading", "blockquote", "fence", "emphasis"])

TITLE = re.compile(r"(\d+)\. (.+)")
QUOTED = re.compile(r'["“](.+)["”]', re.DOTALL)
CARD_ID = re.compile(r"<!--\s*card\s+([\w-]+)\s*-->")
# A fold is HTML, which a Markdown parser passes over without pairing its tags.
FOLD = re.compile(
    r"<details>\s*<summary>(.+?)</summary>((?:(?!<details>).)+?)</details>", re.DOTALL
)


def read_chapter(path: Path) -> list[dict[str, Any]]:
    """The fields of each `Card` in the notebook at `path`, in order.

    Raises:
        ValueError: The chapter is malformed.
    """
    text = _prose(path)
    lines = text.split("\n")
    blocks = SyntaxTreeNode(OUTLINE.parse(text)).children

    def lacks(what: str) -> ValueError:
        return ValueError(f"{path.name} needs {what}. See chapter 1 for the form.")

    def section(heading: str) -> list[SyntaxTreeNode]:
        for i, block in enumerate(blocks):
            if block.tag == "h2" and _text(block) == heading:
                return list(takewhile(lambda b: b.tag != "h2", blocks[i + 1 :]))
        raise lacks(f"a section headed '## {heading}'")

    titles = (TITLE.fullmatch(_text(block)) for block in blocks if block.tag == "h1")
    title = next(filter(None, titles), None)
    if not title:
        raise lacks("a title such as '# 1. One head'")

    def card(line: str, question: str, answer: str, spoken: bool) -> dict[str, Any]:
        question = html.unescape(" ".join(CARD_ID.sub("", question).split()))
        if not question or not answer.strip():
            raise lacks(f"both a question and an answer on the card {question!r}")
        if not (given := CARD_ID.search(line)):
            raise lacks(f"an id of the form <!-- card my-id --> after {question!r}")
        return {
            "chapter": int(title[1]),
            "title": title[2],
            "question": question,
            "answer": answer.strip(),
            "spoken": spoken,
            "id": given[1],
        }

    speeches = [
        card(_text(prompt), question[1], _text(quotation), spoken=True)
        for prompt, quotation in pairwise(section("Say this out loud"))
        if quotation.tag == "blockquote"
        and any(node.tag == "strong" for node in prompt.walk())
        and (question := QUOTED.search(_text(prompt)))
    ]
    if not speeches:
        raise lacks('a **"question"** and then a quotation under "Say this out loud"')

    ranges = [block.map for block in section("Follow-ups to expect") if block.map]
    source = "\n".join(lines[ranges[0][0] : ranges[-1][1]]) if ranges else ""
    folds = FOLD.findall(source)
    if len(folds) != max(source.count("<details"), source.count("<summary")):
        raise lacks("<details>, <summary> and their closing tags on each follow-up")
    return speeches + [card(q, q, a, spoken=False) for q, a in folds]


def _prose(path: Path) -> str:
    """A notebook's Markdown cells, as one document."""
    try:
        cells = json.loads(path.read_text("utf-8"))["cells"]
        prose = [cell["source"] for cell in cells if cell["cell_type"] == "markdown"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path.name} is not a notebook: {error!r}. "
            "Restore it, or move it out of the folder."
        ) from error
    return "\n\n".join("".join(source) for source in prose)


def _text(block: SyntaxTreeNode) -> str:
    """A block's paragraphs as they were typed, less the `#` or `>` before them."""
    return "\n\n".join(token.content for token in block.to_tokens() if token.content)
