"""Mistakes in a layer: its projections, its heads and their groups."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    # Heads
    "split_without_transpose": Mistake(
        "The heads are split by a reshape alone",
        "A reshape keeps the order in memory, so asking it for [B,H,T,d_h] directly "
        "deals pieces of different tokens into one head.",
        chapter=2,
    ),
    "merge_without_transpose": Mistake(
        "The heads are merged by a reshape alone",
        "In [B,H,T,d_h] a token's heads are not adjacent, so each output row is "
        "made from pieces of different tokens.",
        chapter=2,
    ),
    "split_wrong_order": Mistake(
        "The wrong axes are exchanged after the split into heads",
        "The heads come out as [B,H,d_h,T], where attention needs [B,H,T,d_h].",
        chapter=2,
    ),
    "heads_averaged": Mistake(
        "The heads are added up, not concatenated",
        "Each head should keep its own d_h features until W_O mixes them.",
        chapter=2,
    ),
    "merge_wrong_order": Mistake(
        "The wrong axes are exchanged before the heads are merged",
        "To concatenate the heads, [B,H,T,d_h] must first become [B,T,H,d_h].",
        chapter=2,
    ),
    "head_sizes_swapped": Mistake(
        "The number of heads and the head dimension have changed places",
        "The features are cut into d_h heads of H features each.",
        chapter=2,
    ),
    "head_slices_overlap": Mistake(
        "The heads' slices overlap",
        "Each head should start where the last one ended, d_h features further on.",
        chapter=2,
    ),
    "heads_interleaved": Mistake(
        "Each head takes every H-th feature",
        "The features are cut as [d_h,H]. A head should take d_h adjacent ones.",
        chapter=2,
    ),
    "attends_across_heads": Mistake(
        "Heads attend to heads, not tokens to tokens",
        "A matmul works on the last two axes. Yours are [H,d_h].",
        chapter=2,
    ),
    "attends_across_batch": Mistake(
        "Attention runs across the batch",
        "The batch axis is taken for the tokens, so sequences read each other. Here "
        "the batch comes first.",
        chapter=2,
    ),
    "heads_not_split": Mistake(
        "There is only one head",
        "One softmax covers the whole model dimension, whatever num_heads is.",
        chapter=2,
    ),
    "no_output_projection": Mistake(
        "W_O is forgotten",
        "The heads are concatenated, but nothing mixes them.",
        chapter=2,
    ),
    "projection_missing": Mistake(
        "A projection is missing or used twice",
        "The queries, keys, values and output each need their own. Look for a line "
        "that you copied.",
        chapter=2,
    ),
    "projection_transposed": Mistake(
        "A weight is transposed",
        "Here each weight is [inputs,outputs], and is applied as x @ w.",
        chapter=2,
    ),
    "projection_after_split": Mistake(
        "A projection is applied after the split into heads",
        "It then reads only one head's d_h features. Each head should read the whole "
        "token, so project first and split afterwards.",
        chapter=2,
    ),
    "output_projected_twice": Mistake(
        "W_O is applied twice",
        "The concatenated heads go through it once.",
        chapter=2,
    ),
    "activation_added": Mistake(
        "A ReLU is applied around W_O",
        "The softmax is the attention layer's only nonlinearity. The activation "
        "belongs to the MLP.",
        chapter=2,
    ),
    "residual_added": Mistake(
        "The input is added to the output",
        "The residual connection belongs to the transformer block, not to its "
        "attention layer.",
        chapter=2,
    ),
    "unregistered_parameters": Mistake(
        "Some weights are not parameters of the module",
        "An optimizer would never see them. A module registers neither a plain "
        "tensor nor what is in a plain list.",
        chapter=2,
    ),
    "weights_made_in_forward": Mistake(
        "New weights are drawn on every call",
        "What is made in forward is thrown away after it, so it can never be trained.",
        chapter=2,
    ),
    "dropout_in_eval": Mistake(
        "Dropout stays on outside training",
        "Two calls on the same input differ. PyTorch's functions do not know about "
        "eval(): only modules do.",
        chapter=2,
    ),
    "dropout_before_softmax": Mistake(
        "Dropout is applied before the softmax",
        "A dropped score becomes 0, which still earns a weight, and a masked -inf "
        "becomes NaN. Attention dropout acts on the weights.",
        chapter=2,
    ),
    # Grouped-query attention
    "heads_tiled": Mistake(
        "KV heads are repeated in the wrong order",
        "Adjacent query heads should share one: 0, 0, 1, 1. Yours read 0, 1, 0, 1, "
        "which trains well and does not fit pretrained weights.",
        chapter=7,
    ),
    "one_kv_head": Mistake(
        "Every query head reads the same keys and values",
        "That is multi-query attention. Each group has a KV head of its own.",
        chapter=7,
    ),
    "kv_heads_ignored": Mistake(
        "Every query head has a KV head of its own",
        "That is multi-head attention. W_K and W_V should make num_kv_heads heads.",
        chapter=7,
    ),
}
