"""The commands that free or move GPU memory while the kernel keeps running.

A move selects tensors (`holders/plans.py`), copies their bytes (`parcels.py`), and gives the
tensors a new storage (`rebinding.py`). `returns.py` brings the bytes back to their GPUs, and
`transaction.py` makes each command all or nothing.
"""
