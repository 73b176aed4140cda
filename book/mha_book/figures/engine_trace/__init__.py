"""Chapter 17's figure: an inference engine's requests and pages, a step at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import traitlets

from mha_book.figures.base import assets
from mha_lab import _checks
from mha_lab.widgets.base import BookWidget

NAMES = "ABCDEF"  # each request has a colour of its own
Record = dict[str, Any]
_UNSEEN: Record = {"state": "absent", "table": [], "chunk": [0, 0], "reply": ""}


class EngineTrace(BookWidget):
    """Replays what an engine did. It schedules nothing itself.

    Args:
        trace: A snapshot of each forward pass. Its `"cached"` lists the pages in the
            prefix index. Its `"requests"` has a dict for each request so far, in order
            of arrival: the `"state"` (`"waiting"`, `"running"` or `"done"`), the block
            `"table"`, the `"chunk"` of positions computed as `[start, stop]`, the
            count of `"tokens"` before the pass, and the `"reply"` after it, as text.
        labels: What each request asks. Six at most.
        pages: The pages in the pool.
        page_size: The slots in a page.
        budget: The most tokens in one pass.
        max_batch: The most requests in one pass.
    """

    _esm, _css = assets(__file__)

    step = traitlets.Int(0).tag(sync=True)
    frames = traitlets.List(traitlets.Dict()).tag(sync=True)
    labels = traitlets.List(traitlets.Unicode()).tag(sync=True)
    page_size = traitlets.Int().tag(sync=True)
    budget = traitlets.Int().tag(sync=True)

    def __init__(
        self,
        trace: Sequence[Record],
        labels: Sequence[str],
        *,
        pages: int,
        page_size: int,
        budget: int,
        max_batch: int,
    ) -> None:
        pages = _checks.positive_int("pages", pages)
        page_size = _checks.positive_int("page_size", page_size)
        budget = _checks.positive_int("budget", budget)
        max_batch = _checks.positive_int("max_batch", max_batch)
        _check(trace, labels, pages)
        frames, before = [], {"requests": [_UNSEEN] * len(labels), "cached": []}
        for snapshot in trace:
            unseen = [_UNSEEN] * (len(labels) - len(snapshot["requests"]))
            now = snapshot | {"requests": [*snapshot["requests"], *unseen]}
            events = [*_changes(before, now), *_notes(now, budget, max_batch)]
            frames.append(
                {
                    "requests": now["requests"],
                    "pages": [_page(now, page, page_size) for page in range(pages)],
                    "events": [{"kind": k, "text": t} for k, t in events],
                }
            )
            before = now
        super().__init__(
            frames=frames, labels=list(labels), page_size=page_size, budget=budget
        )

    @traitlets.validate("step")
    def _keep_step_in_range(self, proposal: Any) -> int:
        return min(max(proposal["value"], 0), len(self.frames) - 1)


def _page(snapshot: Record, page: int, size: int) -> Record:
    """Who holds a page, and how many slots are filled before and after the pass."""
    cached = page in snapshot["cached"]
    holders, counts = [], [size * cached] * 2
    for i, r in enumerate(snapshot["requests"]):
        if page in r["table"]:
            holders.append(i)
            first = r["table"].index(page) * size
            counts = [min(max(end - first, 0), size) for end in r["chunk"]]
    return {"holders": holders, "cached": cached, "old": counts[0], "filled": counts[1]}


def _changes(before: Record, now: Record) -> Iterator[tuple[str, str]]:
    """What changed between two passes, in the order in which it happened."""
    rows = list(zip(NAMES, before["requests"], now["requests"], strict=False))
    for name, old, new in rows:
        if new["state"] == "done" and old["state"] != "done":
            yield "finish", f"{name} is done, and releases its pages."
        elif old["state"] == "absent" and new["state"] != "absent":
            yield "arrive", f"{name} arrives."
    for name, old, new in rows:
        if new["state"] != "done" and old["table"] and not _continues(old, new):
            yield "preempt", f"No page is free, so {name}, the newest, is preempted."
    if evicted := sorted(set(before["cached"]) - set(now["cached"])):
        yield "evict", f"The prefix cache evicts {_pages(evicted)}."
    for name, old, new in rows:
        if new["state"] != "running":
            continue
        start, stop = new["chunk"]
        if _continues(old, new):
            if added := new["table"][len(old["table"]) :]:
                yield "grow", f"{name} takes {_pages(added)}."
        elif old["reply"]:
            yield "resume", f"{name} resumes, with {start} of its tokens still cached."
        elif start:
            yield "share", f"{name} starts with {start} tokens from the prefix cache."
        else:
            yield "start", f"{name} starts, and takes {_pages(new['table'])}."
        if left := new["tokens"] - stop:
            yield "chunk", f"The budget leaves {left} of {name}'s tokens for later."


def _notes(now: Record, budget: int, max_batch: int) -> Iterator[tuple[str, str]]:
    """Whether the pass mixes prefill with decode, and why a request is left out."""
    requests = dict(zip(NAMES, now["requests"], strict=False))
    sizes = [len(range(*r["chunk"])) for r in requests.values() if r["table"]]
    if 1 in sizes and max(sizes) > 1:
        yield "mix", "Prefill and decode share this pass."
    if waiting := [name for name, r in requests.items() if r["state"] == "waiting"]:
        if len(sizes) == max_batch:
            why = "the batch is full"
        elif sum(sizes) == budget:
            why = "the budget is spent"
        else:
            why = "too few pages are free"
        yield "wait", f"{', '.join(waiting)} must wait: {why}."


def _continues(old: Record, new: Record) -> bool:
    return bool(old["table"]) and new["table"][: len(old["table"])] == old["table"]


def _pages(pages: Sequence[int]) -> str:
    return f"page{'s' if len(pages) > 1 else ''} {', '.join(map(str, pages))}"


def _check(trace: Sequence[Record], labels: Sequence[str], pages: int) -> None:
    if not trace:
        raise ValueError("The trace is empty. Run the engine for a step or more first.")
    count = max(len(snapshot["requests"]) for snapshot in trace)
    if not count <= len(labels) <= len(NAMES):
        raise ValueError(
            f"The figure takes up to {len(NAMES)} requests, with a label for each. Got "
            f"{count} requests and {len(labels)} labels."
        )
    used = [p for snapshot in trace for r in snapshot["requests"] for p in r["table"]]
    if max(used, default=0) >= pages:
        raise ValueError(
            f"The trace uses page {max(used)}, but pages is {pages}. Pass the size of "
            "the engine's pool."
        )
