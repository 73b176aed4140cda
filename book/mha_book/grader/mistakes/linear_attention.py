"""Mistakes in linear attention, in its recurrent, parallel and chunked forms."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    # Which writes a token reads
    "reads_before_write": Mistake(
        16,
        "A token reads the state before it writes",
        "It then misses its own key and value, as if the causal mask had no diagonal. "
        "Update the state first, and read it afterwards.",
    ),
    "decay_after_write": Mistake(
        16,
        "The decay comes after the write",
        "A token's decay then shrinks its own key and value. It should shrink only "
        "what was there before: decay the old state, then add the new outer product.",
    ),
    "future_visible": Mistake(
        16,
        "Tokens read what later tokens write",
        "Each query must see the state as it was at its own step. In the parallel "
        "form, set the weights above the diagonal to 0.",
    ),
    # Decay
    "decay_ignored": Mistake(
        16,
        "The state never decays",
        "Each token should multiply the whole state by its decay, before it writes.",
    ),
    "decay_on_write": Mistake(
        16,
        "The decay scales the new write",
        "It is a forget gate, and multiplies the old state alone. The outer product is "
        "added at full strength, with no factor of decay or 1 - decay.",
    ),
    "decay_misread": Mistake(
        16,
        "The decay is transformed before it is used",
        "It is already the fraction of the state to keep: not a log, and not the "
        "fraction to forget. In the parallel form, take its log before the cumulative "
        "sum, and subtract the key's total from the query's.",
    ),
    "decay_wrong_token": Mistake(
        16,
        "One token's decay is used for every token",
        "The decay depends on the data, so index it by the current token.",
    ),
    "decay_not_compounded": Mistake(
        16,
        "The decays are compounded wrongly",
        "What is left of a write is the product of the decays of all the tokens after "
        "it. That is a cumulative product, or a cumulative sum of logs.",
    ),
    # The state
    "state_ignored": Mistake(
        16,
        "The incoming state is ignored",
        "It holds all that earlier tokens wrote, as a KV cache would. Start from it, "
        "not from zeros: it contributes to every output, and to the state that you "
        "return.",
    ),
    "state_not_decayed": Mistake(
        16,
        "The incoming state is not decayed",
        "It fades like any write. At each token, and at the end, scale it by the "
        "product of all the decays so far.",
    ),
    "state_decay_off_by_one": Mistake(
        16,
        "The incoming state misses the current token's decay",
        "A token decays the state before it reads, so the product of the decays "
        "includes its own.",
    ),
    "state_not_returned": Mistake(
        16,
        "The old state is returned",
        "The next call would know nothing of these tokens. Return the state after the "
        "last write.",
    ),
    "state_not_carried": Mistake(
        16,
        "The state does not accumulate",
        "Each token sees its own write, and none of the earlier ones. Add to the "
        "decayed state, and carry the result to the next token.",
    ),
    "writes_not_decayed": Mistake(
        16,
        "The returned state holds undecayed writes",
        "In the final state, scale each token's outer product by the decays of all "
        "the tokens after it.",
    ),
    "state_transposed": Mistake(
        16,
        "The state is transposed",
        "It is [d_h,d_v]: keys index its rows, and values its columns. Write the key "
        "as a column times the value as a row, and let the query sum over the rows.",
    ),
    "state_wrong_operands": Mistake(
        16,
        "The wrong input writes or reads the state",
        "Keys and values write it, and queries read it. Look for a name that you "
        "swapped or copied.",
    ),
    "write_not_outer": Mistake(
        16,
        "The write is an elementwise product",
        "A write is the outer product of the key and the value, a [d_h,d_v] matrix. "
        "Give each a new axis, on opposite sides.",
    ),
    "last_output_only": Mistake(
        16,
        "Only the last token's output is returned",
        "Collect every token's output, and stack them along the token axis.",
    ),
    # Left over from other kinds of attention
    "softmax_left_in": Mistake(
        16,
        "There is still a softmax",
        "Linear attention has none: without it the matmuls can be regrouped into a "
        "state. Use the masked, decayed dot products as the weights.",
    ),
    "scale_added": Mistake(
        16,
        "The dot products are divided by √d_h",
        "Real layers often scale q, but that is the caller's job here. Use q and k as "
        "they are.",
    ),
    "feature_map_added": Mistake(
        16,
        "A feature map is applied to q and k",
        "The original linear attention has one, to keep its weights positive. This "
        "form has none: use q and k as they are.",
    ),
    "normalizer_added": Mistake(
        16,
        "The output is divided by the sum of its weights",
        "The original linear attention does that. This form has no normalizer, and its "
        "weights need not sum to 1.",
    ),
    # The step that is wrong, for when the mistake within it is not a known one.
    "returned_state_wrong": Mistake(
        16,
        "The state that comes back is wrong",
        "The outputs are right. Return the same state that the last token read.",
    ),
    "chunks_joined_wrongly": Mistake(
        16,
        "Longer sequences go wrong",
        "A few tokens are right. If you work in chunks, check the state that each "
        "hands to the next, that the cumulative decay restarts in each, and the last "
        "chunk, which may be shorter.",
    ),
    "incoming_state_wrong": Mistake(
        16,
        "The incoming state is used wrongly",
        "From a state of zeros everything is right. The incoming state decays at every "
        "token, and every query reads it.",
    ),
    "decay_broadcast": Mistake(
        16,
        "A head gets the wrong decay",
        "One token's decay is [B,H], and the state is [B,H,d_h,d_v]. Broadcasting "
        "lines shapes up from the right, so the decay needs two new axes at the end.",
    ),
    "decay_wrong": Mistake(
        16,
        "The decay is applied wrongly",
        "With every decay at 1 everything is right. A write should fade by the decays "
        "of the tokens after it, up to and including the one that reads it.",
    ),
}
