import functools

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from mha_lab.pretrained import adapter
from tests.pretrained.tiny import ENCODERS, SMALL, TINY


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny random model, with a tokenizer for the words 0 to 31."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        config = AutoConfig.for_model(family, **SMALL | TINY[family])
        headless = family in (*ENCODERS, "roberta") or config.is_encoder_decoder
        auto = AutoModel if headless else AutoModelForCausalLM
        if family == "qwen3_5":
            auto = transformers.AutoModelForImageTextToText
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = auto.from_config(config)
        for name, weight in model.named_parameters():
            if name.endswith("sinks"):  # large enough to matter, and unlike each other
                weight.data = torch.tensor([2.0, 5.0])
        model.save_pretrained(folder)
        words = Tokenizer(models.WordLevel({str(i): i for i in range(32)}, "0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="0"
        )
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def calls(monkeypatch):
    """The keyword arguments of each call that a model makes to our attention."""
    seen, attention = [], adapter.attention

    def spy(q, k, v, **options):
        seen.append(options | {"H": q.shape[1], "H_kv": k.shape[1]})
        return attention(q, k, v, **options)

    monkeypatch.setattr(adapter, "attention", spy)
    return seen
