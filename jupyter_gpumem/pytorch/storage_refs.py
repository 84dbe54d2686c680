"""Tell whether a storage still exists, without keeping its memory."""

import sys
from typing import Any

from . import runtime


def weak_reference(storage: Any) -> Any:
    """A `StorageWeakRef`, which has `expired()`.

    A Python weak reference to a tensor would make `torch.utils.swap_tensors` refuse it.
    """
    return sys.modules["torch.multiprocessing.reductions"].StorageWeakRef(storage)


def are_available() -> bool:
    has_class = "torch.multiprocessing.reductions" in sys.modules
    return has_class and hasattr(runtime.loaded().UntypedStorage, "_weak_ref")
