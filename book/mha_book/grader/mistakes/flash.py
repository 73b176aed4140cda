"""Mistakes in the online softmax."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    "accumulator_not_rescaled": Mistake(
        "The accumulator is not rescaled",
        "When a tile raises the maximum, the values summed so far are still weighted "
        "against the old one.",
        chapter=9,
    ),
    "sum_not_rescaled": Mistake(
        "The running sum is not rescaled",
        "When a tile raises the maximum, the denominator so far is still measured "
        "against the old one.",
        chapter=9,
    ),
    "accumulator_overwritten": Mistake(
        "Each tile replaces the accumulator",
        "Only the last step of the loop reaches the result. The steps should add up.",
    ),
    "wrong_base": Mistake(
        "exp and exp2 are mixed up",
        "exp2 needs its exponent multiplied by log2(e), exactly once. exp does not.",
    ),
    "max_not_updated": Mistake(
        "The running maximum is never updated",
        "It stays at -inf, so each step rescales all that came before it to zero.",
    ),
    "max_not_running": Mistake(
        "A tile's own maximum replaces the running one",
        "Use the larger of the two, and keep that for the next tile. Otherwise the "
        "reference point can fall, and correcting for a fall overflows.",
        chapter=9,
    ),
    "max_starts_at_zero": Mistake(
        "The running maximum starts at 0, or at another number that is too high",
        "If all of a row's scores are far below it, every exp underflows.",
        chapter=9,
    ),
    "softmax_per_tile": Mistake(
        "Each tile gets a softmax of its own",
        "Every tile then counts the same, however low its scores are.",
        chapter=9,
    ),
    "normalised_every_tile": Mistake(
        "The accumulator is divided inside the loop",
        "Early tiles are divided again by every later total.",
        chapter=9,
    ),
    "padding_not_masked": Mistake(
        "The padding of the last tile counts as keys",
        "A key of zeros scores 0, and that earns it a share of the weight.",
        chapter=9,
    ),
    "builds_score_matrix": Mistake(
        "The whole score matrix is materialized",
        "In one piece or in tiles kept at once, it takes the O(T²) memory that "
        "FlashAttention exists to avoid. Be done with each tile before the next.",
        chapter=9,
    ),
}
