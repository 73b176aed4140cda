"""Mistakes in the online softmax: over tiles, and in merging two splits."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    # FlashAttention
    "accumulator_not_rescaled": Mistake(
        9,
        "The accumulator is not rescaled",
        "When a tile raises the maximum, the values summed so far are still weighted "
        "against the old one.",
    ),
    "sum_not_rescaled": Mistake(
        9,
        "The running sum is not rescaled",
        "When a tile raises the maximum, the denominator so far is still measured "
        "against the old one.",
    ),
    "rescale_inverted": Mistake(
        9,
        "The rescaling factor is upside down",
        "A larger maximum should shrink the old terms. Yours grow.",
    ),
    "rescale_without_exp": Mistake(
        9,
        "The rescaling factor is not an exponential",
        "The old terms are exponentials of a score minus the old maximum. What factor "
        "turns that into the new maximum?",
    ),
    "old_sum_added_twice": Mistake(
        9,
        "The old sum is added twice",
        "It is kept as it was, and added again rescaled. Look for a stray +=.",
    ),
    "accumulator_overwritten": Mistake(
        None,
        "Each tile replaces the accumulator",
        "Only the last step of the loop reaches the result. The steps should add up.",
    ),
    "wrong_base": Mistake(
        None,
        "exp and exp2 are mixed up",
        "exp2 needs its exponent multiplied by log2(e), exactly once. exp does not.",
    ),
    "max_not_updated": Mistake(
        None,
        "The running maximum is never updated",
        "It stays at -inf, so each step rescales all that came before it to zero.",
    ),
    "rescale_misplaced": Mistake(
        9,
        "The new tile is rescaled too",
        "It is already measured against the new maximum. Only the old sums need "
        "rescaling.",
    ),
    "tile_not_rescaled": Mistake(
        9,
        "A tile's weights are measured against its own maximum",
        "The sums are measured against the running maximum, so the tile must be too.",
    ),
    "stale_max": Mistake(
        9,
        "The scores are shifted by a maximum that is still -inf",
        "Update the running maximum with this tile's before you exponentiate.",
    ),
    "state_not_reset": Mistake(
        9,
        "One tile of queries inherits the sums of the last",
        "The running maximum, the running sum and the accumulator belong to one tile "
        "of queries. Set them up inside that loop.",
    ),
    "wrong_tile": Mistake(
        9,
        "The wrong tile of keys or values is read",
        "Both should be sliced with the inner loop's index.",
    ),
    "loop_ends_early": Mistake(
        9,
        "Only the first tile of keys is visited",
        "Check the range of the loop, and the indentation of what follows it.",
    ),
    "max_not_running": Mistake(
        9,
        "A tile's own maximum replaces the running one",
        "Use the larger of the two, and keep that for the next tile. Otherwise the "
        "reference point can fall, and correcting for a fall overflows.",
    ),
    "max_starts_at_zero": Mistake(
        9,
        "The running maximum starts at 0, or at another number that is too high",
        "If all of a row's scores are far below it, every exp underflows.",
    ),
    "sum_starts_at_one": Mistake(
        9,
        "The running sum starts at 1",
        "That counts a key that does not exist. Only a running maximum of -inf would "
        "rescale it away.",
    ),
    "softmax_per_tile": Mistake(
        9,
        "Each tile gets a softmax of its own",
        "Every tile then counts the same, however low its scores are.",
    ),
    "normalised_every_tile": Mistake(
        9,
        "The accumulator is divided inside the loop",
        "Early tiles are divided again by every later total.",
    ),
    "normalised_twice": Mistake(
        9,
        "The output is divided by the running sum twice",
        "Keep it normalized at every step, or divide once at the end, but not both.",
    ),
    "last_tile_dropped": Mistake(
        9,
        "The last tile is skipped",
        "Check where the loop stops. The last tile may be shorter than block_size.",
    ),
    "padding_not_masked": Mistake(
        9,
        "The padding of the last tile counts as keys",
        "A key of zeros scores 0, and that earns it a share of the weight.",
    ),
    "fused_kernel": Mistake(
        9,
        "A fused attention kernel does the work",
        "That is the right choice at work, but here the task is to write its loop.",
    ),
    "builds_score_matrix": Mistake(
        9,
        "The whole score matrix is materialized",
        "In one piece or in tiles kept at once, it takes the O(T²) memory that "
        "FlashAttention exists to avoid. Be done with each tile before the next.",
    ),
    # Merging
    "merge_unweighted": Mistake(
        12,
        "The two outputs count equally",
        "The split that holds more of the softmax's denominator should count for more.",
    ),
    "merge_weights_swapped": Mistake(
        12, "Each output gets the other's weight", "The larger lse should count more."
    ),
    "merge_weights_are_logs": Mistake(
        12,
        "The outputs are weighted by lse itself",
        "An lse (log-sum-exp) is the log of a split's softmax denominator, not the "
        "denominator.",
    ),
    "merge_weights_wrong": Mistake(
        12,
        "The outputs are weighted wrongly",
        "The merged lse is right. Each output's weight is its split's share of the "
        "merged denominator, and the two sum to 1.",
    ),
    "lse_wrong": Mistake(
        12,
        "The merged lse is wrong",
        "It should be the log of the sum of both splits' denominators, or the next "
        "merge will go wrong.",
    ),
    "lse_broadcast": Mistake(
        12,
        "The weights are broadcast along the features",
        "An lse has one axis fewer than its output, and broadcasting lines shapes up "
        "from the right.",
    ),
}
