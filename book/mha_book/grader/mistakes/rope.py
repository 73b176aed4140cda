"""Mistakes in rotary positions."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    "rope_interleaved": Mistake(
        "Adjacent features are paired",
        "That is the interleaved layout. The half layout pairs each feature with the "
        "one half a vector away.",
        chapter=5,
    ),
    "rope_mixed_layouts": Mistake(
        "The two layouts are mixed",
        "The angles are laid out for one pairing and the features for the other.",
        chapter=5,
    ),
    "rope_reversed": Mistake(
        "The pairs rotate the wrong way",
        "Scores would still depend on relative position alone, but no pretrained "
        "weights fit.",
        chapter=5,
    ),
    "rope_not_a_rotation": Mistake(
        "The pairs are not rotated",
        "Check each sign, sine and cosine: position 0 changes nothing, and no "
        "position changes a pair's length.",
        chapter=5,
    ),
    "rope_overwrites_half": Mistake(
        "The second half is made from the new first half",
        "A slice is a view, so writing the first half changed what you read next.",
        chapter=5,
    ),
    "rope_frequencies": Mistake(
        "The frequencies are wrong",
        "The first pair is right and the rest are not. Check the base and its "
        "exponent.",
        chapter=5,
    ),
    "positions_ignored": Mistake(
        "Tokens are numbered from 0, whatever positions says",
        "With a cache, every new token would be rotated as the first.",
        chapter=5,
    ),
    "positions_shifted": Mistake(
        "The positions are offset",
        "A token's position is the number of tokens before it. With a KV cache, the "
        "first new one is the cache's length before you append.",
        chapter=5,
    ),
}
