"""Mistakes in masks: causal, sliding-window and padding."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    "mask_inverted": Mistake(
        3,
        "The mask is inverted",
        "In this book True means may attend. Yours keeps what should be masked.",
    ),
    "mask_ignored": Mistake(
        3,
        "The mask has no effect",
        "The output equals unmasked attention. If you do apply the mask, check that "
        "you keep the result.",
    ),
    "mask_after_softmax": Mistake(
        3,
        "The mask takes effect after the softmax",
        "Zeroing weights, or values, is too late. The masked keys have already taken "
        "their share, so a row sums to less than 1.",
    ),
    "mask_fills_zero": Mistake(
        3,
        "Masked scores are set to zero",
        "A score of 0 is an ordinary score: its exp is 1, so the key still counts.",
    ),
    "mask_fill_too_small": Mistake(
        3,
        "Masked scores are not low enough",
        "A masked key wins whenever the visible ones score lower than your fill.",
    ),
    "mask_fill_positive": Mistake(
        3,
        "Masked scores are made huge",
        "The fill has lost its minus sign, so the masked keys take all the weight.",
    ),
    "mask_times_infinity": Mistake(
        3,
        "The mask is multiplied by infinity",
        "0 × inf is NaN, so the visible scores are lost too. Select, and do not "
        "multiply.",
    ),
    "mask_added": Mistake(
        3,
        "The mask is added as 0 and 1",
        "That boosts the visible keys a little, and masks nothing.",
    ),
    "mask_transposed": Mistake(
        3,
        "The mask is transposed",
        "Rows are queries and columns are keys. Yours has them the other way round.",
    ),
    "mask_assumed_causal": Mistake(
        3,
        "Any mask is taken to be causal",
        "The code notices that there is a mask, but never reads it.",
    ),
    "always_causal": Mistake(
        3,
        "A causal mask is applied although nothing asked for one",
        "Here every query may see every key, unless a mask says otherwise.",
    ),
    "causal_top_left": Mistake(
        3,
        "The causal mask starts at the top left",
        "That is right only when T = S. With a KV cache the queries are the "
        "newest tokens, and yours cannot see all that came before them.",
    ),
    "causal_only_without_cache": Mistake(
        6,
        "The mask is dropped once there is a KV cache",
        "That is right for one new token, which may see everything. When several "
        "follow a cache, the earlier ones now see the later ones.",
    ),
    "causal_hides_self": Mistake(
        3,
        "A token cannot see itself",
        "The diagonal is one step too low, which leaves the very first token no key.",
    ),
    "causal_sees_next": Mistake(
        3,
        "A token sees the one after it",
        "The diagonal is one step too high, so a language model could read its answer.",
    ),
    "causal_offset_reversed": Mistake(
        3,
        "The diagonal moves the wrong way",
        "A longer cache should let a query see more keys. Yours lets it see fewer.",
    ),
    "causal_sees_future": Mistake(
        3,
        "The wrong triangle is kept",
        "A token sees what follows it, and none of its past.",
    ),
    "causal_ignores_cache": Mistake(
        3,
        "The cached tokens are masked",
        "Every new token may see all of the S - T tokens in the KV cache.",
    ),
    "window_too_wide": Mistake(
        3,
        "The window is one key too long",
        "The query itself counts, so with window = 1 a token sees only itself.",
    ),
    "window_too_narrow": Mistake(
        3,
        "The window is one key too short",
        "A query sees itself and the window - 1 keys before it.",
    ),
    "window_halved": Mistake(
        3,
        "Only half of the window is used",
        "A causal window is not centered on the query: all of it lies behind.",
    ),
    "window_ignored": Mistake(
        3,
        "The window has no effect",
        "The output equals plain causal attention.",
    ),
    "window_inverted": Mistake(
        3,
        "The keys outside the window are the ones kept",
        "Check the direction of the comparison with window.",
    ),
    "window_in_chunks": Mistake(
        3,
        "The window does not slide",
        "The sequence is cut into fixed chunks, so a chunk's first token sees only "
        "itself.",
    ),
    "window_starts_negative": Mistake(
        3,
        "The first windows start below 0",
        "A negative index counts from the end, so the first queries lose their keys.",
    ),
    "window_not_causal": Mistake(
        3,
        "The window lets a token see the future",
        "A key must be both near enough and no later than the query.",
    ),
    "cross_wrong_source": Mistake(
        3,
        "A projection reads the wrong input",
        "The queries come from x. The keys and the values both come from the context.",
    ),
    "key_mask_wrong_axis": Mistake(
        3,
        "The key mask is broadcast along the wrong axes",
        "It is [B,S] and the scores are [B,H,T,S]. Broadcasting lines shapes up from "
        "the right, so it needs two new axes in the middle. If the heads are folded "
        "into the batch, check the order in which the mask is repeated.",
    ),
    "assumes_equal_lengths": Mistake(
        3,
        "The context is taken to be as long as x",
        "It is right when S = T, and fails otherwise. Check the length with which you "
        "split the keys and values into heads.",
    ),
}
