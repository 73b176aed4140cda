"""Exercises that ask for a Triton kernel, graded with no GPU.

    exercise             the class to subclass
    stages               small inputs, then a large one, then machine code
    attention, models    the inputs and the steps that several of them share
    trial                run a solution on one input, and record every access
    pytorch_work         see that PyTorch does not do the kernel's job
    accesses             what the record shows: masks, strides and races
    diagnosis, mistakes  name the mistake
    traffic, build       count the bytes; compile what was launched

Triton is imported only when one of these exercises is checked.
"""
