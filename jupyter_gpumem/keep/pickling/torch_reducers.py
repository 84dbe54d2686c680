"""Reductions for the PyTorch objects whose own pickling refuses or drops something."""

from typing import Any

from ...interpreter.objects import class_attribute, class_name, is_a
from ...pytorch import moved, runtime, tensors
from . import rebuild
from .archive import PICKLE_PROTOCOL
from .losses import Unpicklable, Unreadable
from .reducers import NEW_OBJECT, Reduction, with_state

# A model that accelerate has trained has both of these. The first refuses to be pickled. The
# second reads its scale from the GPU, which fails while that is parked.
_PICKLED_BY_ATTRIBUTES = ("ConvertOutputsToFp32", "GradScaler")


def of_torch_object(value: Any, sticky_error: str | None) -> Reduction | None:
    """Return a reduction, or None if the object's own pickling is good enough."""
    torch = runtime.loaded()
    cls = type(value)
    if is_a(value, torch.Tensor):
        return _of_tensor(value, sticky_error)
    if cls is torch.Generator:
        return _of_generator(value, sticky_error)
    if is_a(value, torch.storage.TypedStorage):
        return rebuild.typed_storage, (value._untyped_storage, value.dtype)
    if is_a(value, torch.optim.Optimizer):
        return _of_optimizer(value)
    if is_a(value, torch.utils.data.DataLoader) and vars(value).get("_iterator"):
        # Without its iterator, the loader starts new persistent workers.
        return NEW_OBJECT, (cls,), vars(value) | {"_iterator": None}
    if is_a(value, torch.utils.data.dataloader._BaseDataLoaderIter):
        raise Unpicklable("it is or contains a DataLoader's iterator")
    if _is_a_badly_pickled_module(value) or class_name(cls) in _PICKLED_BY_ATTRIBUTES:
        return NEW_OBJECT, (cls,), dict(vars(value))
    return None


def check_storage(storage: Any, sticky_error: str | None) -> None:
    """Raise an error if the storage's data cannot be written."""
    if storage.device.type not in ("cpu", "cuda"):
        raise Unpicklable(f"it has data on the device `{storage.device}`")
    if sticky_error and storage.is_cuda and not moved.entry_of(storage):
        raise Unreadable(sticky_error)


def is_dense(tensor: Any) -> bool:
    """Whether the tensor is no more than a storage, a layout and attributes."""
    torch = runtime.loaded()
    return (
        class_attribute(type(tensor), "__torch_dispatch__") is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not tensor.is_quantized
        and not tensor.is_nested
    )


def has_graph(tensor: Any) -> bool:
    with tensors.undisturbed():
        return not tensor.is_leaf


def of_dense_tensor(tensor: Any) -> Reduction:
    """Keep the gradient and hooks, which PyTorch drops, and allow two dtypes in one storage."""
    is_leaf = not has_graph(tensor)
    flags = []
    native_fields = {}
    if is_leaf and tensor.requires_grad:
        flags.append("requires_grad")
        native_fields = tensors.hooks_of(tensor)
    if tensor.is_inference():
        flags.append("inference")
    if tensor.is_conj():
        flags.append("conj")
    if tensor.is_neg():
        flags.append("neg")
    if is_leaf and getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        native_fields["grad_dtype"] = tensor.grad_dtype
    gradient = tensors.reader().grad(tensor)
    if gradient is not None:
        native_fields["grad"] = gradient

    layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    arguments = (type(tensor), tensor.untyped_storage(), tensor.dtype, layout, flags)
    if not native_fields and not vars(tensor):
        return rebuild.tensor, arguments
    state = (dict(vars(tensor)), native_fields)
    return with_state((rebuild.tensor, arguments), state, rebuild.set_tensor_state)


def _of_tensor(tensor: Any, sticky_error: str | None) -> Reduction | None:
    if sticky_error and vars(tensor).get("is_paged"):  # Managed memory dies with the context.
        raise Unreadable(sticky_error)
    with tensors.undisturbed():
        if _has_default_pickling(tensor) and is_dense(tensor):
            return of_dense_tensor(tensor)
        is_sparse = "sparse" in str(tensor.layout)
        if is_sparse and tensor.is_leaf and tensor.requires_grad:
            return _of_sparse_leaf(tensor)
    # Other tensors pickle themselves, in terms of dense tensors and storages.
    return None


def _has_default_pickling(tensor: Any) -> bool:
    torch = runtime.loaded()
    defaults = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    return class_attribute(type(tensor), "__reduce_ex__") in defaults


def _of_sparse_leaf(tensor: Any) -> Reduction:
    """Keep `grad` and `requires_grad`, which PyTorch drops."""
    native_fields = {"requires_grad": True, "grad": tensor.grad}
    reduction = tensor.__reduce_ex__(PICKLE_PROTOCOL)
    return with_state(reduction, ({}, native_fields), rebuild.set_tensor_state)


def _of_generator(generator: Any, sticky_error: str | None) -> Reduction:
    device = generator.device
    if device.type == "cuda" and sticky_error:  # PyTorch's own pickling would crash the process.
        raise Unreadable(sticky_error)
    for default in runtime.loaded().cuda.default_generators:
        if generator is default:
            return rebuild.default_generator, (device,)
    return rebuild.generator, (device, bytes(generator.get_state().tolist()))


def _of_optimizer(optimizer: Any) -> Reduction | None:
    """Keep the hooks, a scheduler's wrapper and a subclass's attributes, which PyTorch drops."""
    base = runtime.loaded().optim.Optimizer
    cls = type(optimizer)
    if cls.__getstate__ is not base.__getstate__ or cls.__reduce__ is not base.__reduce__:
        return None
    attributes = dict(vars(optimizer))
    has_scheduler = hasattr(attributes.get("step"), "_wrapped_by_lr_sched")
    if has_scheduler:
        del attributes["step"]
    state = (attributes, has_scheduler)
    return with_state((NEW_OBJECT, (cls,)), state, rebuild.set_optimizer_state)


def _is_a_badly_pickled_module(value: Any) -> bool:
    """A parametrized module refuses to be pickled, and `module.compile()` is forgotten."""
    nn = runtime.loaded().nn
    if not is_a(value, nn.Module):
        return False
    is_compiled = vars(value).get("_compiled_call_impl") is not None
    return is_compiled or bool(nn.utils.parametrize.is_parametrized(value))
