import math
from itertools import product
from textwrap import indent

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mha_book.figures.tile_stepper import TileStepper
from mha_lab import attention
from tests.browser import scrolls_sideways, state

MIN = torch.finfo(torch.float32).min
MASKS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": 3},
}


def inputs(T=8, S=8, d_h=2, d_v=2):
    generator = torch.Generator().manual_seed(0)
    shapes = [(T, d_h), (S, d_h), (S, d_v)]
    return [torch.randint(-2, 3, s, generator=generator).float() for s in shapes]


def visible(T, S, mask):
    back = torch.arange(T)[:, None] + S - T - torch.arange(S)
    if mask == "none":
        return torch.ones(T, S, dtype=torch.bool)
    return (back >= 0) & (back < (3 if mask == "window" else S))


def stored(steps, name):
    rows = [row for s in steps if s["kind"] == "store" for row in s["values"][name]]
    return torch.tensor([[-math.inf if x is None else x for x in r] for r in rows])


def number(text):
    return MIN if text == "MIN" else float(text.replace("−", "-").replace("∞", "inf"))


def shown(page, name):
    cells = page.locator(f'[data-name="{name}"] > span').all_inner_texts()
    return [number(cell) for cell in cells if cell]


def assert_shows(page, name, expected):
    assert shown(page, name) == pytest.approx(expected.flatten().tolist(), abs=0.0051)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 4), st.integers(1, 4))
def test_every_run_ends_in_attention_and_moves_the_right_bytes(T, S, d_h, d_v):
    q, k, v = inputs(T, S, d_h, d_v)
    widget = TileStepper(q, k, v)
    assert widget.standard_bytes == 4 * ((T + S) * (d_h + d_v) + 4 * T * S)
    for mask, options in MASKS.items():
        out, lse = attention(q, k, v, return_lse=True, **options)
        for n in (2, 3, 4):
            widget.mask, widget.block_size = mask, n
            torch.testing.assert_close(stored(widget.steps, "out"), out)
            torch.testing.assert_close(stored(widget.steps, "lse")[:, 0], lse)

            strips = visible(T, S, mask).split(n)
            tiles = [tile for strip in strips for tile in strip.split(n, dim=1)]
            keys_loaded = sum(tile.shape[1] for tile in tiles if tile.any())
            if mask == "none":
                assert keys_loaded == math.ceil(T / n) * S
            numbers = T * (d_h + d_v + 1) + keys_loaded * (d_h + d_v)
            assert sum(step["moved"] for step in widget.steps) == 4 * numbers
            skips = sum(step["kind"] == "skip" for step in widget.steps)
            assert skips == sum(not tile.any() for tile in tiles)


def test_step_stays_within_the_run():
    widget = TileStepper(*inputs())
    widget.step = 1000
    assert widget.step == len(widget.steps) - 1 == 43
    widget.block_size = 4
    assert widget.step == len(widget.steps) - 1 == 13


def test_refuses_what_it_cannot_draw():
    q, k, v = inputs()
    for bad in (inputs(T=13), inputs(d_v=5), inputs(S=0), [q[None], k[None], v[None]]):
        with pytest.raises(ValueError, match="slice them"):
            TileStepper(*bad)
    with pytest.raises(ValueError, match="finite"):
        TileStepper(q, k, v * math.nan)
    with pytest.raises(ValueError, match="every key needs one value"):
        TileStepper(q, k, v[:3])
    with pytest.raises(ValueError, match="block_size must be one of"):
        TileStepper(q, k, v, block_size=5)
    with pytest.raises(ValueError, match="mask must be one of"):
        TileStepper(q, k, v, mask=torch.ones(8, 8))


