"""A guarded storage has no data, and asking for its address raises an error.

Without the guard, PyTorch would launch kernels on the null pointer, which ends the CUDA context.
"""

import sys
from typing import Any

from . import moved, runtime, tensors

PARKED = "This tensor is parked"

_step_hooks: list[Any] = []  # the handle of ours, while it is registered


def can_be_lifted() -> bool:
    """From PyTorch 2.12.1 on, a storage can be guarded and get its data back. Before that a guard
    stays for good, so the tensors need another storage for each way."""
    native = runtime.loaded()._C
    can_clear = hasattr(native, "_clear_storage_data_ptr_access_error_msg")
    return can_clear and hasattr(native.StorageBase, "_swap_data_ptr_")


def owns_its_block(storage: Any) -> bool:
    """False for one that came through DLPack, or that is shared with another process."""
    is_standard = getattr(runtime.loaded()._C, "_has_Standard_Deleter", None)
    return bool(storage.resizable() and (is_standard is None or is_standard(storage._cdata)))


def without_data(device: Any, size: int) -> Any:
    """A storage that must be guarded before any use. Its size keeps views in bounds."""
    return runtime.loaded()._C._construct_storage_from_data_pointer(0, device, size)


def put_on(storage: Any, message: str) -> None:
    runtime.loaded()._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def take_data(storage: Any, message: str) -> Any:
    """Guard the storage, and return a new one with its data."""
    taken = without_data(storage.device, storage.nbytes())
    # The guard goes with the pointer, so both need one for neither ever to be null and unguarded.
    put_on(taken, message)
    put_on(storage, message)
    storage._swap_data_ptr_(taken)
    runtime.loaded()._C._clear_storage_data_ptr_access_error_msg(taken._cdata)
    return taken


def put_data(storage: Any, data: Any) -> None:
    """`data` is empty afterwards."""
    put_on(data, "This tensor is being resumed.")
    storage._swap_data_ptr_(data)
    runtime.loaded()._C._clear_storage_data_ptr_access_error_msg(storage._cdata)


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
