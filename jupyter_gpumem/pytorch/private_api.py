"""Check once for the private parts of PyTorch that the package calls without asking first.

Every supported PyTorch has all of these. If a later one drops some, the features that need them
refuse to run, and name what is missing. What only some versions have is tested where it is used.
"""

import functools
import operator
from typing import Any

from . import runtime

_FOR_THE_COUNTERS = (
    "_C._cuda_getDeviceCount",
    "_C._cuda_hasPrimaryContext",
    "_C._cuda_memoryStats",
    "_C._cuda_resetPeakMemoryStats",
    "cuda._get_device_properties",
)
_FOR_THE_SEARCH = (
    "_C.DisableTorchFunction",
    "_C.TensorBase._use_count",
    "_C._DisableTorchDispatch",
    "_C._autograd.SavedTensor",
    "_C._cuda_clearCublasWorkspaces",
    "_C._has_Standard_Deleter",
    "_C._host_emptyCache",
    "_C._storage_Use_Count",
    "_C._swap_tensor_impl",
    "multiprocessing.reductions.StorageWeakRef",
)


def has_counters() -> bool:
    """Whether PyTorch has all that is needed to measure a cell."""
    return set(missing()).isdisjoint(_FOR_THE_COUNTERS)


def missing() -> tuple[str, ...]:
    """Return the names that PyTorch lacks. None are checked until CUDA has defined its own."""
    torch = runtime.started()
    if not torch:
        return ()
    return _missing_from(torch)


def problem() -> str | None:
    """Return a clause that names what is missing, if anything is."""
    if not missing():
        return None
    names = ", ".join(f"`torch.{name}`" for name in missing())
    return f"PyTorch {runtime.loaded().__version__} lacks {names}"


@functools.cache
def _missing_from(torch: Any) -> tuple[str, ...]:
    names = []
    for name in _FOR_THE_COUNTERS + _FOR_THE_SEARCH:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            names.append(name)
    return tuple(names)
