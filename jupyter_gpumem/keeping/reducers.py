"""How to pickle what `pickle` and cloudpickle would refuse, or would change in silence."""

import copyreg
import functools
import io
import linecache
import marshal
import pickle
import sys
import types
import weakref
from typing import Any

from ..interpreter.objects import class_attribute, class_name, is_a, own_attributes
from ..pytorch import runtime, tensors
from . import rebuild

Reduction = tuple[Any, ...]

_CACHED_FUNCTION = type(functools.cache(len))
_FUNCTION_FIELDS = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_NEW: Any = vars(copyreg)["__newobj__"]


def of_python_object(value: Any, live_globals: dict[int, Any]) -> Reduction | None:
    """`live_globals` has the namespaces that a new process will have too, by their ids."""
    cls = type(value)
    if cls is types.FunctionType:
        return _function(value) if id(value.__globals__) in live_globals else None
    if cls is types.CodeType:
        entry = linecache.cache.get(value.co_filename, ())
        source = entry[2] if len(entry) == 4 and entry[1] is None else None
        return rebuild.code, (rebuild.BYTECODE, marshal.dumps(value), source)
    if cls is types.CellType:
        return _cell(value)
    if cls is _CACHED_FUNCTION and not is_importable(value):
        return rebuild.cached, (value.__wrapped__, value.cache_parameters())
    if cls is functools.cached_property:  # it has a lock before Python 3.12
        return cls, (value.func,), {"attrname": value.attrname}
    if cls is weakref.ref:
        return rebuild.weak_reference, (value(),)
    if is_a(value, types.ModuleType) and (name := name_of_module(value)):
        return rebuild.imported, (name,)
    if any(cls is each for each in _FILES):
        if not value.closed:  # cloudpickle would make some a StringIO
            raise pickle.PicklingError("it is an open file, or has one")
        return rebuild.closed_file, (
            getattr(value, "name", None),
            "r" if cls is io.TextIOWrapper else "rb",
        )
    if cls is getattr(sys.modules.get("numpy"), "memmap", None) and value.filename:
        raise pickle.PicklingError(f"it maps the file {value.filename}: open that again")
    return None


def name_of_module(module: object) -> str | None:
    name = own_attributes(module).get("__name__")
    return name if type(name) is str and sys.modules.get(name) is module else None


def _with_state(reduction: Reduction, state: object, setter: Any) -> Reduction:
    """The state is pickled after the object itself, so it may refer to that."""
    return (*reduction, state, None, None, setter)


def is_importable(value: Any) -> bool:
    """Whether a new process will find this function or class under its name."""
    found = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _function(function: types.FunctionType) -> Reduction | None:
    """cloudpickle would give it a frozen copy of its globals, and cells of its own."""
    if is_importable(function):
        return None
    made = rebuild.function, (function.__code__, function.__globals__, function.__closure__)
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    return _with_state(made, fields, rebuild.set_attributes)


def _cell(cell: types.CellType) -> Reduction:
    try:
        contents = {"cell_contents": cell.cell_contents}
    except ValueError:
        contents = {}
    return _with_state((rebuild.cell, ()), contents, rebuild.set_attributes)


def of_torch_object(value: Any) -> Reduction | None:
    torch = runtime.loaded()
    if is_a(value, torch.Tensor):
        with tensors.undisturbed():
            return _tensor(value) if _is_plain(value) else None
    if is_a(value, torch.storage.TypedStorage):
        return rebuild.typed_storage, (value._untyped_storage, value.dtype)
    if is_a(value, torch.optim.Optimizer):
        return _optimizer(value)
    if is_a(value, torch.utils.data.DataLoader) and vars(value).get("_iterator"):
        return _NEW, (type(value),), vars(value) | {"_iterator": None}  # its workers start anew
    if is_a(value, torch.utils.data.dataloader._BaseDataLoaderIter):
        raise pickle.PicklingError("it is a DataLoader's iterator, or has one")
    # These two refuse for plain pickle's sake. The second is in a model trained by accelerate.
    is_parametrized = is_a(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(
        value
    )
    if is_parametrized or class_name(type(value)) == "ConvertOutputsToFp32":
        return _NEW, (type(value),), dict(vars(value))
    return None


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
        native = {name: hooks for name in _HOOKS if (hooks := getattr(tensor, name)) is not None}
    if is_leaf and getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        native["grad_dtype"] = tensor.grad_dtype
    if (gradient := tensors.reader().grad(tensor)) is not None:
        native["grad"] = gradient
    if not native and not vars(tensor):
        return made
    return _with_state(made, (dict(vars(tensor)), native), rebuild.set_tensor_state)


def _optimizer(optimizer: Any) -> Reduction | None:
    """PyTorch's own way drops its hooks, a scheduler's wrapper, and a subclass's attributes."""
    base, cls = runtime.loaded().optim.Optimizer, type(optimizer)
    if cls.__getstate__ is not base.__getstate__ or cls.__reduce__ is not base.__reduce__:
        return None
    attributes = dict(vars(optimizer))
    if has_scheduler := hasattr(attributes.get("step"), "_wrapped_by_lr_sched"):
        del attributes["step"]
    return _with_state((_NEW, (cls,)), (attributes, has_scheduler), rebuild.set_optimizer_state)
