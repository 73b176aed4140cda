"""What a common error message usually means, in the library that raised it."""

import re

from mha_book.grader.running.sandbox import Execution, describe

_FLOAT_SIZE = "A size must be an int: divide with //, not /."
_NOT_NONE = "To ask whether an argument was given, write `is not None`."

_NUMPY = {
    r"keyword argument '(dim|keepdim)'": "NumPy spells these axis= and keepdims=.",
    r"axes don't match array": (
        "NumPy's transpose takes the order of all the axes. To exchange two of them, "
        "use swapaxes."
    ),
    r"no attribute 'masked_fill": "In NumPy, use np.where(mask, scores, -np.inf).",
    r"no attribute 'softmax'": "NumPy has no softmax: write it with np.exp and sum.",
    r"no attribute 'unsqueeze'": "In NumPy, add an axis by indexing with None.",
    r"no attribute 'permute'": "NumPy calls it transpose.",
    r"no attribute 'repeat_interleave'": "NumPy calls it repeat.",
    r"no attribute 'cat'": "NumPy calls it concatenate.",
    r"no attribute 'contiguous'": "NumPy needs none: reshape copies when it must.",
    r"\.view\(.*TypeError": "NumPy's view changes the dtype. Use reshape.",
    r"'int' object is not callable": "In NumPy, an axis's length is x.shape[axis].",
    r"(max|sum)\(.*could not be broadcast": (
        "A reduction drops its axis, unless you pass keepdims=True."
    ),
    r"truth value of an array": _NOT_NONE,
    r"'float' object cannot be interpreted": _FLOAT_SIZE,
}
_PYTORCH = {
    r"view size is not compatible": "A transpose leaves a tensor non-contiguous.",
    r"before Module.__init__|no attribute '_modules'": "Call super().__init__() first.",
    r"(max|sum)\(.*must match the size": (
        "A reduction drops its axis, unless you pass keepdim=True."
    ),
    r"return_types\.max": "max(dim) returns (values, indices). Use amax, or .values.",
    r"Boolean value of Tensor": _NOT_NONE,
    r"(ints|int).*(got|found element of type) float": _FLOAT_SIZE,
}


def advice(call: Execution) -> str:
    """A sentence to follow the error's own message, with a space in front, or none."""
    text = describe(call.error) if call.error else ""
    table = _NUMPY if call.numpy else _PYTORCH
    found = (hint for pattern, hint in table.items() if re.search(pattern, text))
    hint = next(found, "")
    # The shapes may clash some lines after the .T that spoiled them.
    if not hint and "T" in call.mentioned and re.search("size|shape", text):
        swap = "swapaxes" if call.numpy else "transpose"
        hint = f".T reverses all the axes. For the last two, use {swap}(-1, -2)."
    return hint and f"{'' if text.endswith('.') else '.'} {hint}"
