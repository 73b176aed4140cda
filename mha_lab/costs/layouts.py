"""Read from a config what each layer keeps: every token, a window, or a state."""

from collections import Counter
from typing import Any

from mha_lab.costs.dialects import FULL, LINEAR, SLIDING
from mha_lab.costs.families import Family
from mha_lab.costs.settings import Settings, count, flag, lacks, listed, size

GLOBAL = {FULL, "hybrid"}
LOCAL = {SLIDING, "chunked_attention"}
STATEFUL = {LINEAR, "conv", "hybrid"}
STATELESS = {"mlp", "moe"}


def read_layout(config: Settings, family: Family) -> dict[str, Any]:
    # Qwen's configs give a window and then switch it off.
    window_is_on = flag({"use_sliding_window": True, **config}, "use_sliding_window")
    kinds = _kinds(config, family, window_is_on)
    known = GLOBAL | LOCAL | STATEFUL | STATELESS if family.state else {FULL} | LOCAL
    if other := sorted(set(kinds) - known):
        raise ValueError(
            f"Cannot count layer_types {other} in model_type "
            f"{config.get('model_type')!r}, only {sorted(known)}."
        )
    # In Gemma 3n and 4, the last layers read an earlier layer's cache.
    shared = count(config, "num_kv_shared_layers", 0)
    if shared and not config.get("model_type", "").startswith(("gemma3n", "gemma4")):
        raise ValueError("Cannot count num_kv_shared_layers outside Gemma 3n and 4.")
    owners = Counter(kinds[: -shared or None])
    full, local, stateful = (
        sum(owners[kind] for kind in group) for group in (GLOBAL, LOCAL, STATEFUL)
    )
    sizes = {"uncached_layers": len(kinds) - full - local}
    sizes["index_dim"] = count(config, "index_dim", 0)
    if local:
        if not window_is_on:
            raise ValueError(
                "layer_types has sliding layers, but use_sliding_window is off. "
                "Make them agree."
            )
        sizes |= {"window": size(config, "sliding_window"), "global_layers": full}
    if dim := count(config, "global_kv_dim", 0):
        sizes |= {"global_kv_dim": dim, "global_layers": full}
    if family.state:
        state, conv_state = family.state(config)
        sizes |= {"state": stateful * state, "conv_state": stateful * conv_state}
    return sizes


def _kinds(config: Settings, family: Family, window_is_on: bool) -> list[str]:
    layers = size(config, "num_hidden_layers")
    if kinds := listed(config, "layer_types", str):
        if len(kinds) != layers:
            raise ValueError(
                f"layer_types lists {len(kinds)} layers, but num_hidden_layers is "
                f"{layers}. Make them agree."
            )
        return kinds
    if family.state:
        raise lacks("layer_types")
    if not (window_is_on and config.get("sliding_window")):
        return [FULL] * layers
    if family.slides is None:
        raise ValueError(
            "The config has a sliding_window, and no layer_types to say which layers "
            "use it. Add that list, which transformers.AutoConfig may fill in. If no "
            "layer has a window, set sliding_window to None."
        )
    return [SLIDING if family.slides(config, i) else FULL for i in range(layers)]
