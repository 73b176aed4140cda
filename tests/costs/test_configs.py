"""Configs are held against the models that transformers builds from them."""

import copy
import json
import re
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mha_lab import costs
from mha_lab.costs.families import CACHE_ONLY, FAMILIES, NESTED_DEFAULTS
from mha_lab.costs.presets import CONFIGS
from mha_lab.costs.settings import ALIASES

# Sizes that differ from each other, so that no mix-up can cancel out.
SMALL = {"num_hidden_layers": 3, "hidden_size": 48, "num_attention_heads": 6}
SMALL |= {"vocab_size": 50, "max_position_embeddings": 19, "pad_token_id": None}
SMALL |= {"bos_token_id": None, "eos_token_id": None}
MHA = {"intermediate_size": 22}
GQA = MHA | {"num_key_value_heads": 2}
WIDE = GQA | {"head_dim": 10}
WINDOW = {"sliding_window": 4}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
BIAS = {"attention_bias": True}
MOE = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
DEEPSEEK = MHA | {"num_key_value_heads": 6, "kv_lora_rank": 14, "q_lora_rank": 18}
DEEPSEEK |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "v_head_dim": 7}
DEEPSEEK |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 2}
DEEPSEEK |= {"moe_intermediate_size": 12, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_group": 1, "topk_group": 1}
NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 5, "linear_value_head_dim": 7}
DELTA_NET |= {"linear_conv_kernel_dim": 3}
QWEN_NEXT = GQA | QWEN_MOE | DELTA_NET | {"head_dim": 8, "full_attention_interval": 3}
QWEN_NEXT |= {"shared_expert_intermediate_size": 9}

CASES = [
    ("gpt2", {}),
    ("gpt2", {"n_inner": 22, "tie_word_embeddings": False}),
    ("gpt_bigcode", {}),
    ("gpt_bigcode", {"multi_query": False}),
    ("gpt_neox", MHA),
    ("gpt_neox", MHA | {"attention_bias": False}),
    ("falcon", {}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("falcon", NEW_FALCON),
    ("falcon", NEW_FALCON | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 22}),
    ("starcoder2", GQA | WINDOW),
    ("starcoder2", GQA | {"use_bias": False}),
    ("llama", MHA),
    ("llama", WIDE | BIAS | {"mlp_bias": True, "tie_word_embeddings": True}),
    ("granite", GQA | BIAS | {"mlp_bias": True}),
    ("olmo2", GQA | BIAS),
    ("phi3", GQA | WINDOW),
    ("mistral", WIDE | WINDOW),
    ("mistral", GQA | {"sliding_window": None}),
    ("mixtral", GQA | MOE | WINDOW),
    ("qwen2", GQA | WINDOW),
    ("qwen2", GQA | QWEN_WINDOW),
    ("qwen3", WIDE | BIAS | QWEN_WINDOW),
    ("qwen3_moe", WIDE | QWEN_MOE | QWEN_WINDOW | {"mlp_only_layers": [0]}),
    ("qwen3_moe", GQA | QWEN_MOE | BIAS | {"decoder_sparse_step": 2}),
    ("qwen3_next", QWEN_NEXT | BIAS | {"mlp_only_layers": [1]}),
    ("gemma", WIDE | BIAS),
    ("gemma2", WIDE | WINDOW | BIAS),
    ("gemma3_text", WIDE | WINDOW | BIAS | {"sliding_window_pattern": 2}),
    ("gpt_oss", WIDE | WINDOW | MOE),
    ("deepseek_v2", DEEPSEEK | {"q_lora_rank": None}),
    ("deepseek_v3", DEEPSEEK),
]
each_case = pytest.mark.parametrize(
    ("family", "settings"), CASES, ids=[family for family, _ in CASES]
)