def test_sram_shows_attention_over_the_keys_so_far(open_widget):
    q, k, v = inputs()
    page = open_widget(TileStepper(q, k, v))
    assert shown(page, "m") == [MIN] * 2
    assert shown(page, "scores") == shown(page, "out") == []

    page.get_by_role("button", name="queries 6–7, keys 2–3").click()
    scores = q[6:] @ k[:4].T / math.sqrt(2)
    assert_shows(page, "q_tile", q[6:])
    assert_shows(page, "k_tile", k[2:4])
    assert_shows(page, "scores", scores[:, 2:])
    assert_shows(page, "out", attention(q, k, v, causal=True)[:6])

    page.get_by_role("button", name="Next").click()
    m, m_new = scores[:, :2].amax(-1), scores.amax(-1)
    assert (m_new > m).any()
    assert_shows(page, "alpha", (m - m_new).exp())
    assert f"alpha = {(m - m_new).exp().min():.2f}" in page.inner_text(".mha-story p")

    page.get_by_role("button", name="Next").click()
    p = (scores - m_new[:, None]).exp()
    assert_shows(page, "m", m_new)
    assert_shows(page, "l", p.sum(-1))
    assert_shows(page, "acc", p @ v[:4])


EVERY_STEP = """(el, [mask, block_size]) => {
  el.model.set("step", 0);
  el.model.set("mask", mask);
  el.model.set("block_size", block_size);
  return el.model.get("runs")[mask][block_size].map(({ rows, cols }, step) => {
    el.model.set("step", step);
    const cells = [...el.querySelectorAll("[data-name]")].map((m) =>
      [m.dataset.name, [...m.children].map((c) => c.textContent).filter(Boolean)]);
    const code = el.querySelector(".mha-story .mha-code").textContent;
    return [rows, cols, code, Object.fromEntries(cells)];
  });
}"""


