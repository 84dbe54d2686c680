"""Run code that needs more than the GPU has, by keeping cold tensors in CPU RAM.

A spilled storage lives in pinned RAM that the GPU can address. Its tensors are still valid CUDA
tensors, so code that we do not see is slow on them, and not wrong.
"""
