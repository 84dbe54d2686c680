"""How to pickle PyTorch's objects, where their own way refuses or drops something."""

import pickle
from typing import Any

from ..interpreter.objects import class_attribute, class_name, is_a
from ..pytorch import moved, runtime, tensors
from . import archive, rebuild
from .losses import Unreadable
from .reducers import NEW, Reduction, with_state

# A model that accelerate has trained has both. The first refuses, and the second reads the card.
_TAKEN_AS_THEY_ARE = ("ConvertOutputsToFp32", "GradScaler")


def of_torch_object(value: Any, sticky_error: str | None) -> Reduction | None:
    torch = runtime.loaded()
    if is_a(value, torch.Tensor):
        if sticky_error and vars(value).get("is_paged"):
            raise _unreadable(sticky_error)
        with tensors.undisturbed():
            return dense_reduction(value) if _is_plain(value) else _sparse_tensor(value)
    if type(value) is torch.Generator:
        return _generator(value, sticky_error)
    if is_a(value, torch.storage.TypedStorage):
        return rebuild.typed_storage, (value._untyped_storage, value.dtype)
    if is_a(value, torch.optim.Optimizer):
        return _optimizer(value)
    if is_a(value, torch.utils.data.DataLoader) and vars(value).get("_iterator"):
        return NEW, (type(value),), vars(value) | {"_iterator": None}  # its workers start anew
    if is_a(value, torch.utils.data.dataloader._BaseDataLoaderIter):
        raise pickle.PicklingError("it is a DataLoader's iterator, or has one")
    if _drops_or_refuses(value) or class_name(type(value)) in _TAKEN_AS_THEY_ARE:
        return NEW, (type(value),), dict(vars(value))
    return None


def check_storage(storage: Any, sticky_error: str | None) -> None:
    if storage.device.type not in ("cpu", "cuda"):
        raise pickle.PicklingError(f"it has a storage on {storage.device}")
    if sticky_error and storage.is_cuda and not moved.entry_of(storage):
        raise _unreadable(sticky_error)


def _unreadable(sticky_error: str) -> Unreadable:
    return Unreadable(f"the data on the GPU can no longer be read ({sticky_error})")


def _generator(generator: Any, sticky_error: str | None) -> Reduction:
    """PyTorch's own way crashes the process on a dead context."""
    device = generator.device
    if device.type == "cuda" and sticky_error:
        raise _unreadable(sticky_error)
    if any(generator is default for default in runtime.loaded().cuda.default_generators):
        return rebuild.default_generator, (device,)
    return rebuild.generator, (device, bytes(generator.get_state().tolist()))


def _drops_or_refuses(value: Any) -> bool:
    """A parametrized module refuses, and one that was compiled in place forgets that."""
    nn = runtime.loaded().nn
    if not is_a(value, nn.Module):
        return False
    is_compiled = vars(value).get("_compiled_call_impl") is not None
    return is_compiled or bool(nn.utils.parametrize.is_parametrized(value))


def _is_plain(tensor: Any) -> bool:
    """The others pickle themselves, in terms of plain tensors and storages."""
    torch, cls = runtime.loaded(), type(tensor)
    reducers = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    return class_attribute(cls, "__reduce_ex__") in reducers and is_dense(tensor)


def is_dense(tensor: Any) -> bool:
    """Whether it is no more than a storage, a layout and attributes."""
    torch, cls = runtime.loaded(), type(tensor)
    return (
        class_attribute(cls, "__torch_dispatch__") is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_quantized or tensor.is_nested)
    )


def has_graph(tensor: Any) -> bool:
    with tensors.undisturbed():
        return not tensor.is_leaf


def dense_reduction(tensor: Any) -> Reduction:
    """PyTorch's own way drops gradients and hooks, and refuses two dtypes in one storage."""
    is_leaf = not has_graph(tensor)
    flags = {
        "requires_grad": is_leaf and tensor.requires_grad,
        "inference": tensor.is_inference(),
        "conj": tensor.is_conj(),
        "neg": tensor.is_neg(),
    }
    layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    set_flags = [name for name, is_set in flags.items() if is_set]
    made = rebuild.tensor, (type(tensor), tensor.untyped_storage(), tensor.dtype, layout, set_flags)
    native = {}
    if flags["requires_grad"]:
        native = tensors.hooks_of(tensor)
    if is_leaf and getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        native["grad_dtype"] = tensor.grad_dtype
    if (gradient := tensors.reader().grad(tensor)) is not None:
        native["grad"] = gradient
    if not native and not vars(tensor):
        return made
    return with_state(made, (dict(vars(tensor)), native), rebuild.set_tensor_state)


def _sparse_tensor(tensor: Any) -> Reduction | None:
    """PyTorch's own way drops its gradient, and that it requires one."""
    is_sparse = "sparse" in str(tensor.layout)
    if not (is_sparse and tensor.is_leaf and tensor.requires_grad):
        return None
    native = {"requires_grad": True, "grad": tensor.grad}
    return with_state(
        tensor.__reduce_ex__(archive.PROTOCOL), ({}, native), rebuild.set_tensor_state
    )


def _optimizer(optimizer: Any) -> Reduction | None:
    """PyTorch's own way drops its hooks, a scheduler's wrapper, and a subclass's attributes."""
    base, cls = runtime.loaded().optim.Optimizer, type(optimizer)
    if cls.__getstate__ is not base.__getstate__ or cls.__reduce__ is not base.__reduce__:
        return None
    attributes = dict(vars(optimizer))
    if has_scheduler := hasattr(attributes.get("step"), "_wrapped_by_lr_sched"):
        del attributes["step"]
    return with_state((NEW, (cls,)), (attributes, has_scheduler), rebuild.set_optimizer_state)
