"""How to pickle PyTorch's objects, where their own way refuses or drops something."""

import pickle
from typing import Any

from ..interpreter.objects import class_attribute, class_name, is_a
from ..pytorch import runtime, tensors
from . import archive, rebuild
from .reducers import NEW, Reduction, with_state

# A model that accelerate has trained has both. The first refuses, and the second reads the card.
_TAKEN_AS_THEY_ARE = ("ConvertOutputsToFp32", "GradScaler")


def of_torch_object(value: Any) -> Reduction | None:
    torch = runtime.loaded()
    if is_a(value, torch.Tensor):
        with tensors.undisturbed():
            return _tensor(value) if _is_plain(value) else _sparse_tensor(value)
    if is_a(value, torch.storage.TypedStorage):
        return rebuild.typed_storage, (value._untyped_storage, value.dtype)
    if is_a(value, torch.optim.Optimizer):
        return _optimizer(value)
    if is_a(value, torch.utils.data.DataLoader) and vars(value).get("_iterator"):
        return NEW, (type(value),), vars(value) | {"_iterator": None}  # its workers start anew
    if is_a(value, torch.utils.data.dataloader._BaseDataLoaderIter):
        raise pickle.PicklingError("it is a DataLoader's iterator, or has one")
    if _is_parametrized(value) or class_name(type(value)) in _TAKEN_AS_THEY_ARE:
        return NEW, (type(value),), dict(vars(value))
    return None


def _is_parametrized(value: Any) -> bool:
    """Such a module refuses, since plain pickle could not name its class."""
    nn = runtime.loaded().nn
    return is_a(value, nn.Module) and bool(nn.utils.parametrize.is_parametrized(value))


def _is_plain(tensor: Any) -> bool:
    """The others pickle themselves, in terms of plain tensors and storages."""
    torch, cls = runtime.loaded(), type(tensor)
    reducers = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    return (
        class_attribute(cls, "__reduce_ex__") in reducers
        and class_attribute(cls, "__torch_dispatch__") is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_quantized or tensor.is_nested)
    )


def has_graph(tensor: Any) -> bool:
    with tensors.undisturbed():
        return not tensor.is_leaf


def _tensor(tensor: Any) -> Reduction:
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
