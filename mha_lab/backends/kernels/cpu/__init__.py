"""Run kernels with no GPU. A call on a GPU imports nothing from here.

interpreter    runs a kernel on CPU tensors, one program after another
meter          counts the bytes of such a run, and catches stray or racing accesses
"""
