"""Mistakes in attention over a paged KV cache."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    # The block table
    "table_ignored": Mistake(
        17,
        "The block table is ignored",
        "The pages are read in the order of the pool, but a sequence's pages may lie "
        "anywhere in it. Look each one up in that sequence's row of the table.",
    ),
    "table_misread": Mistake(
        17,
        "The wrong pages are looked up",
        "Sequence b's i-th page is entry i of row b. Pages need not be adjacent or in "
        "rising order, and each sequence has its own row.",
    ),
    "unused_entries_read": Mistake(
        17,
        "An unused entry of the block table is followed",
        "It may name a page that does not exist. Read only as many entries as the "
        "length needs, rounding up, or replace the others with a valid page before you "
        "gather.",
    ),
    "pages_reshaped": Mistake(
        17,
        "The pages are joined by a reshape alone",
        "Gathered pages are [pages,H_kv,page_size,d_h], so a reshape deals one head's "
        "keys to another. Move the head axis in front of the page axis first.",
    ),
    "slots_interleaved": Mistake(
        17,
        "Pages and slots are joined in the wrong order",
        "The tokens come out as slot 0 of every page, then slot 1, so the length cuts "
        "off the wrong ones. The page axis goes before the slot axis.",
    ),
    "kv_heads_not_shared": Mistake(
        17,
        "A query head finds no KV head",
        "The pages have H_kv heads, which may be fewer than H. Let each group of H / "
        "H_kv adjacent query heads read one.",
    ),
    # The length
    "lengths_ignored": Mistake(
        17,
        "The lengths are ignored",
        "Every slot of every page in the row counts as a token. Attend to the first "
        "lengths[b] slots alone.",
    ),
    "last_page_read_whole": Mistake(
        17,
        "The last page is read whole",
        "Its unfilled slots hold leftovers, and they take a share of the softmax. "
        "After you join the pages, cut them to the sequence's length.",
    ),
    "last_page_dropped": Mistake(
        17,
        "A partly filled last page is dropped",
        "The number of pages is rounded down, which loses the newest tokens. Round up, "
        "and then cut to the length.",
    ),
    "full_page_dropped": Mistake(
        17,
        "A last page that is exactly full is dropped",
        "The length modulo page_size is 0 then, not page_size. Count the last page's "
        "tokens as the length minus those in the pages before it.",
    ),
    "full_page_raises": Mistake(
        17,
        "A last page that is exactly full raises an error",
        "With one token fewer it is right. When page_size divides the length, the "
        "remainder is 0, and the quotient plus 1 is a page too many. Round the "
        "quotient up, and give the last page whatever tokens are left.",
    ),
    "length_off_by_one": Mistake(
        17,
        "The length is off by one",
        "It already counts the new token, which attends to itself. The filled "
        "positions run from 0 to lengths[b] - 1.",
    ),
    "length_shared": Mistake(
        17,
        "One length is used for the whole batch",
        "The sequences differ in length. Cut or mask each by its own.",
    ),
    "unfilled_slots_leak": Mistake(
        17,
        "NaN leaks in from the unfilled slots",
        "Masking a score gives its slot a weight of 0, but 0 × NaN is NaN, and so is "
        "NaN plus a mask of -inf. Slice those slots away, or overwrite both their "
        "scores and their values.",
    ),
    "unfilled_slots_zeroed": Mistake(
        17,
        "Unfilled slots are zeroed, but not masked",
        "Zeroing a slot's key, score, weight or value leaves it a share of the "
        "softmax. Set its score to -inf, before the softmax.",
    ),
    "softmax_per_page": Mistake(
        17,
        "Each page gets a softmax of its own",
        "Every page then counts the same, however low its scores are. Take one softmax "
        "over all the tokens, or merge the pages with the online softmax.",
    ),
    # The step that is wrong, for when the mistake within it is not a known one.
    "wrong_slots_read": Mistake(
        17,
        "The wrong slots are attended to",
        "When every page in the table is full, everything is right. Check how the "
        "length becomes a number of pages, and a slice or a mask.",
    ),
}
