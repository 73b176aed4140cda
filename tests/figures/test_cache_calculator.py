import random
from dataclasses import replace

import pytest
import torch

from mha_book.figures.cache_calculator import CacheCalculator
from mha_lab import costs
from tests.browser import scrolls_sideways, state

DTYPES = {32: torch.float32, 16: torch.float16, 8: torch.int8, 4: torch.int4}
SET_AND_READ = """(el, choices) => choices.map((chosen) => {
    for (const [key, value] of Object.entries(chosen)) el.model.set(key, value);
    const figures = [...el.querySelectorAll("[data-figure]")];
    return Object.fromEntries(figures.map((f) => [f.dataset.figure, f.dataset.value]));
})"""


def expected(model, gpu, gpu_count, batch, context, weight_bits, cache_bits):
    gpu = costs.GPUS[gpu].times(gpu_count)
    dtypes = {"dtype": DTYPES[weight_bits], "cache_dtype": DTYPES[cache_bits]}
    figures = {
        "per_token": costs.kv_bytes_per_token(model, DTYPES[cache_bits]),
        "weights": costs.parameters(model) * weight_bits / 8,
        "cache": costs.kv_bytes(model, context, batch=batch, dtype=DTYPES[cache_bits]),
        "memory": gpu.memory,
        "most": costs.max_batch(model, context, gpu, **dtypes),
    }
    for phase in ("decode", "prefill"):
        cost = getattr(costs, phase)(model, context, batch=batch, **dtypes)
        figures[f"{phase}.intensity"] = cost.intensity
        figures[f"{phase}.bound"] = cost.bound_by(gpu)
        figures[f"{phase}.seconds"] = cost.seconds(gpu)
        figures[f"{phase}.speed"] = cost.tokens_per_second(gpu)
    return figures


def shown(page, figure):
    return page.locator(f'[data-figure="{figure}"]').inner_text()


def marker_x(page):
    return page.locator('[data-phase="decode"]').bounding_box()["x"]


def test_javascript_agrees_with_costs(open_widget):
    widget, pick = CacheCalculator(), random.Random(0).choice
    offered = widget.tables["offered"]
    choices = [
        {key: pick(values) for key, values in offered.items()} | {"model": model}
        for model in costs.MODELS
        for _ in range(8)
    ]
    drawn = open_widget(widget).locator("[data-ready]").evaluate(SET_AND_READ, choices)
    assert {figures["decode.bound"] for figures in drawn} == {"memory", "compute"}
    for chosen, figures in zip(choices, drawn, strict=True):
        for name, value in expected(**chosen).items():
            if isinstance(value, str):
                assert figures[name] == value, (name, chosen)
            else:
                close = pytest.approx(value, rel=1e-9)
                assert float(figures[name]) == close, (name, chosen)


def test_mouse_and_keyboard(open_widget):
    page = open_widget(CacheCalculator("llama-3-8b"))
    assert [shown(page, name) for name in ("weights", "cache", "decode.speed")] == [
        "16.1 GB",
        "1.07 GB",
        "208",
    ]
    before, batch = marker_x(page), page.get_by_role("slider", name="Batch")
    for _ in range(5):
        batch.press("ArrowRight")
    assert state(page, "batch") == 32
    assert marker_x(page) > before + 20
    verdict = page.locator(".mha-verdict")
    assert verdict.inner_text().startswith("Fits. There is room for 59 sequences")
    batch.press("ArrowRight")
    assert verdict.inner_text().startswith("Does not fit, by 4.78 GB")
    assert page.locator(".mha-overflow").is_visible()

    page.get_by_role("combobox", name="GPU", exact=True).select_option("T4")
    assert "weights alone" in verdict.inner_text()
    assert page.locator(".mha-past").inner_text() == ""
    context = page.get_by_role("slider", name="Context")
    context.click(position={"x": context.bounding_box()["width"] - 2, "y": 14})
    assert state(page, "context") == 131072
    assert "context length is 8,192" in page.locator(".mha-past").inner_text()


def test_local_and_linear_layers_stop_growing(open_widget):
    page = open_widget(CacheCalculator("gemma-3-27b", context=131072))
    layer = 2 * 16 * 128 * 2
    assert shown(page, "per_token") == f"{62 * layer:,}"
    assert shown(page, "past_window") == f"{10 * layer:,}"
    assert shown(page, "cache") == f"{(10 * 131072 + 52 * 1024) * layer / 1e9:.1f} GB"
    about, menu = page.locator(".mha-about"), page.get_by_role("combobox", name="Model")
    assert "window 1,024 in 52 layers" in about.inner_text()
    menu.select_option("qwen3-next-80b")
    assert "hybrid: no KV cache in 36 layers" in about.inner_text()
    assert "KV cache and state" in page.locator(".mha-legend").inner_text()
    assert "24,576 bytes per token, plus a fixed state of 40.1 MB" in about.inner_text()


def test_touch_on_a_phone(open_widget):
    page = open_widget(CacheCalculator("deepseek-v3"), width=390, touch=True, dark=True)
    batch = page.get_by_role("slider", name="Batch")
    box, before = batch.bounding_box(), marker_x(page)
    batch.tap(position={"x": box["width"] - 2, "y": 14})
    assert state(page, "batch") == 1024
    assert marker_x(page) > before
    assert batch.bounding_box() == box
    assert not scrolls_sideways(page)


def test_your_own_model_under_any_name(open_widget):
    name = "</script><b>東京"
    mine = replace(costs.MODELS["llama-3-8b"], num_kv_heads=1)
    page = open_widget(CacheCalculator(models={name: mine}))
    assert page.get_by_role("combobox", name="Model").input_value() == name
    assert shown(page, "per_token") == "16,384"


def test_refuses_what_it_does_not_offer():
    with pytest.raises(ValueError, match="llama-3-8b"):
        CacheCalculator("llama")
    with pytest.raises(ValueError, match="batch must be one of"):
        CacheCalculator(batch=3)
    with pytest.raises(TypeError, match="no control 'dtype'"):
        CacheCalculator(dtype=16)
    with pytest.raises(ValueError, match="models must map"):
        CacheCalculator(models={})
    widget = CacheCalculator()
    with pytest.raises(ValueError, match="model must be one of"):
        widget.model = "llama"
    assert widget.model == "gpt2"
