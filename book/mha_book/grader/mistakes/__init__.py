"""Every mistake that the grader can name. The names are stable: never rename one.

An explanation says what the code does and where to look. It gives no code.
"""

from mha_book.grader.mistakes import (
    attention,
    backward,
    block,
    cache,
    flash,
    heads,
    kernels,
    linear_attention,
    masks,
    modern_attention,
    paged,
    rope,
    sampling,
    symptoms,
)
from mha_book.grader.mistakes.mistake import Mistake

CHAPTERS = {
    1: "01_single_head",
    2: "02_multi_head",
    3: "03_masks",
    5: "05_positions",
    6: "06_kv_cache",
    7: "07_gqa",
    9: "09_flash_attention",
    10: "10_backward",
    11: "11_triton_kernel",
    12: "12_flash_decoding",
    14: "14_transformer",
    15: "15_modern_attention",
    16: "16_linear_and_sparse",
    17: "17_serving",
}

# After these the reader may have misread the task, so the report repeats it.
NEED_THE_CONTRACT = frozenset(
    {
        "not_implemented",
        "exception",
        "returns_none",
        "wrong_type",
        "wrong_shape",
        "mismatch",
        "cache_wrong_axis",
        "lse_broadcast",
        "results_swapped",
        "no_kernel",
    }
)

TOPICS = (
    symptoms,
    attention,
    masks,
    heads,
    rope,
    cache,
    flash,
    backward,
    kernels,
    block,
    sampling,
    modern_attention,
    linear_attention,
    paged,
)
MISTAKES: dict[str, Mistake] = {
    name: mistake for topic in TOPICS for name, mistake in topic.MISTAKES.items()
}
KERNEL_MISTAKES = kernels.MISTAKES