@pytest.mark.parametrize("T, S", [(8, 8), (7, 5)])  # in the second, a query has no key
def test_running_the_printed_code_gives_every_number_shown(open_widget, T, S):
    q, k, v = inputs(T, S)
    widget = open_widget(TileStepper(q, k, v)).locator("[data-ready]")
    for mask, n in product(MASKS, (2, 3, 4)):
        names = {
            **{"q": q, "k": k, "v": v, "scale": 2**-0.5},
            **{"out": torch.zeros(T, 2), "lse": torch.zeros(T, 1)},
            **{"inf": math.inf, "MIN": torch.tensor(MIN)},
            **{"exp": torch.exp, "log": lambda x: torch.as_tensor(x).log()},
            "maximum": lambda *pair: torch.maximum(*map(torch.as_tensor, pair)),
            "rowmax": lambda x: x.amax(-1, keepdim=True),
            "rowsum": lambda x: x.sum(-1, keepdim=True),
        }
        for rows, cols, code, cells in widget.evaluate(EVERY_STEP, [mask, n]):
            names["rows"], names["cols"] = slice(*rows), slice(*cols or [0])
            names["masked"] = ~visible(T, S, mask)[names["rows"], names["cols"]]
            exec("for _ in [0]:\n" + indent(code, " "), names)  # it may say `continue`
            assert cells["m"] and cells["l"] and cells["acc"]
            for name, texts in cells.items():
                if name in ("q", "k", "v") or not texts:
                    continue
                x = torch.atleast_2d(torch.as_tensor(names[name]))
                if name in ("out", "lse"):  # they fill from the top
                    x = x.flatten()[: len(texts)]
                else:  # m, l and acc start as scalars, and broadcast
                    x = x.expand(len(x), len(texts) // len(x)).flatten()
                expected = pytest.approx(x.tolist(), abs=0.0051)
                assert list(map(number, texts)) == expected, (mask, n, rows, cols, name)


def test_a_query_that_has_seen_no_key_is_explained(open_widget):
    widget = TileStepper(*inputs(), block_size=3, mask="window")
    widget.step = 9
    story = open_widget(widget).inner_text(".mha-story p")
    assert "Query 5 has seen no key" in story


def test_only_another_option_restarts_the_run(open_widget):
    page = open_widget(TileStepper(*inputs()))
    page.get_by_role("button", name="Next").click()
    for option, step in [("2×2", 1), ("causal", 1), ("3×3", 0)]:
        page.get_by_role("button", name=option).click()
        assert state(page, "step") == step


def test_choosing_a_step_pauses_it(open_widget):
    page = open_widget(TileStepper(*inputs()), touch=True)
    page.clock.install()
    widget = page.locator("[data-ready]")

    def tap(tile):
        page.get_by_role("button", name=tile).tap()

    for choose, step in [
        (lambda: tap("queries 0–1, keys 0–1"), 1),  # the step that Play is on
        (lambda: tap("queries 2–3, keys 0–1"), 9),
        (lambda: widget.evaluate("el => el.model.set('step', 20)"), 20),
    ]:
        page.get_by_role("button", name="Play").tap()
        choose()
        page.clock.run_for(5000)
        assert (state(page, "step"), page.inner_text(".mha-play")) == (step, "Play")
    page.get_by_role("button", name="Play").tap()
    page.clock.run_for(5000)
    assert state(page, "step") >= 24


def test_the_buttons_and_the_sums_share_a_small_phones_screen(open_widget):
    page = open_widget(TileStepper(*inputs()), width=347)  # the site's column at 360
    for mask, n in product(MASKS, (2, 3, 4)):
        spans = page.locator("[data-ready]").evaluate(
            """(el, [mask, n]) => {
              const set = el.model.set, box = (s) =>
                el.querySelector(s).getBoundingClientRect();
              set("step", 0), set("mask", mask), set("block_size", n);
              return el.model.get("runs")[mask][n].map((_, step) => {
                set("step", step);
                return box('[data-name="acc"]').bottom - box(".mha-play").top;
              });
            }""",
            [mask, n],
        )
        assert len(set(spans)) == 1
        assert 0 < spans[0] < 740 - 110  # less the site's header and the browser's bar
    assert not scrolls_sideways(page)


def test_keyboard_reaches_the_end_of_a_ragged_run(open_widget):
    q, k, v = inputs()
    page = open_widget(TileStepper(q, k, v))
    page.get_by_role("slider").press("End")
    assert page.inner_text('[data-meter="tiled"]') == "480 of 480"
    assert page.locator('[data-tile="skipped"]').count() == 6

    page.get_by_role("button", name="3×3").press("Enter")
    page.get_by_role("button", name="none").press("Space")
    assert (state(page, "step"), shown(page, "out")) == (0, [])
    page.get_by_role("slider").press("End")
    assert_shows(page, "out", F.scaled_dot_product_attention(q[None], k[None], v[None]))
    total = 4 * (8 * 5 + 3 * 8 * 4)
    assert page.inner_text('[data-meter="tiled"]') == f"{total} of {total}"
    assert "9 scored, 0 skipped" in page.inner_text('[data-meter="tiles"]')


def test_touch_on_a_phone(open_widget):
    page = open_widget(TileStepper(*inputs()), width=390, touch=True, dark=True)
    page.get_by_role("button", name="window of 3").tap()
    page.get_by_role("button", name="queries 6–7, keys 0–1").tap()
    assert page.inner_text(".mha-story b") == "Skip."
    page.get_by_role("button", name="4×4").tap()
    page.get_by_role("button", name="Play").tap()
    page.get_by_role("button", name="Pause").tap()
    assert state(page, "step") > 0


@pytest.mark.parametrize("width", [347, 374, 704])  # the site's column: phones, laptop
def test_the_panels_fit_and_stay_put(open_widget, width):
    widget = TileStepper(*inputs(), block_size=4, mask="window")
    page = open_widget(widget, width=width)
    # Setting the trait is also how a change made in Python arrives.
    layouts = page.locator("[data-ready]").evaluate(
        """el => el.model.get("runs").window[4].map((_, step) => {
            el.model.set("step", step);
            return [...el.querySelectorAll(".mha-memory")].map(
                (m) => [m.offsetTop, m.offsetHeight, m.scrollWidth - m.clientWidth]);
        })"""
    )
    assert len(shown(page, "out")) == 16
    assert all(layout == layouts[0] for layout in layouts)
    assert [overflow for _, _, overflow in layouts[0]] == [0, 0]
    assert not scrolls_sideways(page)
