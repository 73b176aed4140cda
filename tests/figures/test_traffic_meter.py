import pytest

from mha_book.figures.traffic_meter import Run, TrafficMeter
from tests.browser import scrolls_sideways, state, touch_drag

STANDARD = {"once": 1024, "matrices": 7168}
FIELDS = "rows", "causal", "keys_read", "again", "registers", "spilled"
RUNS = [
    Run(once=1024, **dict(zip(FIELDS, values, strict=True)))
    for values in [
        (16, False, [64] * 4, 15360, 60, 0),
        (16, True, [16, 32, 48, 64], 9216, 64, 0),
        (32, False, [64] * 2, 7168, 120, 0),
        (32, True, [32, 64], 5120, 128, 0),
        (64, False, [64], 3072, 255, 0),
        (64, True, [64], 3072, 255, 40),
    ]
]


def widget():
    return TrafficMeter(RUNS, STANDARD, "A100")


def widths(page, selector):
    return page.locator(selector).evaluate_all(
        "nodes => nodes.map((node) => node.getBoundingClientRect().width)"
    )


def assert_draws(page, rows, causal):
    assert (state(page, "rows"), state(page, "causal")) == (rows, causal)
    (run,) = [run for run in RUNS if (run.rows, run.causal) == (rows, causal)]
    strips = widths(page, ".mha-strip")
    assert [64 * w / max(strips) for w in strips] == pytest.approx(run.keys_read)
    # Both bars must share one scale, or the comparison would mislead.
    drawn = widths(page, ":is([data-bar=standard], [data-bar=kernel]) .mha-track > *")
    expected = [*STANDARD.values(), run.once, run.again]
    assert [1024 * w / drawn[0] for w in drawn] == pytest.approx(expected, rel=0.01)
    percent = round(100 * (run.once + run.again) / 8192)
    assert f" {percent}% " in page.get_by_role("status").inner_text()


def test_refuses_what_was_not_measured():
    for runs in ([], RUNS[1:], RUNS + RUNS[:1]):
        with pytest.raises(ValueError, match="one run for each"):
            TrafficMeter(runs, STANDARD, "A100")
    with pytest.raises(ValueError, match="matrices"):
        TrafficMeter(RUNS, {"once": 1}, "A100")
    meter = widget()
    with pytest.raises(ValueError, match=r"\[16, 32, 64\], got 48"):
        meter.rows = 48
    assert meter.rows == 32


@pytest.mark.slow
@pytest.mark.browser
def test_mouse_keyboard_and_model_all_redraw(open_widget):
    page = open_widget(widget())
    assert_draws(page, 32, False)
    page.get_by_role("slider").press("ArrowRight")
    assert_draws(page, 64, False)
    assert "no register to spare" in page.get_by_role("status").inner_text()
    page.get_by_role("checkbox").click()
    assert_draws(page, 64, True)
    assert "spills 40 bytes" in page.get_by_role("status").inner_text()
    page.locator("[data-ready]").evaluate("el => el.model.set('rows', 16)")
    assert_draws(page, 16, True)


@pytest.mark.slow
@pytest.mark.browser
def test_works_by_touch_on_a_phone_and_holds_still(open_widget):
    page = open_widget(widget(), width=390, touch=True, dark=True)
    page.get_by_role("checkbox").tap()
    before = page.locator(".mha-widget").bounding_box()
    box = page.get_by_role("slider").bounding_box()
    y, left, width = box["y"] + box["height"] / 2, box["x"], box["width"]
    touch_drag(page, (left + width / 2, y), (left + width - 2, y))
    assert_draws(page, 64, True)
    assert page.locator(".mha-widget").bounding_box() == before
    assert not scrolls_sideways(page)
