"""Mistakes in soft-capping and sinks."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    "softcap_ignored": Mistake(
        15,
        "The scores are not capped",
        "The output equals that of attention with no softcap. Is the capped value "
        "used?",
    ),
    "softcap_after_mask": Mistake(
        15,
        "The cap comes after the mask",
        "tanh turns a masked score of -inf into -softcap, which is finite. So hidden "
        "keys, the future among them, get weight.",
    ),
    "softcap_before_scale": Mistake(
        15,
        "The cap comes before the scale",
        "The cap bounds the logits that the softmax sees, so it applies to the scaled "
        "scores.",
    ),
    "softcap_formula": Mistake(
        15,
        "The cap's formula is off",
        "Small scores must come through almost unchanged, and large ones must approach "
        "softcap. That takes a division inside the tanh, and a multiplication outside.",
    ),
    "softcap_is_clamp": Mistake(
        15,
        "The scores are clipped, not soft-capped",
        "A clipped score gets no gradient. tanh bends smoothly toward the same bound.",
    ),
    "sink_ignored": Mistake(
        15,
        "The sink takes no weight",
        "Each row of weights still sums to 1. A logit that is added to every score "
        "cancels, and so does a second normalization. The sink belongs in the "
        "denominator alone.",
    ),
    "sink_not_shifted": Mistake(
        15,
        "The max is subtracted from the scores, but not from the sink",
        "Every term of the denominator needs the same shift, or the sink's share "
        "depends on the row's max.",
    ),
    "sink_not_exponentiated": Mistake(
        15,
        "The sink joins the denominator as it is",
        "A sink is a logit. It goes through the same shift and exp as the scores.",
    ),
    "sink_capped": Mistake(
        15,
        "The sink is soft-capped too",
        "Only the scores of real keys are capped. The sink joins them afterwards.",
    ),
    "sink_scaled": Mistake(
        15,
        "The sink is divided by √d_h too",
        "The scale is for dot products. A sink is already a logit.",
    ),
    "sink_column_kept": Mistake(
        15,
        "The wrong column is dropped after the softmax",
        "The sink's column stays and a key's goes, so the weights meet the wrong "
        "values. Drop it from the end at which it was added.",
    ),
    "sink_wrong_head": Mistake(
        15,
        "A head gets another head's sink",
        "sinks is [H], and must line up with the head axis of [B,H,T,T]. Broadcasting "
        "lines axes up from the right.",
    ),
}
