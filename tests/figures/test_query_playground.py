import pytest
import torch

from mha_book.figures.query_playground import QueryPlayground
from mha_lab import attention, attention_weights
from tests.browser import scrolls_sideways, state, touch_drag

K = torch.tensor([[2.0, 0.0], [0.0, 2.0], [-1.0, -1.0]])
V = torch.tensor([10.0, 20.0, 40.0])


def playground(names=("a", "b", "c")):
    return QueryPlayground(torch.tensor([1.0, 0.0]), K, V, names)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def assert_shows_attention(page):
    q, scale = torch.tensor([state(page, "query")]).float(), state(page, "scale")
    bars = page.locator("[data-weight]").all()
    weights = [float(bar.get_attribute("data-weight")) for bar in bars]
    expected = attention_weights(q, K, scale=scale)[0].tolist()
    assert weights == pytest.approx(expected, abs=1e-6)
    output = attention(q, K, V[:, None], scale=scale).item()
    assert page.locator("[data-output]").inner_text() == f"{output:.2f}"


def test_dragging_and_scaling_follow_the_package(open_widget):
    page = open_widget(playground())
    assert_shows_attention(page)
    x, y = centre(page.locator(".mha-query"))
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x - 50, y - 100, steps=3)
    page.mouse.up()
    assert state(page, "query") == [0, 2]
    assert_shows_attention(page)
    page.get_by_role("button", name="8").click()
    assert state(page, "scale") == 8
    assert_shows_attention(page)


def test_keyboard(open_widget):
    page = open_widget(playground())
    page.keyboard.press("Tab")
    for key in ("ArrowUp", "ArrowUp", "ArrowLeft"):
        page.keyboard.press(key)
    assert state(page, "query") == [0.9, 0.2]
    assert_shows_attention(page)


def test_touch_on_a_phone(open_widget):
    page = open_widget(playground(), width=390, touch=True, dark=True)
    x, y = centre(page.locator(".mha-query"))
    touch_drag(page, (x, y), (x - 100, y + 50))
    assert state(page, "query") == [-1, -1]
    assert_shows_attention(page)
    assert not scrolls_sideways(page)


def test_names_are_shown_as_typed(open_widget):
    names = ["</script><b>", "Seán 東京 🙂", "<!--"]
    page = open_widget(playground(names))
    assert page.locator(".mha-lookup .mha-axis").all_inner_texts() == names


def test_refuses_what_it_cannot_draw():
    with pytest.raises(ValueError, match=r"k \[S,2\]"):
        QueryPlayground(torch.zeros(3), torch.zeros(3, 3), V, "abc")
    with pytest.raises(ValueError, match="finite"):
        QueryPlayground(torch.zeros(2), K / 0, V, "abc")
