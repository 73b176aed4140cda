"""What a report says, and how it looks in a terminal and in a notebook."""

import json
import re

import pytest
import torch
from IPython.lib.pretty import pretty

from mha_book.grader.report import BORDERS
from mha_lab import palette
from mha_lab.practice import check, contract
from tests.practice import right_functions
from tests.practice.wrong import MERGE, NO_SCALE, build


def numbers_after(label, message):
    block = re.search(rf"{label}, shape .*\n((?: +[-\d. ]+\n)+)", message).group(1)
    return torch.tensor([[float(x) for x in row.split()] for row in block.splitlines()])


def test_the_example_can_be_worked_by_hand_and_is_true():
    solution = build("single_head", NO_SCALE)
    message = check("single_head", solution).message
    q, k, v = (numbers_after(f" {name}", message)[None] for name in "qkv")
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    assert q.shape == (1, 2, 2)
    for label, wanted in [
        ("expected out", expected),
        ("actual out", solution(q, k, v)),
    ]:
        assert torch.allclose(numbers_after(label, message), wanted[0], atol=1e-4)
    assert "chapter 1 (01_single_head)" in message


def test_the_example_for_a_layer_can_be_reproduced_with_identity_weights():
    solution = build("multi_head", MERGE)
    message = check("multi_head", solution).message
    assert "num_heads = 2" in message and message.count("= identity") == 4
    layer = solution(4, 2)
    for linear in layer.children():
        torch.nn.init.eye_(linear.weight), torch.nn.init.zeros_(linear.bias)
    out = layer(numbers_after(" x", message)[None])[0]
    assert torch.allclose(numbers_after("actual out", message), out, atol=1e-4)


def test_the_example_is_the_smallest():
    report = check("causal_mask", lambda T, S: torch.ones(T, S).tril())
    assert "T = 1\n    S = 2" in report.message


def test_a_report_is_true_only_if_it_passed():
    assert check("gqa", build("gqa")) and not check("gqa", build("gqa", NO_SCALE))


@pytest.mark.parametrize(
    ("exercise", "solution", "note"),
    [
        ("kv_cache", right_functions.step_for_one_token, "one new token only"),
        ("causal_mask", right_functions.additive_mask, "score_bias"),
        ("softmax", right_functions.softmax_in_place, "backward() through it fails"),
        ("single_head", right_functions.einsum_in_place, "edits its arguments"),
        ("gqa", right_functions.gqa_repeat_interleave, "copies the keys"),
        ("gqa", right_functions.gqa_numpy, "copies the keys"),
        ("merge", right_functions.merge_by_logaddexp, "both sets have no key"),
        ("multi_head", build("multi_head", ("q @ k.", "k @ q.")), "w_k.weight acts as"),
    ],
)
def test_a_pass_mentions_what_is_still_worth_knowing(exercise, solution, note):
    report = check(exercise, solution)
    assert report.passed and note in report.message


@pytest.mark.parametrize(
    ("exercise", "solution"),
    [
        ("kv_cache", right_functions.step_for_one_token),
        ("kv_cache", right_functions.step_that_insists_on_one_token),
        ("kv_cache", right_functions.step_with_the_token_axis_squeezed),
        ("kv_cache", right_functions.step_for_the_last_query),
        ("flash", right_functions.flash_queries_only),
    ],
)
def test_half_an_answer_is_flagged_in_the_headline(exercise, solution):
    headline = check(exercise, solution).message.splitlines()[0]
    assert headline == f"{exercise}: passed, with a warning"


def test_a_clean_pass_is_one_line():
    tiled = right_functions.flash_queries_outside
    assert repr(check("flash", tiled)) == "flash: passed"
    assert repr(check("kv_cache", build("kv_cache"))) == "kv_cache: passed"
    assert repr(check("gqa", right_functions.gqa_folded_into_the_rows)) == "gqa: passed"


def test_a_contract_is_a_string_that_displays_readably():
    text = contract("multi_head")
    assert isinstance(text, str) and json.loads(json.dumps(text)) == text
    shown = pretty(text)
    assert shown.split() == text.split() and max(map(len, shown.splitlines())) < 80
    assert "-&gt; out</pre>" in text._repr_html_()


def test_an_unknown_mistake_in_the_mask_is_shown_as_weights():
    solution = build("single_head", ("~mask", "~mask.flip(0)"))
    report = check("single_head", solution)
    assert report.bugs == ["wrong_keys_visible"]
    assert numbers_after("expected out", report.message).tolist() == [[1, 0], [0.5] * 2]
    assert numbers_after("actual out", report.message).tolist() == [[0.5] * 2, [1, 0]]


def test_a_terminal_gets_wrapped_lines():
    report = check("multi_head", build("multi_head", NO_SCALE, MERGE))
    assert max(map(len, str(report).splitlines())) < 80
    assert str(report).split() == report.message.split()


def test_the_borders_are_the_palettes():
    colours = palette.GOOD, palette.BAD, palette.GREY
    assert BORDERS == dict(zip(("passed", "failed", "undecided"), colours, strict=True))


HOSTILE = "</pre><img src=x onerror=alert(1)><b>$x$ \ud800" + "w" * 200


def shouts(x):
    print(HOSTILE)
    raise ValueError(HOSTILE)


def test_the_readers_text_stays_text():
    page = check("softmax", shouts)._repr_html_()
    assert set(re.findall(r"<(\w+)", page)) == {"div", "pre"}
    assert page.count("&lt;img src=x") == 2
    assert page.encode().startswith(b'<div class="mha ')


def test_a_report_fits_a_phone_and_takes_the_pages_colour(chromium):
    reports = [
        check("softmax", shouts),
        check("kv_cache", build("kv_cache", ("tril(S - T)", "tril()"))),
    ]
    page = chromium.new_page(viewport={"width": 390, "height": 700})
    body = "".join(report._repr_html_() for report in reports)
    page.set_content(f'<body style="color:rgb(1, 2, 3)">{body}</body>')
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    colours = (
        "[...document.querySelectorAll('.mha *')].map(e => getComputedStyle(e).color)"
    )
    assert set(page.evaluate(colours)) == {"rgb(1, 2, 3)"}
    page.close()