def make_config(model_type, **settings):
    from transformers import AutoConfig

    return AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def build(config, experts="eager"):
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoModel,
        AutoModelForCausalLM,
    )

    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    experts = experts if any("expert" in key for key in config.to_dict()) else None
    options = {"experts_implementation": experts, "attn_implementation": "eager"}
    auto = AutoModelForCausalLM if is_causal else AutoModel
    return auto.from_config(config, **options).eval().requires_grad_(False)


def counted(model, tokens, cache=None):
    """Run a pass, and return its FLOPs and its cache."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        out = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
    # Some models make RoPE's angles by a matrix product, which is no part of a layer.
    by_module = counter.get_flop_counts()
    angles = [sum(ops.values()) for name, ops in by_module.items() if "rotary" in name]
    return counter.get_total_flops() - sum(angles), out.cache


def assert_same_cache(m, cache, B, S):
    # transformers keeps one slot less than a window: the next token fills it.
    m = replace(m, window=m.window and m.window - 1)
    held = [x for layer in cache.layers for x in vars(layer).values()]
    held += [x for states in held if isinstance(states, dict) for x in states.values()]
    held += getattr(cache, "linear_cache", [])  # MiniMax's
    stored = sum(x.nbytes for x in held if getattr(x, "ndim", 0) > 1)
    assert costs.kv_bytes(m, S, batch=B, dtype=torch.float32) == stored


def test_every_family_has_a_case():
    assert {family for family, _ in CASES} == set(FAMILIES)


@pytest.mark.slow
@each_case
def test_parameters_flops_and_cache_match_the_real_model(family, settings):
    config = make_config(family, **SMALL | settings)
    m = costs.describe(config)
    model = build(config)
    assert costs.parameters(m) == sum(p.numel() for p in model.parameters())

    B, T = 2, 6
    flops, cache = counted(model, torch.randint(50, (B, T)))
    assert_same_cache(m, cache, B, T)
    if m.state:  # transformers runs a DeltaNet in chunks, which takes other FLOPs
        return
    # Eager attention also computes the pairs that it then masks.
    one_pair = costs.prefill(m, 1, batch=B).attention_flops
    assert flops == costs.prefill(m, T, batch=B).weight_flops + T * T * one_pair

    if not m.kv_latent:  # which transformers does not absorb
        flops, _ = counted(model, torch.randint(50, (B, 1)), cache)
        assert flops == costs.decode(m, T + 1, batch=B).flops


def test_absorbed_decode_matches_the_flop_counter():
    m = costs.describe(SMALL | DEEPSEEK | {"model_type": "deepseek_v3"})
    H, S = 6, 9
    q, latent, rope_key = torch.ones(H, 1, 10), torch.ones(S, 14), torch.ones(S, 4)
    with FlopCounterMode(display=False) as absorbing:
        q = q @ torch.ones(H, 10, 14)
        torch.ones(H, 1, 14) @ torch.ones(H, 14, 7)
    with FlopCounterMode(display=False) as attending:
        (q @ latent.T + torch.ones(H, 1, 4) @ rope_key.T) @ latent
    with FlopCounterMode(display=False) as expanding_one_token:
        latent[:1] @ torch.ones(14, H * (10 + 7))
    assert costs.decode(m, S).attention_flops == 3 * attending.get_total_flops()
    assert absorbing.get_total_flops() == expanding_one_token.get_total_flops()
    assert costs.decode(m, S).weight_flops == costs.prefill(m, 1).weight_flops


@pytest.mark.slow
@each_case
def test_a_dict_is_read_as_transformers_reads_it_or_refused(family, settings):
    whole = SMALL | settings
    assert costs.describe(whole | {"model_type": family}) == costs.describe(
        make_config(family, **whole)
    )
    for key in settings:
        rest = {name: value for name, value in whole.items() if name != key}
        try:
            ours = costs.describe(rest | {"model_type": family})
        except ValueError as refusal:
            assert key in str(refusal)
        else:
            assert ours == costs.describe(make_config(family, **rest)), key


@pytest.mark.slow
@pytest.mark.parametrize("name", costs.MODELS)
def test_presets_have_as_many_parameters_as_the_real_model(name):
    with torch.device("meta"):
        model = build(make_config(**CONFIGS[name]))
    assert costs.parameters(name) == sum(p.numel() for p in model.parameters())


def kinds(*names):
    return {"layer_types": list(names)}


FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
LOCAL = kinds(SLIDING, SLIDING, FULL)
HYBRID = kinds(LINEAR, FULL, LINEAR)
MAMBA = {"mamba_d_state": 5, "mamba_d_conv": 3, "mamba_expand": 2}
MAMBA2 = MAMBA | {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_chunk_size": 8}
LATENT = {"kv_lora_rank": 14, "qk_nope_head_dim": 10, "qk_rope_head_dim": 4}
LATENT |= {"v_head_dim": 7, "num_key_value_heads": 8}
SPARSE = LATENT | {"index_head_dim": 12, "index_topk": 3}
GEMMA4 = {"global_head_dim": 24, "num_global_key_value_heads": 1}
SHARING = {"num_hidden_layers": 5, "num_kv_shared_layers": 2}
SHARING |= kinds(SLIDING, SLIDING, FULL, SLIDING, FULL)


def mrope(*sections):
    return {"rope_parameters": {"rope_theta": 1e4, "mrope_section": list(sections)}}


# As the families' own config.json files put it, where that is not the usual way.
OWN_KEYS = {
    "afmoe": LOCAL,
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "codegen": {"rotary_dim": 4},
    "cohere2": {"sliding_window_pattern": 3},
    "cohere2_moe": LOCAL,
    "cwm": LOCAL,
    "dbrx": {
        "d_model": 64,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
    },
    "deepseek_v32": SPARSE,
    "exaone4": {"sliding_window_pattern": 3},
    "exaone_moe": LOCAL,
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 24},
    "gemma3n_text": SHARING,
    "gemma4_text": GEMMA4 | SHARING,
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True},
    "glm4_moe_lite": LATENT,
    "glm4v_moe_text": mrope(1, 1, 0),
    "glm4v_text": mrope(1, 1, 2),
    "glm_moe_dsa": SPARSE
    | {"index_topk_freq": 2}
    | kinds(*["deepseek_sparse_attention"] * 3),
    # transformers keeps every token in GPT-Neo's local layers, so stay in the window.
    "gpt_neo": {"num_layers": 3, "num_heads": 8, "window_size": 9}
    | {"attention_types": [[["global", "local", "local"], 1]]}
    | {"attention_layers": ["global", "local", "local"]},
    "granite_swa": LOCAL,
    "mellum": LOCAL,
    "muse_glimmer_text": LOCAL,
    "gptj": {"rotary_dim": 4},
    "granitemoehybrid": MAMBA2 | kinds("mamba", "attention", "mamba"),
    "helium": {"head_dim": 8},
    "jamba": MAMBA | {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1},
    "kimi_linear": LATENT
    | {
        "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3]}
        | {"num_heads": 3, "head_dim": 5, "short_conv_kernel_size": 2}
    },
    "lfm2": {"conv_L_cache": 3, "full_attn_idxs": [1]},
    "lfm2_moe": {"conv_L_cache": 3, "num_dense_layers": 3}
    | kinds("conv", FULL, "conv"),
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layer_interval": 3},
    "minicpm3": LATENT,
    "minimax": HYBRID,
    "ministral": LOCAL,
    "mistral4": LATENT,
    "mpt": {"d_model": 64},
    "nemotron_h": {"num_hidden_layers": 4, "hybrid_override_pattern": "M*-M"}
    | {"mamba_num_heads": 4, "mamba_head_dim": 6, "ssm_state_size": 5}
    | {"n_groups": 2, "conv_kernel": 3, "chunk_size": 8},
    "olmo3": {"num_hidden_layers": 4},
    "olmo_hybrid": DELTA_NET | HYBRID,
    "phi4_multimodal": WINDOW,
    "qwen2_5_vl_text": mrope(1, 1, 2),
    "qwen2_vl_text": mrope(1, 1, 2) | QWEN_WINDOW,
    "qwen3_5_moe_text": DELTA_NET | {"full_attention_interval": 3},
    "qwen3_5_text": DELTA_NET | HYBRID,
    "vaultgemma": {},
    "youtu": LATENT,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", CACHE_ONLY)
def test_other_families_give_their_cache_and_refuse_the_rest(family):
    changes = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 4}
    settings = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 8}
    settings |= {
        key: changes[key] for key in CACHE_ONLY[family].needs if key in changes
    }
    if family in OWN_KEYS:
        settings |= {"num_hidden_layers": 3} | OWN_KEYS[family]
    config = make_config(family, **settings)
    with torch.device("cpu" if family == "dbrx" else "meta"):  # its router needs values
        model = build(config, experts="batched_mm")
        out = model(torch.zeros(1, 6, dtype=torch.long), use_cache=True)
    for form in (config, settings | {"model_type": family}):
        assert_same_cache(costs.describe(form), out.cache, B=1, S=6)
    with pytest.raises(ValueError, match=f"Only the cache .* '{family}'"):
        costs.decode(config, 3)


def cache_sizes(config):
    return [costs.kv_bytes(config, S) for S in (1, 10**6)]


def other_spellings(config):
    """Yield a key, and the config's file with that key left out or under an alias."""
    file = config.to_dict()
    aliases = config.attribute_map | {b: a for a, b in config.attribute_map.items()}
    for key in filter(re.compile("head|layer|window|_size$|d_model").search, file):
        rest = {name: value for name, value in file.items() if name != key}
        yield key, rest
        if key in aliases:
            yield key, rest | {aliases[key]: file[key]}


