"""Read one value from a config, and name its key if it is missing or malformed."""

from collections.abc import Mapping
from typing import Any

from mha_lab import _checks

Settings = Mapping[str, Any]

# Other names for the same thing.
ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "intermediate_size": ("n_inner", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
    "num_local_experts": ("num_experts", "n_routed_experts"),
    "layer_types": ("layers_block_type",),
}


def size(config: Settings, key: str, default: int | None = None) -> int:
    return _checks.positive_int(key, _given(config, key, default))


def count(config: Settings, key: str, default: int | None = None) -> int:
    """A size that may also be 0."""
    return 0 if _given(config, key, default) == 0 else size(config, key, default)


def flag(config: Settings, key: str) -> bool:
    fix = "In config.json, write true or false with no quotes."
    return config.get(key) is not None and _checks.flag(key, config[key], fix)


def listed(config: Settings, key: str, of: type) -> list[Any]:
    """A list that is empty if the config leaves it out."""
    items = [] if config.get(key) is None else config[key]
    if not (isinstance(items, list | tuple) and all(isinstance(x, of) for x in items)):
        raise TypeError(f"{key} must be a list of {of.__name__}, got {items!r}.")
    return list(items)


def nested(config: Settings, key: str) -> Settings:
    """A config within a config, which is empty if it is left out."""
    inner = config.get(key) or {}
    inner = inner.to_dict() if hasattr(inner, "to_dict") else inner
    if not isinstance(inner, Mapping):
        raise TypeError(f"{key} must be a dict, got {inner!r}.")
    return inner


def lacks(key: str) -> ValueError:
    return ValueError(
        f"The config gives no {' or '.join([key, *ALIASES.get(key, ())])}. Add it. "
        "For a raw config.json, transformers.AutoConfig may fill in a default."
    )


def _given(config: Settings, key: str, default: int | None) -> Any:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise lacks(key)
    return value
