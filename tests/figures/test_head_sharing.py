from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

from mha_book.figures.head_sharing import HeadSharing
from mha_lab import KVCache, attention, costs
from tests.browser import scrolls_sideways, state, touch_drag


def pytorchs_wiring(H, H_kv):
    """Each value head holds its own number, so the output names the KV head read."""
    v = torch.arange(H_kv).float().view(1, H_kv, 1, 1)
    out = scaled_dot_product_attention(torch.ones(1, H, 1, 1), v, v, enable_gqa=True)
    return out.flatten().round().int().tolist()


def assert_draws(page, H_kv, context):
    assert (state(page, "num_kv_heads"), state(page, "context")) == (H_kv, context)
    assert page.locator(".mha-shared").count() == H_kv
    # Follow each wire on the screen, from its query head to the box where it ends.
    ends = page.evaluate("""() => {
        const middle = (node) => node.getBBox().x + node.getBBox().width / 2;
        const boxes = [...document.querySelectorAll(".mha-shared")].map(middle);
        return [...document.querySelectorAll(".mha-wire")]
            .sort((a, b) => a.getPointAtLength(0).x - b.getPointAtLength(0).x)
            .map((wire) => wire.getPointAtLength(wire.getTotalLength()).x)
            .map((end) => boxes.findIndex((x) => Math.abs(x - end) < 1));
    }""")
    assert ends == pytorchs_wiring(32, H_kv)
    model = replace(costs.MODELS["llama-3-8b"], num_kv_heads=H_kv)
    shown = page.locator("[data-cache]").get_attribute("data-cache")
    assert int(shown) == costs.kv_bytes(model, context)


@given(st.integers(1, 24), st.integers(1, 8), st.integers(1, 4))
def test_every_stop_matches_pytorch_and_a_real_cache(H, d_h, layers):
    widget = HeadSharing(H, 1, head_dim=d_h, num_layers=layers)
    stops = [design["H_kv"] for design in widget.designs]
    assert stops == [n for n in range(1, H + 1) if H % n == 0]
    for design in widget.designs:
        assert design["reads"] == pytorchs_wiring(H, design["H_kv"])
        cache, k = KVCache(), torch.zeros(1, design["H_kv"], 1, d_h).half()
        cache.update(k, k)
        assert design["per_token"] == layers * cache.nbytes


@pytest.mark.slow
def test_the_flops_are_those_that_pytorch_counts():
    sizes = HeadSharing(4, 2, head_dim=8, num_layers=3).sizes
    k = torch.zeros(1, 2, sizes["contexts"][0], 8)
    with FlopCounterMode(display=False) as counter:
        attention(torch.zeros(1, 4, 1, 8), k, k)
    assert sizes["flops"][0] == 3 * counter.get_total_flops()


def test_sliders_redraw_the_wiring_and_the_cache(open_widget):
    page = open_widget(HeadSharing())
    assert_draws(page, 8, 8192)
    assert page.locator("[data-cache]").inner_text() == "1 GiB"
    work = page.locator("[data-flops]").inner_text()
    for key, H_kv, name in [
        ("End", 32, "MHA"),
        ("ArrowLeft", 16, "GQA"),
        ("Home", 1, "MQA"),
    ]:
        page.get_by_role("slider", name="H_kv").press(key)
        assert_draws(page, H_kv, 8192)
        assert name in page.locator(".mha-name").inner_text()
        assert page.locator("[data-flops]").inner_text() == work
    page.get_by_role("slider", name="Tokens").press("End")
    assert_draws(page, 1, 131072)


def test_tracing_a_head_by_mouse_and_keyboard(open_widget):
    page = open_widget(HeadSharing())
    page.locator(".mha-query-head").nth(19).click(force=True)
    assert "19 // 4 = 4" in page.locator(".mha-route").inner_text()
    page.keyboard.press("ArrowRight")
    assert state(page, "head") == 20
    assert page.locator(".mha-wire.mha-traced").get_attribute("data-reads") == "5"


def test_touch_on_a_phone(open_widget):
    page = open_widget(HeadSharing(), width=390, touch=True, dark=True)
    height = page.locator(".mha-widget").bounding_box()["height"]
    page.get_by_role("slider", name="H_kv").tap(position={"x": 3, "y": 14})
    assert_draws(page, 1, 8192)
    start, end = (
        page.locator(".mha-query-head").nth(h).bounding_box() for h in (2, 30)
    )
    touch_drag(page, *[(box["x"] + 4, box["y"] + 9) for box in (start, end)])
    assert state(page, "head") == 30
    assert page.locator(".mha-widget").bounding_box()["height"] == height
    assert not scrolls_sideways(page)


def test_refuses_unequal_groups_and_keeps_its_state():
    with pytest.raises(ValueError, match=r"Choose from \[1, 3, 9\]"):
        HeadSharing(9, 2)
    with pytest.raises(ValueError, match="room for 128"):
        HeadSharing(256)
    with pytest.raises(ValueError, match="num_heads"):
        HeadSharing(0)
    widget = HeadSharing()
    with pytest.raises(ValueError, match="must divide"):
        widget.num_kv_heads = 5
    with pytest.raises(ValueError, match="0 to 31"):
        widget.head = 32
    assert widget.num_kv_heads == 8
