"""Chapter 14's sampler and both solutions of its exercise, against transformers."""

import math
import tomllib

import pytest
import torch
from torch.testing import assert_close
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mha_book.gpt import next_probs
from tests.book.pages import BOOK

EXERCISE = BOOK / "mha_book/exercises/sampling/exercise.toml"


@pytest.fixture(scope="module", params=["chapter", "pytorch", "numpy"])
def sampler(request):
    if request.param == "chapter":
        return next_probs
    names = {}
    exec(tomllib.loads(EXERCISE.read_text("utf-8"))[request.param]["solution"], names)
    if request.param == "pytorch":
        return names["my_sampling"]
    return lambda x, *settings: torch.tensor(names["sampling"](x.numpy(), *settings))


@pytest.fixture(scope="module")
def logits():
    """GPT-2's vocabulary, with no ties, and a tail below float64's epsilon."""
    order = torch.rand(2, 50_257, generator=torch.Generator().manual_seed(0)).argsort()
    return -4 * (order + 1.0).log()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [
        (1, 50_257, 1.0),
        (4, 99_999, 0.9),
        (2, 40, 0.95),
        (3, 50_257, 0.999999),
        (1, 9, 1e-9),
    ],
)
def test_it_keeps_the_tokens_that_transformers_does(
    sampler, logits, temperature, top_k, top_p
):
    x = TemperatureLogitsWarper(float(temperature))(None, logits.double())
    x = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, x))
    probs = sampler(logits, temperature, top_k, top_p)
    assert_close(probs, x.softmax(dim=-1).float(), atol=0, rtol=1e-5)
    assert top_p < 1 or probs.all()


@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-300])
def test_a_temperature_near_0_is_greedy(sampler, temperature):
    logits = torch.tensor([[300.0, 301, -math.inf], [-2, -3, -4]])
    assert sampler(logits, temperature, 3, 0.9).tolist() == [[0, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", x) for x in (-1, math.inf, math.nan)],
        *[("top_k", x) for x in (0, -1)],
        *[("top_p", x) for x in (0, -0.1, 1.1, math.nan)],
    ],
)
def test_a_setting_out_of_range_is_refused(sampler, name, value):
    settings = {"temperature": 1, "top_k": 2, "top_p": 0.9, name: value}
    with pytest.raises(ValueError, match=name):
        sampler(torch.tensor([[1.0, 2, 3]]), *settings.values())


@pytest.mark.parametrize("row", [[0, math.nan], [0, math.inf], [-math.inf] * 2, [1, 2]])
def test_logits_that_give_no_distribution_are_refused(row):
    with pytest.raises(ValueError, match="Logits must be floats"):
        next_probs(torch.tensor([row]))


def test_ties_go_to_the_lowest_ids():
    for settings, kept in [
        ({"temperature": 0}, 1),
        ({"top_k": 3}, 3),
        ({"top_p": 0.5}, 64),
    ]:
        expected = (torch.arange(128) < kept) / kept
        assert_close(next_probs(torch.zeros(1, 128), **settings)[0], expected)


def test_the_vocabulary_is_the_last_axis(logits):
    expected = next_probs(logits, top_k=1)
    assert_close(next_probs(logits[None], top_k=1), expected[None])
    assert_close(next_probs(logits[0], top_k=1), expected[0])
