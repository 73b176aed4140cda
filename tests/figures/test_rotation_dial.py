import random

import pytest
import torch

from mha_book.figures.rotation_dial import RotationDial
from mha_lab import apply_rope
from tests.browser import scrolls_sideways, state, touch_drag

Q = torch.tensor([1.0, 0.8, -0.3, 0.6, 0.2, 0.5, 0.9, -0.7])
K = torch.tensor([0.6, 0.1, 0.7, 0.8, 0.4, -0.7, 0.3, 0.2])

# Sets traits as a kernel would, and measures what is then drawn.
READ = """(el, changes) => changes.map((change) => {
  for (const [key, value] of Object.entries(change)) el.model.set(key, value);
  const all = (selector, read) => [...el.querySelectorAll(selector)].map(read);
  const tip = (vector) => {
    const { e, f } = vector.transform.baseVal[0].matrix;
    const dial = vector.closest("svg");
    const unit = dial.dataset.longest / dial.querySelector("circle").r.baseVal.value;
    return [e * unit, -f * unit];
  };
  const traits = ["q", "k", "query_position", "key_position", "shift", "base"];
  const mark = el.querySelector(".mha-mark");
  return {
    ...Object.fromEntries([...traits, "pairing"].map((x) => [x, el.model.get(x)])),
    vectors: { q: all("[data-vector=q]", tip), k: all("[data-vector=k]", tip) },
    features: all(".mha-pair .mha-axis", (x) => x.innerText.match(/\\d+/g).map(Number)),
    dots: all("[data-dot]", (x) => Number(x.dataset.dot)),
    score: Number(el.querySelector("[data-score]").innerText.replace("−", "-")),
    curve: [...el.querySelector("polyline").points].map(({ x, y }) => [x, y]),
    mark: [mark.cx.baseVal.value, mark.cy.baseVal.value],
  };
})"""


def read(page, *changes):
    return page.locator("[data-ready]").evaluate(READ, list(changes or [{}]))


def rotated(shown, name, positions):
    x = torch.tensor(shown[name], dtype=torch.float64).expand(len(positions), -1)
    return apply_rope(x, positions, base=shown["base"], layout=shown["pairing"])


def assert_shows_apply_rope(shown):
    m, n = (shown[x] + shown["shift"] for x in ("query_position", "key_position"))
    q, k = rotated(shown, "q", [m])[0], rotated(shown, "k", [n])[0]
    pairs = torch.tensor(shown["features"])
    assert sorted(pairs.flatten().tolist()) == list(range(len(q)))
    for name, x in (("q", q), ("k", k)):
        vectors = torch.tensor(shown["vectors"][name], dtype=torch.float64)
        torch.testing.assert_close(vectors, x[pairs], atol=1e-5, rtol=0)
    assert shown["dots"] == pytest.approx((q * k)[pairs].sum(-1).tolist(), abs=1e-9)
    assert shown["score"] == pytest.approx((q @ k).item(), abs=5.01e-4)

    # The curve is the score at distances -32 to 32, up to the scale of its axis.
    scores = rotated(shown, "q", list(range(65))) @ rotated(shown, "k", [32])[0]
    height = -torch.tensor(shown["curve"], dtype=torch.float64)[:, 1]
    drawn, expected = ((x - x.mean()) / x.std() for x in (height, scores))
    torch.testing.assert_close(drawn, expected, atol=1e-4, rtol=0)
    assert shown["mark"] == pytest.approx(shown["curve"][32 + m - n], abs=1e-3)


@pytest.mark.slow
def test_the_drawing_follows_apply_rope(open_widget):
    draw = random.Random(0)
    for d_h in (2, 8, 16):
        q, k = torch.randn(2, d_h)
        page = open_widget(RotationDial(q, k))
        changes = [
            {
                "query_position": draw.randint(0, 32),
                "key_position": draw.randint(0, 32),
                "shift": draw.randint(0, 200),
                "base": draw.choice([100, 10000, 500000]),
                "pairing": draw.choice(["half", "interleaved"]),
            }
            for _ in range(10)
        ]
        for shown in read(page, *changes):
            assert_shows_apply_rope(shown)


def test_moving_both_rotates_the_vectors_and_keeps_the_score(open_widget):
    page = open_widget(RotationDial(Q, K))
    (before,) = read(page)
    page.get_by_label("Move both").click()
    (after,) = read(page)
    assert after["shift"] > 0
    assert after["vectors"] != before["vectors"]
    assert after["score"] == before["score"]
    for name in ("interleaved", "500,000"):
        page.get_by_role("button", name=name).click()
        (changed,) = read(page)
        assert changed["score"] != after["score"]
        assert_shows_apply_rope(changed)
        after = changed


def test_keyboard_reaches_the_limits_of_the_traits(open_widget):
    page = open_widget(RotationDial(Q, K))
    for name in ("query_position", "key_position", "shift"):
        page.keyboard.press("Tab")
        page.keyboard.press("End")
        assert state(page, name) == RotationDial.class_traits()[name].max
        assert_shows_apply_rope(read(page)[0])


def test_touch_on_a_phone(open_widget):
    page = open_widget(RotationDial(Q, K), width=390, touch=True, dark=True)
    place = page.get_by_role("button", name="half").bounding_box()
    box = page.get_by_label("Move both").bounding_box()
    y = box["y"] + box["height"] / 2
    touch_drag(page, (box["x"] + 8, y), (box["x"] + box["width"], y))
    assert state(page, "shift") == 200
    assert_shows_apply_rope(read(page)[0])
    assert page.get_by_role("button", name="half").bounding_box() == place
    assert not scrolls_sideways(page)


def test_zero_vectors_draw_without_errors(open_widget):
    (shown,) = read(open_widget(RotationDial(torch.zeros(4), torch.zeros(4))))
    assert shown["score"] == 0
    assert shown["vectors"]["q"] == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("q", "k", "error", "message"),
    [
        (Q[:3], K[:3], ValueError, "even d_h"),
        (Q, K[:4], ValueError, r"got \[8\] and \[4\]"),
        (Q[None], K[None], ValueError, "Pick one token"),
        (Q.repeat(3), K.repeat(3), ValueError, "room for d_h=16"),
        (Q / 0, K, ValueError, "finite"),
        (Q.tolist(), K, TypeError, "torch.Tensor"),
    ],
)
def test_refuses_what_it_cannot_draw(q, k, error, message):
    with pytest.raises(error, match=message):
        RotationDial(q, k)
