"""What the grader says when it knows the symptom or the step, and not the mistake."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    # Symptoms, for when no known mistake accounts for the results.
    "not_implemented": Mistake(
        None,
        "Not written yet",
        "Fill in the template and run the check again. A first attempt is enough: "
        "if it is wrong, the report will say how.",
    ),
    "exception": Mistake(
        None, "Your code raised an error", "It stopped on an input that is valid."
    ),
    "returns_none": Mistake(
        None, "Nothing came back", "The result is None. Is a return missing?"
    ),
    "wrong_type": Mistake(
        None,
        "The result is not what the task returns",
        "Check the number of results, and that each one is an array of real numbers.",
    ),
    "wrong_shape": Mistake(
        None,
        "The result has the wrong shape",
        "Write the shape beside each line and find the first that surprises you.",
    ),
    "nan": Mistake(
        None,
        "The result holds NaN or infinity",
        "The right answer is finite here. Print the steps to find the first that "
        "is not: 0/0, inf/inf, inf - inf and 0 × inf all give NaN.",
    ),
    "mismatch": Mistake(
        None,
        "The values are wrong",
        "They fit none of the mistakes that the grader knows, so it will not guess. "
        "Work through the example by hand and compare each step.",
    ),
    "not_repeatable": Mistake(
        None,
        "Two calls on the same input differ",
        "Something is drawn at random, left uninitialized or kept between calls.",
    ),
    # The step that is wrong, for when the mistake within it is not a known one.
    "scores_wrong": Mistake(
        None,
        "The attention weights are wrong",
        "With all scores equal your output is right, so the mask and the values are. "
        "Check how the queries and keys are made, their matmul and the softmax.",
    ),
    "cached_scores_wrong": Mistake(
        6,
        "The scores are wrong once there is a KV cache",
        "One full pass is right, and so are the mask and the values. Check the "
        "positions of the new tokens, and the keys that you cache.",
    ),
    "wrong_keys_visible": Mistake(
        3,
        "The mask lets the wrong keys through",
        "In each row of the example, compare which keys are not 0.",
    ),
    "output_reordered": Mistake(
        None,
        "The right numbers come back in the wrong places",
        "All the math is right. Check the last reshape or transpose: it must undo "
        "the first, with the axes in the same order.",
    ),
    "batch_mixed": Mistake(
        2,
        "The sequences of a batch affect each other",
        "Given alone, a sequence gets another output. Look for a reshape, an index or "
        "a reduction that touches the batch axis.",
    ),
    "heads_wrong": Mistake(
        2,
        "It is right with one head, and wrong with several",
        "Check which features each head reads, the scale, and the order in which the "
        "heads are concatenated.",
    ),
    "features_unused": Mistake(
        2,
        "Part of a projection never reaches the output",
        "Every feature should belong to one head. Check each head's slice, and that "
        "every head's output is kept.",
    ),
    "returned_cache_wrong": Mistake(
        6,
        "The KV cache that comes back is wrong",
        "The output is right. Return the same keys and values that you attended to.",
    ),
    "wrong_kv_head": Mistake(
        7,
        "A query head reads the wrong KV head",
        "Adjacent query heads share one, and the group size is H / H_kv.",
    ),
    "rescaling_wrong": Mistake(
        9,
        "The tiles are combined wrongly",
        "One tile alone is right, and so are many with equal scores. Check the "
        "running maximum, and the factor that rescales the old sums.",
    ),
    "tiles_miscounted": Mistake(
        9,
        "The keys do not all count once",
        "Some are skipped, repeated or weighted by their tile. Check the start, stop "
        "and step of the loop, the slices, and when you normalize.",
    ),
    "scores_gradient_wrong": Mistake(
        10,
        "The scores' gradient is wrong",
        "dv is right, and both dq and dk are wrong. Check the gradient of the "
        "weights, and its way back through the softmax and the scale.",
    ),
    "one_gradient_wrong": Mistake(
        10,
        "One of the three gradients is wrong",
        "The other two are right. Check the operands, the transpose and the scale in "
        "the line that makes it.",
    ),
}
