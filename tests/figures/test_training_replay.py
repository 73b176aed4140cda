import math
import re

import pytest
import torch

from mha_book.figures.training_replay import Snapshot, TrainingReplay
from tests.browser import scrolls_sideways, settle, state, touch_drag

TEXT, VOCABULARY, WORDS = "a cab <b> a bad cab", sorted("abcd <>"), {"a", "cab"}
L, H, T = 2, 3, len(TEXT)


def make_snapshots():
    dice, future = torch.Generator().manual_seed(0), torch.ones(T, T).triu(1).bool()
    snapshots = []
    for step, loss, sample in [
        (0, 4.5, "dcb</script><b>"),
        (30, 2.75, "A cab, a dab. " * 9),
        (1200, 1.25, "a cab"),
    ]:
        scores = 2 * torch.randn(L, H, T, T, generator=dice)
        weights = scores.masked_fill(future, -math.inf).softmax(dim=-1)
        logits = torch.randn(T, len(VOCABULARY), generator=dice)
        snapshots.append(Snapshot(step, loss, sample, weights, logits.softmax(dim=-1)))
    return snapshots


SNAPSHOTS = make_snapshots()


def replay(snapshots=SNAPSHOTS, text=TEXT, baseline=2.5):
    return TrainingReplay(snapshots, text, VOCABULARY, baseline, WORDS)


def drawn_weights(squares):
    """Read a map back from its squares' places and shades."""
    weights = torch.zeros(T, T)
    read = "(rects, names) => rects.map((r) => names.map((n) => +r.getAttribute(n)))"
    rects = squares.locator("rect").evaluate_all(read, ["y", "x", "fill-opacity"])
    for y, x, shade in rects:
        weights[y, x] = shade**2
    return weights


def assert_draws(page, moment, head, query):
    chosen = [state(page, key) for key in ("moment", "head", "query")]
    assert chosen == [moment, head, query]
    step, loss, sample, weights, probabilities = SNAPSHOTS[moment]
    weights = weights.flatten(0, 1)
    status = page.locator(".mha-status").inner_text()
    assert status == f"Step {step:,}: held-out loss {loss:.2f}"
    assert page.locator(".mha-samples p:visible").all_text_contents() == [sample]

    small = page.locator(".mha-heads .mha-squares").all()
    drawn = [*map(drawn_weights, [*small, page.locator(".mha-large .mha-squares")])]
    wanted = torch.cat([weights, weights[head, None]])
    torch.testing.assert_close(torch.stack(drawn), wanted, atol=0.015, rtol=0)

    reads = page.locator(".mha-reads").inner_text()
    percent, key = map(int, re.search(r"\((\d+)%\).*position (\d+)", reads).groups())
    assert key == weights[head, query].argmax()
    assert abs(percent - 100 * weights[head, query, key]) < 1
    p, best = probabilities[query].max(dim=0)
    guess = f"Predicts next: {VOCABULARY[best].replace(' ', '␣')}\u00a0({p:.0%})"
    assert page.locator(".mha-expects").inner_text().startswith(guess)


def test_the_keyboard_moves_the_sample_the_loss_and_the_maps_together(open_widget):
    page = open_widget(replay())
    assert_draws(page, 2, 0, T - 1)
    dots = []
    for moment, key in enumerate(["Home", "ArrowRight", "End"]):
        page.get_by_role("slider", name="Step").press(key)
        assert_draws(page, moment, 0, T - 1)
        dots.append(page.locator(".mha-curve circle").bounding_box())
    # The dot's height is linear in the loss, on the same scale as the baseline.
    ys = [dot["y"] + dot["height"] / 2 for dot in dots]
    line = page.locator(".mha-baseline").bounding_box()
    for y, loss in [(ys[1], 2.75), (line["y"] + line["height"] / 2, 2.5)]:
        share = (y - ys[0]) / (ys[2] - ys[0])
        assert share == pytest.approx((4.5 - loss) / (4.5 - 1.25), abs=0.01)

    page.get_by_role("button", name="Block 1, head 1").press("Enter")
    page.get_by_role("slider", name="Query").press("ArrowLeft")
    assert_draws(page, 2, H + 1, T - 2)


def test_play_starts_again_and_stops_at_the_end(open_widget):
    page = open_widget(replay())
    page.get_by_role("button", name="Play").click()
    page.get_by_text("Step 30").wait_for()
    page.get_by_role("button", name="Play").wait_for()
    assert_draws(page, 2, 0, T - 1)


def test_only_made_up_words_are_underlined(open_widget):
    page = open_widget(replay())
    page.get_by_role("button", name="Back").click()
    assert page.locator(".mha-now u").all_text_contents() == ["dab"] * 9


def test_touch_on_a_phone_moves_nothing_under_the_finger(open_widget):
    page = open_widget(replay(), width=360, touch=True, dark=True)
    page.set_viewport_size({"width": 360, "height": 1300})
    settle(page)
    height = page.locator(".mha-widget").bounding_box()["height"]
    bar = page.get_by_role("slider", name="Step").bounding_box()
    y = bar["y"] + bar["height"] / 2
    touch_drag(page, (bar["x"] + bar["width"] - 8, y), (bar["x"] + bar["width"] / 2, y))
    page.get_by_role("button", name="Block 0, head 2").tap()
    for query in (0, T - 1, 6):  # a row's label is the second text of each pair
        page.locator(".mha-large text").nth(2 * query + 1).tap()
        assert_draws(page, 1, 2, query)
    assert page.locator(".mha-widget").bounding_box()["height"] == height
    assert not scrolls_sideways(page)


def test_a_weight_costs_one_byte():
    assert len(replay().weights) == len(SNAPSHOTS) * L * H * T * T


def changed(**fields):
    return {"snapshots": [SNAPSHOTS[0], SNAPSHOTS[1]._replace(**fields)]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"snapshots": []}, "two or more"),
        ({"snapshots": SNAPSHOTS[::-1]}, r"rising.*\[1200, 30, 0\]"),
        ({"text": "a" * 29}, "room for 1 to 28"),
        ({"text": "a cab"}, "With T=5"),
        ({"baseline": math.nan}, "baseline"),
        (changed(weights=SNAPSHOTS[1].weights[None]), "step 30 .* batch axis"),
        (changed(probabilities=SNAPSHOTS[1].probabilities.log()), "after the softmax"),
        (changed(weights=math.nan * SNAPSHOTS[1].weights), "lower learning rate"),
        (changed(loss=math.inf), "finite loss"),
    ],
)
def test_refuses_what_it_cannot_draw(arguments, message):
    with pytest.raises(ValueError, match=message):
        replay(**arguments)


@pytest.mark.parametrize(("name", "count"), [("moment", 3), ("head", 6), ("query", T)])
def test_a_choice_out_of_range_changes_nothing(name, count):
    widget = replay()
    before = getattr(widget, name)
    with pytest.raises(ValueError, match=f"{name} must be from 0 to {count - 1}"):
        setattr(widget, name, count)
    assert getattr(widget, name) == before
