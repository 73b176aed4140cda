"""Mistakes in a KV cache."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    "cache_ignored": Mistake(
        "The query attends only to the new tokens",
        "The cached keys and values never reach the scores.",
        chapter=6,
    ),
    "cache_not_updated": Mistake(
        "The returned KV cache lacks some tokens",
        "The next step needs every token so far, the old and the new.",
        chapter=6,
    ),
    "cache_order": Mistake(
        "New tokens are put in front of the old",
        "One query would not notice, but a causal mask depends on the order.",
        chapter=6,
    ),
    "cache_mixed_up": Mistake(
        "Keys and values are mixed up in the KV cache",
        "One of them is stored where the other belongs. Look for a line that you "
        "copied.",
        chapter=6,
    ),
    "results_swapped": Mistake(
        "The results come back in the wrong order",
        "Compare your return line with the signature in the task.",
        repeats_task=True,
    ),
}
