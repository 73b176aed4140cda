"""Packed texts, against each text alone on transformers' own eager attention."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from transformers import DataCollatorWithFlattening, DynamicCache

from mha_lab.pretrained import load
from tests.pretrained.tiny import (
    BACKENDS,
    CACHE,
    LargestTensor,
    assert_as_eager,
    eager,
    generated_logits,
    left_padding,
    token_ids,
)

OFFSETS = {"return_flash_attn_kwargs": True}
NO_POSITIONS = {"return_position_ids": False}
FORMS = {
    "positions": {},
    "offsets": OFFSETS | NO_POSITIONS,
    "seq_idx": {"return_seq_idx": True} | NO_POSITIONS,
    "all": OFFSETS | {"return_seq_idx": True},
}
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def some_texts(lengths=(4, 1, 1, 7)):
    return [token_ids(1, n)[0] for n in lengths]


def pack(texts, labels=False, **options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": x} for x in texts])
    return {name: x for name, x in batch.items() if labels or name != "labels"}


def alone(model, texts):
    with eager(model):
        return torch.cat([model(text[None])[0][0] for text in texts])


def blocks(texts):
    """A causal mask [1,1,T,T] with one block for each text."""
    ones = [torch.ones(len(text), len(text)).tril() for text in texts]
    return torch.block_diag(*ones).bool()[None, None]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["positions", "offsets"])
@torch.enable_grad()
def test_logits_loss_and_gradients(saved, calls, form, backend):
    model, _ = load(saved("gpt2"), backend)
    texts, weights = some_texts(), list(model.parameters())
    calls.clear()
    packed = model(**pack(texts, labels=True, **FORMS[form]))
    how = "mask" if backend == "sdpa" else "cu_seqlens"
    assert [call.get(how) is not None for call in calls] == [True] * 2

    logits = alone(model, texts)
    predictions = [x[:-1] for x in logits.split([len(text) for text in texts])]
    loss = F.cross_entropy(torch.cat(predictions), torch.cat([x[1:] for x in texts]))
    assert_close((packed.logits[0], packed.loss), (logits, loss), **CLOSE)
    ours, theirs = (torch.autograd.grad(x, weights) for x in (packed.loss, loss))
    assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("backend", ["tiled", "sdpa"])
@pytest.mark.parametrize(
    "family",
    ["opt", "mistral", "gemma3_text", "llama4_text", "bert", "modernbert"],
)
def test_windows_chunks_and_encoders_in_every_form(saved, family, backend):
    model, _ = load(saved(family), backend)
    texts = some_texts()
    expected, ones = alone(model, texts), torch.ones(1, 13, dtype=torch.long)
    for form in FORMS.values():
        for options in ({}, {"use_cache": False}, {"attention_mask": ones}):
            assert_close(
                model(**pack(texts, **form), **options)[0][0], expected, **CLOSE
            )


@pytest.mark.parametrize(
    ("family", "backend"),
    [(f, b) for f in ("mistral", "llama4_text", "bert") for b in ("naive", "tiled")]
    + [("gpt2", "sdpa"), ("gpt_oss", "tiled")]
    + [pytest.param("mistral", "triton", marks=pytest.mark.slow)],
)
def test_several_rows_with_padding_before_between_and_after(saved, family, backend):
    model, _ = load(saved(family), backend)
    _ = -1  # padding
    positions = torch.tensor(
        [
            [0, 1, 2, 3, 0, 1, 2, 3, 4, _, _],
            [_, _, 0, 1, _, 0, 1, 2, 3, 4, 0],
            [_, 0, 1, 2, 3, 4, 5, 6, 7, 8, _],
        ]
    )
    ids, real = token_ids(3, 11), positions >= 0
    expected = alone(model, ids[real].split([4, 5, 2, 5, 1, 9]))
    for filler in (0, 1, 50):
        numbered = positions.masked_fill(~real, filler)
        out = model(ids, attention_mask=real.long(), position_ids=numbered)[0]
        assert_close(out[real], expected, **CLOSE)


def test_masks_that_a_vision_model_makes_are_not_the_callers_own(saved):
    model, _ = load(saved("gemma3"), "tiled")
    texts, image = some_texts([3, 5]), {"pixel_values": torch.randn(1, 3, 4, 4)}
    texts[1][2] = model.config.image_token_index

    def run(input_ids, **options):
        return model(input_ids, token_type_ids=(input_ids == 0).long(), **options)[0][0]

    with eager(model):
        expected = torch.cat([run(texts[0][None]), run(texts[1][None], **image)])
    out = run(**pack(texts), **image, attention_mask=torch.ones(1, 8))
    assert_close(out, expected, **CLOSE)


def test_ids_with_no_batch_axis(saved):
    model = load(saved("gpt2"), "tiled")[0].base_model
    texts = some_texts()
    out = model(**{name: x[0] for name, x in pack(texts).items()})[0]
    assert_close(out.squeeze(0), alone(model, texts), **CLOSE)


def test_padding_may_follow_the_last_offset(saved):
    model, _ = load(saved("gpt2"), "tiled")
    texts = some_texts()
    batch = pack(texts, **FORMS["offsets"])
    batch["input_ids"] = F.pad(batch["input_ids"], (0, 3))
    out = model(**batch, attention_mask=left_padding([3], 16).flip(1)).logits
    assert_close(out[0, :13], alone(model, texts), **CLOSE)


def test_positions_may_start_anywhere(saved):
    model, _ = load(saved("llama4_text"), "tiled")  # RoPE heeds only their differences
    texts = some_texts()
    out = model(**pack(texts, position_ids_start=5)).logits[0]
    assert_close(out, alone(model, texts), **CLOSE)


def test_a_model_that_does_not_count_from_zero(saved):
    model, _ = load(saved("roberta"), "tiled")
    texts = some_texts()
    with pytest.raises(ValueError, match="position_ids_start=.*pad_token_id \\+ 1"):
        model(**pack(texts))
    advised = {"position_ids_start": model.config.pad_token_id + 1}
    for form in (advised, FORMS["offsets"]):
        assert_close(model(**pack(texts, **form))[0][0], alone(model, texts), **CLOSE)


@pytest.mark.parametrize("B", [1, 2])
def test_long_rows_on_tiled_build_nothing_of_size_T_by_T(saved, B):
    model, _ = load(saved("llama"), "tiled")
    positions = torch.arange(550).repeat(B, 2)
    with LargestTensor() as largest:
        model(token_ids(B, 1100), position_ids=positions, use_cache=False)
    assert largest.size < 1100**2 / 4


def test_the_weights_between_texts_are_zero(saved):
    model, _ = load(saved("llama"))
    texts = some_texts()
    for weights in model(**pack(texts), output_attentions=True).attentions:
        assert torch.equal(weights > 0, blocks(texts).expand_as(weights))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # 5.15's name
@torch.enable_grad()
def test_gradient_checkpointing_recomputes_with_each_calls_own_texts(saved):
    model, _ = load(saved("llama"), "tiled")
    batches = [pack(some_texts(n), labels=True) for n in [(2, 5), (4, 3)]]

    def gradients():
        model.zero_grad()
        sum(model(**batch).loss for batch in batches).backward()
        return [weight.grad for weight in model.parameters()]

    expected = gradients()
    model.train().gradient_checkpointing_enable()
    assert_close(gradients(), expected, **CLOSE)


def test_copies_keep_texts_apart_even_if_loaded_in_inference_mode(saved):
    with torch.inference_mode():
        model, _ = load(saved("llama"))
    texts = some_texts()
    out = copy.deepcopy(model)(**pack(texts)).logits[0]
    assert_close(out, alone(model, texts), **CLOSE)


# What is not packing


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_jump_forward_starts_no_text(saved, use_cache):
    model, _ = load(saved("llama"), "tiled")
    batch = {"input_ids": token_ids(1, 4), "position_ids": torch.tensor([[0, 1, 8, 9]])}
    with eager(model):
        expected = model(**batch, attention_mask=torch.ones(1, 4)).logits
    assert_close(model(**batch, use_cache=use_cache).logits, expected, **CLOSE)


def test_a_callers_mask_overrides_the_positions(saved):
    model, _ = load(saved("llama"), "tiled")
    ids, positions = token_ids(1, 4), torch.tensor([[0, 1, 2, 2]])  # two candidates
    tree = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
    tree[..., 3, 2] = False
    out = model(ids, attention_mask=tree, position_ids=positions).logits[0, -1]
    assert_close(out, alone(model, [ids[0, [0, 1, 3]]])[-1], **CLOSE)


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("family", ["gpt2", "qwen3_next"])
def test_generate_on_padding_is_not_packing(saved, family, options):
    model, _ = load(saved(family), "tiled")
    plain = type(model).from_pretrained(saved(family), attn_implementation="eager")
    ids, real = token_ids(3, 6), left_padding([0, 3, 0], 6)
    real[2, -2:] = 0  # after padding on the right, generate() goes on from position 1
    ours, theirs = (generated_logits(m, ids, real, **options) for m in (model, plain))
    assert_close(ours, theirs, **CLOSE)
    with eager(model):
        assert_close(generated_logits(model, ids, real, **options), theirs, **CLOSE)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"prefill_chunk_size": 2}],
    ids=str,
)
def test_other_ways_to_generate_are_not_packing(saved, options):
    model, _ = load(saved("llama"), "tiled")
    ids, real = token_ids(1, 3).repeat(1, 3), left_padding([3], 9)
    assert_as_eager(model, lambda: generated_logits(model, ids, real, **options))


# Refusals


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "minimax", "lfm2"])
def test_a_model_that_carries_state_refuses_packing(saved, family):
    model, _ = load(saved(family))
    texts = some_texts()
    batches = [pack(texts, **form) for form in FORMS.values()]
    batches.append(
        {"input_ids": torch.cat(texts)[None], "attention_mask": blocks(texts)}
    )
    for implementation in ("mha_lab_tiled", "eager"):
        model.set_attn_implementation(implementation)
        for batch in batches:
            with pytest.raises(ValueError, match="packed texts.*Packing needs"):
                model(**batch, use_cache=False)
        one = model(**pack(texts[-1:], **FORMS["all"])).logits[0]
        assert_close(one, alone(model, texts[-1:]), **CLOSE)


def test_an_encoder_decoder_refuses_packing(saved):
    model, _ = load(saved("t5"))
    with pytest.raises(ValueError, match="packed texts"):
        model(**pack(some_texts()), decoder_input_ids=token_ids(1, 2))


@pytest.mark.parametrize("theirs", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "family", ["gpt2", "llama4_text", "gemma3", "bert", "modernbert"]
)
def test_transformers_own_attention_is_right_or_refuses(saved, family, theirs):
    model, _ = load(saved(family))
    texts = some_texts()
    expected, right = alone(model, texts), []
    for name, form in FORMS.items():
        for use_cache, mask in [
            (True, None),
            (False, None),
            (False, torch.ones(1, 13)),
        ]:
            batch = pack(texts, **form) | {
                "use_cache": use_cache,
                "attention_mask": mask,
            }
            model.set_attn_implementation(theirs)
            try:
                out = model(**batch)[0][0]
                right.append((name, use_cache))
            except ValueError as error:
                model.set_attn_implementation(str(error).split('"')[1])  # its advice
                out = model(**batch)[0][0]
            assert_close(out, expected, **CLOSE)
    assert family != "gpt2" or right == [("positions", False)]


def test_a_model_that_drops_arguments_is_right_or_refuses(saved):
    model, _ = load(saved("stablelm"), "tiled")
    texts = some_texts()
    with pytest.raises(ValueError, match="position_ids alone, with use_cache=False"):
        model(**pack(texts))
    out = model(**pack(texts), use_cache=False).logits[0]
    assert_close(out, alone(model, texts), **CLOSE)


def test_offsets_need_a_model_from_load(saved):
    model = transformers.AutoModel.from_pretrained(
        saved("llama"), attn_implementation="mha_lab_tiled"
    )
    with pytest.raises(NotImplementedError, match=r"packed texts.*load\(\)"):
        model(**pack(some_texts(), **OFFSETS))


def test_a_packed_cache_cannot_be_continued(saved):
    model, _ = load(saved("llama"), "tiled")
    texts, step = some_texts(), token_ids(1, 1)
    cache = DynamicCache(config=model.config)
    out = model(**pack(texts), **{CACHE: cache}).logits[0]
    assert_close(out, alone(model, texts), **CLOSE)
    for used in (pickle.loads(pickle.dumps(cache)), model(**pack(texts))[CACHE]):
        with pytest.raises(ValueError, match="cache holds packed texts"):
            model(step, **{CACHE: used})
        assert used.get_seq_length() == 13

    cache.crop(-13)
    model(texts[0][None], **{CACHE: cache})
    expected = alone(model, [torch.cat([texts[0], step[0]])])[-1:]
    assert_close(model(step, **{CACHE: cache}).logits[0], expected, **CLOSE)


@pytest.mark.parametrize("implementation", ["mha_lab_tiled", "eager"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_refuses_a_packed_prompt(saved, cache, implementation):
    model, _ = load(saved("llama"))
    model.set_attn_implementation(implementation)
    with pytest.raises(ValueError, match="packed texts"):
        model.generate(
            **pack(some_texts()), max_new_tokens=2, cache_implementation=cache
        )


def test_a_new_text_cannot_follow_a_cached_one(saved):
    model, _ = load(saved("llama"), "tiled")
    cache = model(token_ids(1, 3))[CACHE]
    with pytest.raises(ValueError, match="packed texts.*cache that is empty"):
        model(**pack(some_texts([2])), **{CACHE: cache})


def test_a_row_whose_slots_would_scale_the_queries_is_refused(saved):
    model, _ = load(saved("llama4_text"), "tiled")
    model.config.floor_scale = 13
    with pytest.raises(ValueError, match="floor_scale"):
        model(**pack(some_texts()))


@pytest.mark.parametrize(
    "offsets", [[4, 7], [0, 4], [0, 4, 9], [0, 5, 4, 7], [[0, 4, 7]], [0]], ids=str
)
def test_bad_offsets(saved, offsets):
    model, _ = load(saved("llama"), "sdpa")
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        model(token_ids(1, 7), cu_seq_lens_q=torch.tensor(offsets))


# In a graph


def compiled(model):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(model, fullgraph=True, backend=counter), counter


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend", "form"),
    [
        ("gpt2", "naive", "positions"),
        ("mistral", "tiled", "all"),
        ("llama", "triton", "positions"),
        ("llama4_text", "tiled", "offsets"),
        ("bert", "sdpa", "offsets"),
    ],
)
def test_another_packing_compiles_nothing_new(saved, family, backend, form):
    model, _ = load(saved(family), backend)
    run, counter = compiled(model)
    for lengths in [(4, 2, 7), (7, 5, 1)]:
        texts = some_texts(lengths)
        batch = pack(texts, **FORMS[form])
        assert_close(run(**batch)[0][0], alone(model, texts), **CLOSE)
    # BertModel has no head, so the hook is on the outermost module and compiled apart.
    assert counter.frame_count == (2 if family == "bert" else 1)


@pytest.mark.slow
def test_a_graph_refuses_what_eager_mode_refuses(saved):
    model, _ = load(saved("lfm2"), "tiled")
    run, _ = compiled(model)
    whole = some_texts([13])
    out = run(**pack(whole), use_cache=False).logits[0]
    assert_close(out, alone(model, whole), **CLOSE)
    with pytest.raises(ValueError, match="Packing needs"):
        run(**pack(some_texts()), use_cache=False)

    model, _ = load(saved("llama"), "tiled")
    run, _ = compiled(model)
    run(token_ids(1, 1), **{CACHE: run(**pack(whole))[CACHE]})
    with pytest.raises(ValueError, match="cache holds packed texts"):
        run(token_ids(1, 1), **{CACHE: run(**pack(some_texts()))[CACHE]})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.(tra|scr)")
@pytest.mark.parametrize("mode", ["export", "trace", "vmap"])
def test_a_program_made_on_one_text_keeps_packed_ones_apart(saved, mode):
    model, _ = load(saved("llama"))
    model.requires_grad_(False)

    class Logits(torch.nn.Sequential):
        def forward(self, ids, positions):
            return self[0](ids, position_ids=positions, use_cache=False).logits

    texts, module = some_texts(), Logits(model)
    example, batch = tuple(pack(some_texts([13])).values()), pack(texts).values()
    if mode == "vmap":
        out = torch.vmap(module)(*(x[None] for x in batch))[0]
    elif mode == "export":
        out = torch.export.export(module, example).module()(*batch)
    else:
        out = torch.jit.trace(module, example, check_trace=False)(*batch)
    assert_close(out[0], alone(model, texts), **CLOSE)
