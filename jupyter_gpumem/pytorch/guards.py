"""Guard a storage whose data is off the GPU, so that asking for its address raises an error.

Without the guard, PyTorch would launch kernels on the null pointer, which ends the CUDA context.
"""

import sys
from typing import Any

from . import moved, runtime, tensors

PARKED = "This tensor is parked"

_step_hooks: list[Any] = []  # This has the handle of our hook while that is registered.


def can_be_lifted() -> bool:
    """Whether a guarded storage can get its data back, as it can from PyTorch 2.12.1 on.

    In earlier versions a guard is permanent, so tensors need a new storage to leave and to return.
    """
    native = runtime.loaded()._C
    can_clear = hasattr(native, "_clear_storage_data_ptr_access_error_msg")
    return can_clear and hasattr(native.StorageBase, "_swap_data_ptr_")


def owns_its_block(storage: Any) -> bool:
    """A storage does not own a block that came through DLPack, or that another process shares."""
    if not storage.resizable():
        return False
    return bool(runtime.loaded()._C._has_Standard_Deleter(storage._cdata))


def without_data(device: Any, size: int) -> Any:
    """Make a storage that must be guarded before any use. Its size keeps views in bounds."""
    return runtime.loaded()._C._construct_storage_from_data_pointer(0, device, size)


def put_on(storage: Any, message: str) -> None:
    runtime.loaded()._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def take_data(storage: Any, message: str) -> Any:
    """Guard the storage, and return a new one with its data."""
    taken = without_data(storage.device, storage.nbytes())
    # The swap exchanges the guards too. With both guarded, no null pointer is ever unguarded.
    put_on(taken, message)
    put_on(storage, message)
    storage._swap_data_ptr_(taken)
    _lift(taken)
    return taken


def put_data(storage: Any, data: Any) -> None:
    """Move the data into the guarded storage, and lift the guard. `data` is empty afterwards."""
    put_on(data, "This tensor is being resumed.")
    storage._swap_data_ptr_(data)
    _lift(storage)


def _lift(storage: Any) -> None:
    runtime.loaded()._C._clear_storage_data_ptr_access_error_msg(storage._cdata)


def stop_optimizers(message: str) -> None:
    """Make a step on parked weights raise this error before it begins.

    An optimizer counts its step before it touches a weight, so the guard would come too late.
    """

    def check(optimizer: Any, *_: Any) -> None:
        if _would_step_parked_weights(optimizer):
            raise RuntimeError(message)

    if not _step_hooks:
        register = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
        _step_hooks.append(register(check))


def _would_step_parked_weights(optimizer: Any) -> bool:
    parked = moved.parked()
    if not parked:
        return False
    storage_of = tensors.reader().dense_storage
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is None:
                continue
            storage = storage_of(weight)
            if storage is not None and storage._cdata in parked:
                return True
    return False


def allow_optimizers() -> None:
    while _step_hooks:
        _step_hooks.pop().remove()
