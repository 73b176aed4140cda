"""Mistakes in sampling: temperature, top-k and top-p."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    # Temperature
    "temperature_multiplied": Mistake(
        14,
        "The logits are multiplied by the temperature",
        "That works backwards: a low temperature should sharpen the distribution, and "
        "yours flattens it. Divide by it.",
    ),
    "temperature_ignored": Mistake(
        14,
        "The temperature has no effect",
        "Divide the logits by it, before the softmax. Dividing the probabilities does "
        "nothing, since renormalizing cancels it.",
    ),
    "temperature_after_softmax": Mistake(
        14,
        "The temperature is applied after the softmax",
        "It scales the probabilities, not the logits. Divide the logits by it, and "
        "take the softmax of those.",
    ),
    "temperature_after_filters": Mistake(
        14,
        "The temperature is applied after top-p",
        "Top-p then picks its tokens from the distribution at temperature 1. Apply the "
        "temperature first: it changes how many tokens it takes to reach top_p.",
    ),
    "temperature_twice": Mistake(
        14,
        "The temperature is applied twice",
        "The logits are divided by its square. Divide once, at the start.",
    ),
    "greedy_divides_by_zero": Mistake(
        14,
        "A temperature of 0 divides by zero",
        "The logits become infinite, and their softmax is NaN. Treat it as a case of "
        "its own, which gives the largest logit a probability of 1.",
    ),
    "greedy_wrong": Mistake(
        14,
        "Greedy decoding is wrong",
        "At a temperature of 0 the result is still [B,V]: in each row, 1 at that row's "
        "largest logit and 0 elsewhere.",
    ),
    # Top-k
    "top_k_ignored": Mistake(
        14,
        "Top-k has no effect",
        "All but the top_k largest logits of a row should get probability 0. If you do "
        "filter them, check that you keep the result.",
    ),
    "top_k_off_by_one": Mistake(
        14,
        "Top-k keeps one token too many or too few",
        "The threshold is the k-th largest logit, at index k - 1 of a descending sort, "
        "and that token is itself kept.",
    ),
    "top_k_wrong_end": Mistake(
        14,
        "Top-k counts from the wrong end",
        "It should keep the largest logits. A sort is ascending unless you say "
        "otherwise, so check its direction, and that of your comparison.",
    ),
    "top_k_shared": Mistake(
        14,
        "A row is filtered by another row's threshold",
        "Each row has its own k-th largest logit. Keep the thresholds as [B,1], so "
        "that they broadcast along the vocabulary.",
    ),
    "top_k_exceeds_vocabulary": Mistake(
        14,
        "A top_k above the vocabulary size raises an error",
        "There is no k-th largest logit then. Clamp top_k to V, which keeps every "
        "token.",
    ),
    # Top-p
    "top_p_ignored": Mistake(
        14,
        "Top-p has no effect",
        "The tail beyond top_p should get probability 0. If you do filter it, check "
        "that you keep the result.",
    ),
    "top_p_drops_crossing": Mistake(
        14,
        "Top-p drops the token that crosses top_p",
        "What is left adds up to less than top_p, and may be nothing at all. Keep a "
        "token if the total before it, not counting its own probability, is still "
        "short of top_p.",
    ),
    "top_p_keeps_extra": Mistake(
        14,
        "Top-p keeps one token too many",
        "Stop at the token that takes the total to top_p. Either shift the mask by "
        "one, or leave out each token's own probability, but not both.",
    ),
    "top_p_unsorted": Mistake(
        14,
        "Top-p does not start from the likeliest token",
        "The cumulative sum must run over probabilities sorted in descending order. "
        "Yours runs in the vocabulary's order, or in ascending order.",
    ),
    "top_p_inverted": Mistake(
        14,
        "Top-p's comparison is the wrong way round",
        "top_p is the mass to keep, starting from the likeliest token. Check whether "
        "your mask marks what stays or what goes.",
    ),
    "top_p_not_cumulative": Mistake(
        14,
        "Each probability is compared with top_p",
        "top_p is a bound on their running total. Sort the probabilities, and compare "
        "their cumulative sum.",
    ),
    "top_p_on_logits": Mistake(
        14,
        "Top-p adds up logits",
        "top_p is a probability mass. Take the softmax before the cumulative sum.",
    ),
    "top_p_before_top_k": Mistake(
        14,
        "Top-p sees the probabilities from before top-k",
        "Either it runs first, or the survivors of top-k are not renormalized, so it "
        "keeps too many tokens. Apply top-k, renormalize, and then apply top-p.",
    ),
    "top_p_never_reached": Mistake(
        14,
        "A top_p of 1 goes wrong",
        "Rounding can leave the cumulative sum just short of 1, so a search for the "
        "token that reaches top_p finds none. Keep every token in that case.",
    ),
    # The result
    "not_renormalized": Mistake(
        14,
        "The probabilities do not sum to 1",
        "The filtered tokens' mass is lost. Divide what is left by its sum, row by "
        "row.",
    ),
    "renormalized_wrong_axis": Mistake(
        14,
        "The probabilities are divided by the wrong sum",
        "Each row needs its own total. Sum over the vocabulary axis, and keep that "
        "axis for the division.",
    ),
    "filtered_logits_zeroed": Mistake(
        14,
        "Filtered logits are set to zero",
        "A logit of 0 is an ordinary logit, so those tokens can still be drawn. Set a "
        "logit to -inf, or a probability to 0.",
    ),
    "softmax_of_probabilities": Mistake(
        14,
        "The softmax is applied to probabilities",
        "It treats them as logits, which flattens the distribution. To renormalize "
        "probabilities, divide them by their sum.",
    ),
    "logits_returned": Mistake(
        14,
        "Logits come back, not probabilities",
        "The right tokens are kept, but the result is in log space. Finish with a "
        "softmax.",
    ),
    "left_sorted": Mistake(
        14,
        "The probabilities come back sorted",
        "Column i is then the i-th likeliest token, not token i, so the wrong token "
        "would be drawn. Scatter them back with the sort's indices.",
    ),
    "unsorted_wrongly": Mistake(
        14,
        "The sort is undone wrongly",
        "Probabilities, or the mask, land on the wrong tokens. The sort's indices say "
        "where each entry came from, so scatter with them. Gathering with them "
        "permutes a second time.",
    ),
    "token_returned": Mistake(
        14,
        "A token comes back, not its distribution",
        "Stop one step before the draw, and return the [B,V] probabilities that it "
        "would use.",
    ),
    # The step that is wrong, for when the mistake within it is not a known one.
    "rows_mixed": Mistake(
        14,
        "The rows of a batch affect each other",
        "A row alone is right. Look for a sort, a sum, a threshold or an index that "
        "touches the batch axis.",
    ),
    "temperature_wrong": Mistake(
        14,
        "The temperature is applied wrongly",
        "At a temperature of 1 everything is right. Divide the logits by it once, "
        "before both filters.",
    ),
    "top_k_wrong": Mistake(
        14,
        "It goes wrong once top-k removes a token",
        "With top_k = V everything is right. Check that exactly the top_k largest "
        "logits of each row survive, and that top-p then runs on them, renormalized "
        "and likeliest first.",
    ),
    "top_p_wrong": Mistake(
        14,
        "Top-p is wrong",
        "With top_p = 1 everything is right. Check the direction of the sort, the axis "
        "of the cumulative sum, where you cut, and the way back to the vocabulary's "
        "order.",
    ),
}