@pytest.mark.slow
@pytest.mark.parametrize("family", CACHE_ONLY)
def test_a_raw_file_gives_the_cache_of_the_loaded_config_or_is_refused(family):
    needs = {"lfm2_moe": {"layer_types": ["conv", FULL] * 16}}
    needs |= dict.fromkeys(["glm4_moe", "glm4v_moe_text"], {"head_dim": 128})
    config = make_config(family, **needs.get(family, {}))
    for key, file in other_spellings(config):
        try:
            ours = cache_sizes(file)
        except ValueError as refusal:
            assert key in str(refusal)
        else:
            loaded = type(config).from_dict(copy.deepcopy(file))
            assert ours == cache_sizes(loaded), key


@pytest.mark.slow
def test_old_names_of_layers_and_sizes_are_read():
    for family in ("glm_moe_dsa", "deepseek_v32"):
        config = make_config(family)
        old = kinds(*["deepseek_sparse_attention"] * config.num_hidden_layers)
        assert cache_sizes(config.to_dict() | old) == cache_sizes(config)
    llama = CONFIGS["llama-3-8b"]
    assert costs.describe(llama | kinds(*["attention"] * 32)) == costs.describe(llama)
    exaone = {"model_type": "exaone", "num_layers": 30, "hidden_size": 2560}
    exaone |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    assert costs.kv_bytes_per_token(exaone) == 30 * 2 * 8 * 80 * 2


