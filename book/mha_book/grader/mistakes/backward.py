"""Mistakes in the backward pass."""

from mha_book.grader.mistakes.mistake import Mistake

MISTAKES = {
    "uses_autograd": Mistake(
        10,
        "Autograd does the work",
        "The task is to derive the gradients, as a kernel's author has to.",
    ),
    "gradient_not_scaled": Mistake(
        10,
        "The scale is missing on the way back",
        "The forward pass scaled the scores, so the chain rule has that factor too.",
    ),
    "softmax_gradient_skipped": Mistake(
        10,
        "The gradient skips the softmax",
        "The gradient of the weights is used as the gradient of the scores.",
    ),
    "softmax_gradient_diagonal": Mistake(
        10,
        "Only the diagonal of the softmax's Jacobian is used",
        "That is a sigmoid's gradient. Raising one score lowers all the other weights.",
    ),
    "softmax_gradient_row_term": Mistake(
        10,
        "The term that a row shares is missing or wrong",
        "A row's weights always sum to 1, so its score gradients must sum to 0.",
    ),
    "softmax_gradient_no_weights": Mistake(
        10,
        "The softmax's gradient lacks the weights",
        "The shared term is subtracted, but each entry should then be multiplied by "
        "its own weight.",
    ),
    "gradient_negated": Mistake(
        10,
        "The scores' gradient has the wrong sign",
        "Check the order of the subtraction.",
    ),
    "gradient_scaled_wrongly": Mistake(
        10,
        "The scale is misapplied on the way back",
        "dq and dk are each divided by √d_h once, and dv not at all.",
    ),
    "gradient_wrong_operand": Mistake(
        10,
        "A gradient is made from the wrong operand",
        "In a matmul, each factor's gradient is made with the other factor.",
    ),
    "gradient_transpose": Mistake(
        10,
        "A transpose is missing or misplaced",
        "A key's or value's gradient sums over the queries, and a query's over the "
        "keys. With T = S the shapes fit either way.",
    ),
}
