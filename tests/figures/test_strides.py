import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mha_book.figures.strides import Strides
from tests.browser import scrolls_sideways, state

IN_ORDER = ["a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3", "c0", "c1", "c2", "c3"]
BY_HEAD = ["a0", "a1", "b0", "b1", "c0", "c1", "a2", "a3", "b2", "b3", "c2", "c3"]


def cells(page, group):
    return page.get_by_role("group", name=group, exact=True).locator(".mha-cell")


def show(page, stage):
    page.get_by_role("button", name=stage, exact=True).click()


@settings(max_examples=15)
@given(st.integers(2, 8), st.integers(2, 3), st.integers(1, 3))
def test_index_times_stride_finds_each_element(T, H, d_h):
    tensors = Strides(T, H, d_h).tensors
    for tensor in tensors.values():
        for cell in tensor["cells"]:
            terms = zip(cell["index"], tensor["strides"], strict=True)
            assert cell["offset"] == sum(i * stride for i, stride in terms)
            assert tensor["storage"][cell["offset"]] == cell["element"]
    assert [s for s, t in tensors.items() if not t["shared"]] == ["contiguous"]
    assert [s for s, t in tensors.items() if not t["contiguous"]] == ["transpose"]


def test_only_contiguous_writes_storage(open_widget):
    page = open_widget(Strides())
    for stage, tensor, new in [
        ("view", IN_ORDER, []),
        ("transpose", BY_HEAD, []),
        ("contiguous", BY_HEAD, BY_HEAD),
    ]:
        show(page, stage)
        assert cells(page, "The tensor").all_inner_texts() == tensor
        assert cells(page, "The storage of x").all_inner_texts() == IN_ORDER
        assert cells(page, "New storage").all_inner_texts() == new
        assert page.locator("[data-fault]").count() == 0
    show(page, "wrong reshape")
    assert page.locator("[data-fault=token]").all_inner_texts() == IN_ORDER[2:10]
    assert "token a's, but sits in token b's row" in page.inner_text(".mha-readout")


def test_mouse_and_keyboard(open_widget):
    page = open_widget(Strides())
    show(page, "transpose")
    link = page.get_attribute(".mha-link", "d")
    cells(page, "The tensor").get_by_text("b3").hover()
    assert page.inner_text(".mha-sum") == "offset = 1×2 + 1×4 + 1×1 = 7"
    assert page.get_attribute(".mha-link", "d") != link
    assert page.locator(".mha-storage [aria-current=true]").all_inner_texts() == ["b3"]
    page.locator(".mha-logical [aria-current=true]").focus()
    for key in ("ArrowLeft", "ArrowLeft", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text(":focus") == "c1"
    page.keyboard.press("Tab")  # to the storage, where the keys walk along the slots
    page.keyboard.press("ArrowRight")
    assert state(page, "element") == 10


def test_touch_on_a_phone(open_widget):
    page = open_widget(Strides(), width=390, touch=True, dark=True)
    tops = set()
    for stage in page.locator(".mha-choice button").all():
        stage.tap()
        tops.add(page.locator(".mha-storage").first.bounding_box()["y"])
        assert not scrolls_sideways(page)
    assert len(tops) == 1
    cells(page, "The storage of x").nth(6).tap()
    assert page.inner_text(".mha-sum") == "offset = 1×6 + 0×2 + 0×1 = 6"


def test_the_largest_fits_a_phone(open_widget):
    page = open_widget(Strides(8, 2, 5), width=390)
    for stage in page.locator(".mha-choice button").all():
        stage.click()
        assert not scrolls_sideways(page)


@pytest.mark.parametrize(
    "sizes, error, message",
    [
        ({"T": 1}, ValueError, "reorders nothing"),
        ({"T": 9}, ValueError, "T ≤ 8"),
        ({"H": 4, "d_h": 3}, ValueError, "H·d_h=12"),
        ({"d_h": 2.0}, TypeError, "whole number"),
    ],
)
def test_refuses_what_it_cannot_draw(sizes, error, message):
    with pytest.raises(error, match=message):
        Strides(**sizes)
