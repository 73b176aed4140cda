"""Mistakes in the formula: the scale, the softmax and the two matmuls."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    # Scale
    "no_scale": Mistake(
        1,
        "The scores are not scaled",
        "A dot product grows with the head dimension, so unscaled scores saturate "
        "the softmax.",
    ),
    "scale_d_model": Mistake(
        2,
        "The scores are divided by √d_model",
        "That makes the softmax too flat. How many terms does one head's dot "
        "product add up?",
    ),
    "scale_no_sqrt": Mistake(
        1,
        "The scores are divided by the head dimension itself",
        "That is the variance of a score, not its standard deviation. Is the square "
        "root missing, or the scale applied twice?",
    ),
    "scale_multiplied": Mistake(
        1,
        "The scale is upside down",
        "The scores are made larger by the factor that should make them smaller.",
    ),
    "scale_wrong_axis": Mistake(
        1,
        "The scale comes from the wrong axis",
        "It changes with the number of tokens or heads. Check which size you read.",
    ),
    "scale_after_softmax": Mistake(
        1,
        "The scale is applied after the softmax",
        "The softmax sees raw scores, and the weights no longer sum to 1.",
    ),
    "scale_wrong": Mistake(
        1,
        "The scale is the wrong number",
        "Everything else is right. The scores should be divided by √d_h, once.",
    ),
    # Softmax
    "softmax_wrong_axis": Mistake(
        1,
        "The softmax runs along the wrong axis",
        "Each row should sum to 1: in attention, one query's weights over the keys.",
    ),
    "no_softmax": Mistake(
        1,
        "The softmax is missing",
        "The weights do not compete or sum to 1, so the result is no weighted average.",
    ),
    "softmax_twice": Mistake(
        1,
        "The softmax is applied twice",
        "The second one flattens the weights, and gives masked keys a share again.",
    ),
    "softmax_overflow": Mistake(
        9,
        "exp overflows",
        "The formula is right, but exp of a large number is inf and exp of a very "
        "negative one is 0. What can you do to a row without changing its softmax?",
    ),
    "global_max": Mistake(
        9,
        "One maximum is shared by all rows",
        "A row far below the largest one underflows to 0/0.",
    ),
    "shift_not_the_max": Mistake(
        9,
        "The scores are not shifted by their maximum",
        "Any shift gives the same softmax on paper, but only the row's maximum keeps "
        "exp from overflowing, and stays finite when a score is -inf.",
    ),
    "no_keepdim": Mistake(
        1,
        "A row's maximum or sum is broadcast along the wrong axis",
        "A reduction drops its axis, and broadcasting lines shapes up from the right.",
    ),
    "not_normalised": Mistake(
        9,
        "The weights do not sum to 1",
        "The exponentials should be divided by their own sum.",
    ),
    "log_softmax": Mistake(
        1, "This is the log of the softmax", "The task asks for the weights themselves."
    ),
    "softmax_negated": Mistake(
        1,
        "The lowest score gets the most weight",
        "A sign is reversed. Check the order of the subtraction inside the exp.",
    ),
    "extreme_scores": Mistake(
        9,
        "Large scores give the wrong result",
        "Every ordinary input is right. Clipping the scores, or a fixed offset or "
        "epsilon, changes the answer on large ones. Subtracting each row's maximum "
        "does not.",
    ),
    "scores_transposed": Mistake(
        1,
        "Queries and keys have changed places",
        "Row i of the scores should belong to query i. Yours belongs to key i.",
    ),
    "weights_transposed": Mistake(
        1,
        "The weights meet the values the wrong way round",
        "The weighted sum should run over the keys. Look for a stray transpose, or "
        "operands in the wrong order.",
    ),
    "keys_as_values": Mistake(
        1,
        "The weights average the keys",
        "Keys decide how much each token counts, and values are what it contributes. "
        "Check the last matmul, and which projection makes v.",
    ),
    "queries_as_values": Mistake(
        1,
        "The weights average the queries",
        "They should average the values. Check the last matmul, and which projection "
        "makes v.",
    ),
    "keys_and_values_swapped": Mistake(
        1,
        "Keys and values have changed places",
        "The queries are scored against the values, and the weights average the keys.",
    ),
    "scores_wrong_operands": Mistake(
        1,
        "The scores are not queries times keys",
        "One side of the first matmul is the wrong input.",
    ),
    "reshape_for_transpose": Mistake(
        1,
        "The keys are reshaped, not transposed",
        "The shape is right, but a reshape keeps the order in memory, so each column "
        "mixes different keys' features.",
    ),
    "transpose_missing": Mistake(
        1,
        "The keys are not transposed",
        "The shapes fit only when the sequence length equals the head dimension.",
    ),
    "all_axes_reversed": Mistake(
        1,
        "The transpose reverses every axis",
        ".T moves the batch axis too. Swap only the last two axes of the keys.",
    ),
    "elementwise_product": Mistake(
        1,
        "An elementwise product stands in for a matmul",
        "Both products in attention sum over an axis. This one sums over none.",
    ),
    "values_unused": Mistake(
        1,
        "The weights are returned, not the output",
        "The weights should average the values. If you return both, the output "
        "comes first.",
    ),
    "no_attention": Mistake(
        1,
        "No attention is computed",
        "The shape is right, but no query weighs any key against another.",
    ),
    "detached_gradient": Mistake(
        10,
        "The gradient is cut",
        "The output is right, but training would go wrong. Look for detach, .data, "
        "no_grad, a frozen weight or a tensor rebuilt from another's values.",
    ),
    "backward_fails": Mistake(
        10,
        "The layer cannot be trained",
        "The output is right, but the backward pass fails. The usual causes are an "
        "in-place edit of a tensor that autograd saved, and arithmetic on -inf.",
    ),
}
