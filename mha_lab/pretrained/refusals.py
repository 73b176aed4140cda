"""Why a packed call may be refused. These checks hold in a graph too."""

from typing import Any

from torch import Tensor

from mha_lab._checks import value_checks

PACKED = "The row holds packed texts, but "
OWN_ROWS = " Give each text a row of its own: tokenizer(texts, padding=True)."
REASONS = {
    "mixing": PACKED + "this model cannot keep them apart. Packing needs a model that "
    "mixes tokens only in self-attention: linear attention, Mamba and convolutions "
    "carry state across texts under any mask." + OWN_ROWS,
    "not_ours": PACKED + "transformers' own attention would let them see each other. "
    'For packing, use one of ours: model.set_attn_implementation("mha_lab_tiled").',
    "dropped": PACKED + "this model does not pass their bounds on to its attention. "
    "Mark them by position_ids alone, with use_cache=False and no attention_mask.",
    "busy_cache": PACKED + "packing needs a cache that is empty and not static. "
    "Position ids that stop rising start a new text." + OWN_ROWS,
    "packed_cache": "This cache holds packed texts, and new tokens would see them all."
    + OWN_ROWS,
    "encoder": PACKED + "they would all attend to the same encoder states." + OWN_ROWS,
    "too_long": PACKED + "this model scales queries by their place in the row, from "
    "config.floor_scale tokens on. Pack fewer tokens than that into a row.",
    "low_start": PACKED + "their position_ids start too low for this model. Give the "
    "collator position_ids_start=model.config.pad_token_id + 1.",
    "offsets": "cu_seq_lens_q and cu_seq_lens_k must be the same offsets, rising from "
    "0 to the number of packed tokens. Texts of 3, 2 and 4 tokens give [0, 3, 5, 9], "
    "as DataCollatorWithFlattening(return_flash_attn_kwargs=True) does.",
}
_CHECKS = {
    reason: value_checks.define(f"packing_{reason}", lambda x: ~x.any(), message)
    for reason, message in REASONS.items()
}


def refuse_if(condition: Tensor, reason: str, given: dict[str, Any]) -> None:
    """Raise ValueError for this reason, or else leave the arguments as they are."""
    zero = _CHECKS[reason](condition.long())
    # Add it to the tokens, since a compiler drops a check whose result nothing uses.
    name = "inputs_embeds" if given.get("input_ids") is None else "input_ids"
    given[name] = given[name] + zero.to(given[name].device)
