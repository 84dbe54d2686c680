"""The commands that free or move GPU memory while the kernel lives.

A move selects tensors (`heap/plans.py`), copies their bytes (`parcels.py`), and gives the tensors
new storage. `transaction.py` makes it all or nothing, and `returns.py` is the one way back.
"""