def test_a_refusal_does_not_blame_a_feature_that_is_counted():
    v4 = {"model_type": "deepseek_v4", "index_topk": 512, "compress_ratios": [128, 4]}
    with pytest.raises(ValueError, match="compresses several tokens"):
        costs.describe(v4)
    for key in ("index_topk", "attention_chunk_size", "per_layer_config"):
        with pytest.raises(ValueError, match="'unheard_of': it is not among"):
            costs.describe({"model_type": "unheard_of", key: 8})


@pytest.mark.slow
def test_deepseek_v4_is_refused_for_the_same_reason_once_loaded():
    with pytest.raises(ValueError, match="compresses several tokens"):
        costs.describe(make_config("deepseek_v4"))


def test_a_nested_config_gives_its_language_models_cache():
    text = {"model_type": "qwen3_vl_text", "num_hidden_layers": 36, "head_dim": 128}
    text |= {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": {}}
    for form in (config, text):
        assert costs.kv_bytes_per_token(form) == 147_456
    with pytest.raises(ValueError, match="is_encoder_decoder"):
        costs.describe(config | {"is_encoder_decoder": True})


@pytest.mark.slow
def test_the_weights_of_one_part_are_not_passed_off_as_the_whole():
    config = make_config("gemma3", text_config=CONFIGS["gemma-3-27b"])
    assert costs.kv_bytes(config, 9999) == costs.kv_bytes("gemma-3-27b", 9999)
    for count in (costs.parameters, lambda m: costs.max_batch(m, 8, "h100")):
        with pytest.raises(ValueError, match=r"several parts.*get_text_config\(\)"):
            count(config)
        assert count(config.get_text_config()) == count("gemma-3-27b")


@pytest.mark.slow
@pytest.mark.parametrize("family", NESTED_DEFAULTS)
def test_sizes_left_out_of_a_nested_config_are_transformers_defaults(family):
    text = {"model_type": family}
    if family == "gemma":  # PaliGemma's leaves out only head_dim
        text |= SMALL | GQA
    ours = costs.kv_bytes({"model_type": "llava", "text_config": text}, 9999)
    assert ours == costs.kv_bytes(make_config(**text), 9999)


@pytest.mark.slow
def test_a_prompt_that_looks_ahead_has_the_usual_cache():
    config = make_config(
        "paligemma", text_config=SMALL | WIDE | {"model_type": "gemma"}
    )
    assert costs.kv_bytes_per_token(config) == 3 * 2 * 2 * 10 * 2


@each_case
def test_a_value_saved_as_a_string_is_named_or_not_read(family, settings):
    flags = ["tie_word_embeddings", "is_encoder_decoder", "use_sliding_window"]
    whole = SMALL | dict.fromkeys(flags, False) | {"model_type": family} | settings
    whole["use_sliding_window"] = "sliding_window" in settings
    for key in whole.keys() - {"model_type"}:
        try:
            ours = costs.describe(whole | {key: json.dumps(whole[key])})
        except (TypeError, ValueError) as refusal:
            names = [key] + [x for x, others in ALIASES.items() if key in others]
            assert any(name in str(refusal) for name in names)
        else:
            assert key not in flags and ours == costs.describe(whole), key


def test_falcons_unused_head_count_is_not_read():
    config = {"model_type": "falcon", "n_layer": 32, "n_head": 71, "num_kv_heads": 71}
    config |= {"hidden_size": 4544, "multi_query": True, "vocab_size": 65024}
    assert costs.kv_bytes_per_token(config) == 8192


def test_plain_sizes_need_no_model_type():
    config = {"n_layer": 28, "hidden_size": 1024, "num_attention_heads": 16}
    config |= {"num_key_value_heads": 8, "head_dim": 128}
    assert costs.kv_bytes_per_token(config) == 28 * 2 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"model_type": "bert"}, "'bert'"),
        ({"model_type": None, "kv_channels": 8}, "kv_channels"),
        ({"text_config": {"model_type": "clip_text_model"}}, "'clip_text_model'"),
        ({"text_config": {"hidden_size": 64}}, "text_config has no model_type"),
        ({"num_attention_heads": 24}, "Add head_dim"),
        ({"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"index_topk": 2048}, "index_topk"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"attention_chunk_size": 8192}, "attention_chunk_size"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types lists 1"),
        ({"layer_types": ["sliding_attention"] * 32}, "sliding_window"),
        ({"sliding_window": 128}, "which layers"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "must divide"),
        (CONFIGS["deepseek-v3"] | {"moe_layer_freq": 2}, "moe_layer_freq"),
    ],
)
def test_what_cannot_be_counted_is_refused_by_name(change, named):
    with pytest.raises(ValueError, match=named):
        costs.describe(CONFIGS["llama-3-8b"] | change)
