"""Mistakes in a KV cache."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    "cache_ignored": Mistake(
        6,
        "The query attends only to the new tokens",
        "The cached keys and values never reach the scores.",
    ),
    "attends_before_append": Mistake(
        6,
        "A new token cannot see itself",
        "Attention runs over the cache as it was before this step.",
    ),
    "cache_not_updated": Mistake(
        6,
        "The returned KV cache lacks some tokens",
        "The next step needs every token so far, the old and the new.",
    ),
    "cache_order": Mistake(
        6,
        "New tokens are put in front of the old",
        "One query would not notice, but a causal mask depends on the order.",
    ),
    "cache_mixed_up": Mistake(
        6,
        "Keys and values are mixed up in the KV cache",
        "One of them is stored where the other belongs. Look for a line that you "
        "copied.",
    ),
    "cache_wrong_axis": Mistake(
        6, "The KV cache grows along the wrong axis", "It should gain tokens only."
    ),
    "results_swapped": Mistake(
        None,
        "The results come back in the wrong order",
        "Compare your return line with the signature in the task.",
    ),
}
