"""Diagnose an out-of-memory error in this process: what filled the GPU, and what to do about it.

`stack`, `step` and `evidence` gather the measurements. `verdict` runs the checks in the other
modules and chooses the cause. `plans` and `room` turn each proposal into steps for `fix`.
"""
