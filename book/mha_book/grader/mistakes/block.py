"""Mistakes in a transformer block."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    # The residual stream
    "residual_missing": Mistake(
        14,
        "A residual connection is missing",
        "A sublayer's output replaces the residual stream, so what came before is lost "
        "and the gradient has no direct path back. Add each sublayer's output to its "
        "input.",
    ),
    "residual_from_norm": Mistake(
        14,
        "The residual connection starts after the norm",
        "The normalized input is added back, so the norm sits on the residual stream. "
        "Keep the input as it was for the sum, and give the normalized copy to the "
        "sublayer alone.",
    ),
    "residual_wrong_source": Mistake(
        14,
        "The MLP's residual connection starts in the wrong place",
        "The MLP's output should be added to the stream as attention left it: the "
        "block's input plus attention's output. Yours adds it to only one of the two.",
    ),
    "residual_twice": Mistake(
        14,
        "The residual stream is added twice",
        "The stream doubles at one sublayer. Look for a helper that already adds its "
        "input, or an in-place add of a sum that holds it.",
    ),
    "mlp_wrong_input": Mistake(
        14,
        "The MLP reads the wrong input",
        "It should read the stream after attention's output has been added, through "
        "the second norm. Reading the block's input makes a parallel block, which is "
        "another architecture.",
    ),
    "sublayer_missing": Mistake(
        14,
        "A sublayer never reaches the output",
        "Attention and the MLP should each add to the residual stream. Check that you "
        "keep both sums, and return the last.",
    ),
    "sublayers_swapped": Mistake(
        14,
        "The MLP runs before attention",
        "Attention comes first, so that the MLP can work on what it gathered from "
        "other tokens.",
    ),
    # Where the norms go
    "post_norm": Mistake(
        14,
        "This is post-norm",
        "The norm comes after the residual add, as in the original transformer, so it "
        "rescales the stream itself. In pre-norm, only the sublayer's input is "
        "normalized.",
    ),
    "norm_missing": Mistake(
        14,
        "A norm is missing",
        "A sublayer reads the raw residual stream. Each needs an RMSNorm of its own on "
        "its input. If you do compute it, check that you pass it on.",
    ),
    "norm_on_branch_output": Mistake(
        14,
        "The norm is on the sublayer's output",
        "The sublayer reads the raw stream, and its result is normalized. Pre-norm "
        "normalizes what goes in.",
    ),
    "final_norm_added": Mistake(
        14,
        "The block's output is normalized",
        "The final norm belongs to the model, after its last block. Return the "
        "residual stream as it is.",
    ),
    # RMSNorm
    "layer_norm_for_rms": Mistake(
        14,
        "The norm subtracts the mean, as LayerNorm does",
        "RMSNorm does not center, and a variance or standard deviation centers too. "
        "Divide by the root of the mean of the squares.",
    ),
    "rms_formula": Mistake(
        14,
        "The root mean square is computed wrongly",
        "Square the features, take their mean, then the root, and divide by that. A "
        "sum in place of the mean gives the L2 norm, which is √d_model times too "
        "large.",
    ),
    "norm_wrong_axis": Mistake(
        14,
        "The norm runs over the wrong axis",
        "Statistics that span tokens or sequences mix them, and leak the future. "
        "Normalize each token alone, over its d_model features: the last axis.",
    ),
    "norm_no_keepdim": Mistake(
        14,
        "Each token's RMS is broadcast along the wrong axis",
        "The mean drops the feature axis, and broadcasting lines shapes up from the "
        "right. Keep that axis, with length 1.",
    ),
    "epsilon_missing": Mistake(
        14,
        "The norm has no epsilon",
        "A token of all zeros, such as padding, has an RMS of 0, and 0 / 0 is NaN. Add "
        "the epsilon to the mean of the squares, before the root.",
    ),
    "epsilon_too_large": Mistake(
        14,
        "The norm's epsilon is too large",
        "It is there only to prevent a division by zero, and yours changes the result. "
        "Check the sign of its exponent.",
    ),
    "gain_missing": Mistake(
        14,
        "A norm's gain is not applied",
        "After the division by the RMS, multiply each feature by its learned gain.",
    ),
    "gain_reused": Mistake(
        14,
        "Both norms use the same gain",
        "Each norm has its own: gain_1 before attention, and gain_2 before the MLP. "
        "Look for a line that you copied.",
    ),
    "gains_swapped": Mistake(
        14,
        "The two gains have changed places",
        "gain_1 belongs to the norm before attention, and gain_2 to the one before the "
        "MLP.",
    ),
    "gain_misapplied": Mistake(
        14,
        "The gain is applied wrongly",
        "Normalize first, then multiply by the gain, once. It is not a bias or an "
        "offset from 1, and plays no part in the RMS.",
    ),
    # The sublayers
    "qkv_split_wrong": Mistake(
        14,
        "The fused projection is split in the wrong order",
        "Its columns are all of Q, then all of K, then all of V. Cut the last axis "
        "into thirds first, and only then into heads.",
    ),
    "activation_missing": Mistake(
        14,
        "The MLP has no activation",
        "Two matmuls in a row are one linear map. Put the ReLU between them.",
    ),
    "activation_wrong": Mistake(
        14,
        "The MLP's activation is not a ReLU",
        "Many models use GELU or SiLU, but weights fit only the activation that they "
        "were trained with. Here negative features become 0, and the rest pass "
        "unchanged.",
    ),
    "activation_misplaced": Mistake(
        14,
        "The ReLU is in the wrong place",
        "It belongs between the up and down projections, and nowhere else. After the "
        "down projection, it lets the MLP only ever increase the stream.",
    ),
    # The part that is wrong, for when the mistake within it is not a known one.
    "residual_stream_altered": Mistake(
        14,
        "The residual stream does not pass through unchanged",
        "With w_o and w_down set to zero, a pre-norm block returns its input, and "
        "yours does not. Nothing may touch the stream but the two additions.",
    ),
    "attention_sublayer_wrong": Mistake(
        14,
        "The attention sublayer is wrong",
        "With w_o set to zero your block is right, so the MLP and its norm are. Check "
        "the first norm, the split into Q, K and V, the mask and the output "
        "projection.",
    ),
    "mlp_sublayer_wrong": Mistake(
        14,
        "The MLP sublayer is wrong",
        "With w_down set to zero your block is right, so attention and its norm are. "
        "Check the second norm, the two projections and the ReLU between them.",
    ),
    "both_sublayers_wrong": Mistake(
        14,
        "Both sublayers are wrong",
        "The residual stream passes through, but attention alone and the MLP alone "
        "each add the wrong thing. Start with what they share: the RMSNorm.",
    ),
}
