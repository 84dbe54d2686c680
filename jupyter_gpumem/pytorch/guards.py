"""Take the data out of a storage and put it back, with no change to any tensor that uses it.

PyTorch would launch kernels on an empty storage's null pointer, which ends the CUDA context. So a
storage is guarded before it is emptied: asking for its address then raises an error.
"""

import sys
from typing import Any

from . import moved, runtime, tensors

PARKED = "This tensor is parked"

_step_hooks: list[Any] = []  # the handle of ours, while it is registered
_NEEDED = (
    "_set_storage_data_ptr_access_error_msg",
    "_clear_storage_data_ptr_access_error_msg",
    "_construct_storage_from_data_pointer",
)


def are_available() -> bool:
    native = runtime.loaded()._C
    has_all = all(hasattr(native, name) for name in _NEEDED)
    return has_all and hasattr(native.StorageBase, "_swap_data_ptr_")


def owns_its_block(storage: Any) -> bool:
    """False for one that came through DLPack, or that is shared with another process."""
    is_standard = getattr(runtime.loaded()._C, "_has_Standard_Deleter", None)
    return bool(storage.resizable() and (is_standard is None or is_standard(storage._cdata)))


def take_data(storage: Any, message: str) -> Any:
    """Returns a new storage with the data. The old one keeps its size, so views stay in bounds."""
    native = runtime.loaded()._C
    taken = native._construct_storage_from_data_pointer(0, storage.device, storage.nbytes())
    # The guard goes with the pointer, so both need one for neither ever to be null and unguarded.
    for each in (taken, storage):
        native._set_storage_data_ptr_access_error_msg(each._cdata, message)
    storage._swap_data_ptr_(taken)
    native._clear_storage_data_ptr_access_error_msg(taken._cdata)
    return taken


def put_data(storage: Any, data: Any) -> None:
    """`data` is empty afterwards."""
    native = runtime.loaded()._C
    native._set_storage_data_ptr_access_error_msg(data._cdata, "This tensor is being resumed.")
    storage._swap_data_ptr_(data)
    native._clear_storage_data_ptr_access_error_msg(storage._cdata)


def stop_optimizers(message: str) -> None:
    """An optimizer counts its step before it touches a weight, so the guard would come too late."""

    def check(optimizer: Any, *_: Any) -> None:
        parked, storage_of = moved.parked(), tensors.reader().dense_storage
        for group in optimizer.param_groups if parked else ():
            storages = [storage_of(each) for each in group["params"] if each.grad is not None]
            if any(each is not None and each._cdata in parked for each in storages):
                raise RuntimeError(message)

    if not _step_hooks:
        register = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
        _step_hooks.append(register(check))


def allow_optimizers() -> None:
    while _step_hooks:
        _step_hooks.pop().remove()
