"""Mistakes in rotary positions."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    "rope_interleaved": Mistake(
        5,
        "Adjacent features are paired",
        "That is the interleaved layout. The half layout pairs each feature with the "
        "one half a vector away.",
    ),
    "rope_mixed_layouts": Mistake(
        5,
        "The two layouts are mixed",
        "The angles are laid out for one pairing and the features for the other.",
    ),
    "rope_reversed": Mistake(
        5,
        "The pairs rotate the wrong way",
        "Scores would still depend on relative position alone, but no pretrained "
        "weights fit.",
    ),
    "rope_not_a_rotation": Mistake(
        5,
        "The pairs are not rotated",
        "Check each sign, sine and cosine: position 0 changes nothing, and no "
        "position changes a pair's length.",
    ),
    "rope_overwrites_half": Mistake(
        5,
        "The second half is made from the new first half",
        "A slice is a view, so writing the first half changed what you read next.",
    ),
    "rope_frequencies": Mistake(
        5,
        "The frequencies are wrong",
        "The first pair is right and the rest are not. Check the base and its "
        "exponent.",
    ),
    "positions_ignored": Mistake(
        5,
        "Tokens are numbered from 0, whatever positions says",
        "With a cache, every new token would be rotated as the first.",
    ),
    "positions_shifted": Mistake(
        5,
        "The positions are offset",
        "A token's position is the number of tokens before it. With a KV cache, the "
        "first new one is the cache's length before you append.",
    ),
    "rope_wrong_angles": Mistake(
        5,
        "The pairs rotate by the wrong angles",
        "The right features are paired and rotated. Check how each angle is made from "
        "its position and frequency.",
    ),
    "rope_missing": Mistake(
        5,
        "Some queries or keys are not rotated",
        "A score depends on relative position only if both are, and that includes the "
        "keys in the KV cache.",
    ),
    "rope_on_values": Mistake(
        5,
        "The values are rotated too",
        "RoPE puts position into the scores, so only queries and keys are rotated.",
    ),
    "rope_before_split": Mistake(
        5,
        "RoPE is applied before the split into heads",
        "Each head is rotated on its own, with frequencies that follow from d_h.",
    ),
    "cache_rotated_again": Mistake(
        6,
        "Cached keys are rotated again at every step",
        "Rotate each key once, before it joins the KV cache.",
    ),
}
