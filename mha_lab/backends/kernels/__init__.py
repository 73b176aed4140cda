"""FlashAttention as GPU kernels, written in Triton. Read `minimal` first.

    minimal                 a whole causal forward kernel and its launch, in one file
    forward, backward       the full kernels, for training and prefill
    decode, paged           those for a KV cache, in one piece or in pages
    views, band, softcap    what they share: addresses, masks and soft-capping
    host                    PyTorch's side: outputs, grids and launches
    table                   tile sizes for each GPU
    runner                  launch on a GPU, or interpret on the CPU
    compiler                compile for any GPU, with none at hand
    cpu/                    the interpreter, and a meter that counts a call's bytes

Only `cpu.interpreter` and `compiler` touch Triton's private API, and a call on a GPU
imports neither.
"""

from mha_lab._checks import versions

try:
    import triton  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "triton":
        raise
    raise ModuleNotFoundError(
        'backend="triton" needs Triton, which is not installed. On Linux run '
        "`pip install triton`, and on Windows `pip install triton-windows`; macOS "
        'has none. backend="tiled" is the same algorithm in plain PyTorch.',
        name="triton",
    ) from None
versions.refuse_old("triton")
