import random

import pytest
import torch

import mha_lab
from mha_book.figures.mask_builder import MaskBuilder
from mha_lab import attention, attention_weights
from tests.browser import scrolls_sideways, state, touch_drag

# Sets traits as a kernel would, and reads back all that the widget then shows.
READ = """(el, changes) => changes.map((change) => {
  for (const [key, value] of Object.entries(change)) el.model.set(key, value);
  const rows = [...el.querySelectorAll("tbody tr")];
  return {
    code: el.querySelector(".mha-code").innerText,
    summary: el.querySelector(".mha-summary").innerText,
    why: rows.map((row) =>
      [...row.querySelectorAll("[data-hidden-by]")].map((td) => td.dataset.hiddenBy)),
    empty: rows.map((row) => row.matches(".mha-empty")),
    out: rows.map((row) => parseFloat(row.querySelector(".mha-out").innerText)),
  };
})"""


def read(page, *changes):
    return page.locator("[data-ready]").evaluate(READ, list(changes or [{}]))


def run(code):
    """Execute the widget's Python. Returns its output, and the mask that it made."""
    weights = []

    def spy(q, k, v, **options):
        weights.append(attention_weights(q, k, **options))
        return attention(q, k, v, **options)

    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mha_lab, "attention", spy)
        exec(code, names)
    return names["out"][:, 0], weights[0] > 0


def assert_call_makes_grid(shown):
    out, allowed = run(shown["code"])
    grid = [[why == "" for why in row] for row in shown["why"]]
    assert grid == allowed.tolist(), shown["code"]
    assert shown["out"] == pytest.approx(out.tolist(), abs=0.0501)  # one decimal
    empty = (~allowed.any(-1)).tolist()
    assert shown["empty"] == empty
    assert shown["summary"].startswith(f"{allowed.sum()} of {allowed.numel()} pairs")
    names = ", ".join(f"q{i}" for i, is_empty in enumerate(empty) if is_empty)
    assert (f": {names}." if names else "No row is fully masked.") in shown["summary"]


@pytest.mark.slow
def test_the_call_shown_makes_the_grid_shown(open_widget):
    draw = random.Random(0)
    changes = [
        {
            "T": draw.randint(1, 12),
            "S": draw.randint(1, 12),
            "causal": draw.random() < 0.6,
            "window": draw.choice([0, draw.randint(1, 12)]),
            "padding": draw.choice([0, draw.randint(1, 4), draw.randint(1, 12)]),
            "side": draw.choice(["left", "right"]),
            "documents": draw.randint(1, 4),
        }
        for _ in range(150)
    ]
    results = read(open_widget(MaskBuilder()), *changes)
    for change, shown in zip(changes, results, strict=True):
        assert (len(shown["why"]), len(shown["why"][0])) == (change["T"], change["S"])
        assert_call_makes_grid(shown)


def test_each_hidden_cell_names_its_rule(open_widget):
    page = open_widget(MaskBuilder(4, 6, window=2, padding=1, documents=2))
    F, P, D, W = "future", "padding", "other document", "outside the window"
    assert read(page)[0]["why"] == [
        [P, "", "", F, F, F],
        [P, D, D, "", F, F],
        [P, D, D, "", "", F],
        [P, D, D, W, "", ""],
    ]


def test_mouse(open_widget):
    page = open_widget(MaskBuilder())
    places = [control.bounding_box() for control in page.locator("input").all()]
    for name in ("Training", "Cached", "Packed", "Padded"):
        page.get_by_role("button", name=name).click()
        assert page.get_by_role("button", name=name, pressed=True).count() == 1
        assert_call_makes_grid(read(page)[0])
    assert read(page)[0]["empty"] == [True] * 3 + [False] * 5
    page.get_by_role("button", name="right").click()
    assert not any(read(page)[0]["empty"])
    page.get_by_label("Causal").click()
    assert read(page)[0]["out"] == [3] * 8  # the mean of the five real values
    assert places == [control.bounding_box() for control in page.locator("input").all()]


def test_keyboard(open_widget):
    page = open_widget(MaskBuilder(5, 5))
    page.get_by_role("button", name="Packed").focus()
    for key in ["Tab", *["ArrowLeft"] * 3]:
        page.keyboard.press(key)
    assert read(page)[0]["out"] == [2.5, 3]
    for key in ["Tab", "Tab", "ArrowRight", "ArrowRight"]:
        page.keyboard.press(key)
    assert (state(page, "T"), state(page, "window")) == (2, 2)
    assert read(page)[0]["out"] == [3.5, 4.5]


def test_the_largest_grid_by_touch_on_a_phone(open_widget):
    widget = MaskBuilder(12, 1, causal=False, window=3, padding=2, documents=4)
    page = open_widget(widget, width=390, touch=True, dark=True)
    box = page.get_by_label("Keys S").bounding_box()
    y = box["y"] + box["height"] / 2
    touch_drag(page, (box["x"] + 8, y), (box["x"] + box["width"], y))
    assert state(page, "S") == 12
    assert_call_makes_grid(read(page)[0])
    grid, room = (page.locator(x).bounding_box() for x in ("table", ".mha-picture"))
    assert grid["width"] <= room["width"] + 1
    assert not scrolls_sideways(page)


def test_sliders_reach_the_limits_of_their_traits(open_widget):
    page = open_widget(MaskBuilder())
    labels = {"T": "Queries T", "S": "Keys S"}
    for name in ("T", "S", "window", "padding", "documents"):
        slider = page.get_by_role("slider", name=labels.get(name, name))
        trait = MaskBuilder.class_traits()[name]
        limits = [int(slider.get_attribute(end)) for end in ("min", "max")]
        assert limits == [trait.min, trait.max]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"T": 0}, ValueError, "T must be a whole number from 1 to 12"),
        ({"S": 13}, ValueError, "S must be a whole number from 1 to 12"),
        ({"window": 2.5}, TypeError, "window must be a whole number"),
        ({"documents": 5}, ValueError, "from 1 to 4"),
        ({"side": "top"}, ValueError, '"left" or "right"'),
        ({"causal": torch.ones(2, 2)}, TypeError, "True or False"),
    ],
)
def test_refuses_what_it_cannot_draw(options, error, message):
    with pytest.raises(error, match=message):
        MaskBuilder(**options)
