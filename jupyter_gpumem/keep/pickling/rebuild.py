"""The functions that a file's pickles call as they are loaded.

A file refers to each function by its name and passes its arguments by position. Both are part of
the format, and must not change.
"""

import functools
import importlib
import importlib.util
import linecache
import marshal
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ...errors import GpumemError
from ...pytorch import tensors, transfers
from . import values

F = TypeVar("F", bound=Callable[..., Any])

BY_NAME: dict[str, Callable[..., Any]] = {}
BYTECODE = importlib.util.MAGIC_NUMBER


def _in_the_format(function: F) -> F:
    BY_NAME[function.__name__] = function
    return function


def _torch() -> Any:
    return importlib.import_module("torch")


@_in_the_format
def imported(module: str, name: str | None = None) -> Any:
    module_object = importlib.import_module(module)
    if name is None:
        return module_object
    return operator.attrgetter(name)(module_object)


@_in_the_format
def code(bytecode: bytes, marshalled: bytes, source: list[str] | None) -> types.CodeType:
    if bytecode != BYTECODE:  # Running such code could crash the interpreter.
        raise GpumemError("it contains code that another version of Python compiled")
    body: types.CodeType = marshal.loads(marshalled)
    if source:  # A cell's source is in no file, and tracebacks need it.
        entry = (sum(map(len, source)), None, source, body.co_filename)
        linecache.cache.setdefault(body.co_filename, entry)
    return body


@_in_the_format
def function(
    body: types.CodeType, namespace: dict[str, Any], closure: tuple[types.CellType, ...] | None
) -> types.FunctionType:
    return types.FunctionType(body, namespace, closure=closure)


@_in_the_format
def cell() -> types.CellType:
    return types.CellType()


@_in_the_format
def set_attributes(value: object, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        setattr(value, name, attribute)


@_in_the_format
def set_dict(value: object, attributes: dict[str, Any]) -> None:
    object.__setattr__(value, "__dict__", attributes)


@_in_the_format
def set_class_dict(value: object, state: tuple[type, str, dict[str, Any]]) -> None:
    """Make a class's dict the object's `__dict__`. Only files of version 1 call this."""
    owner, name, attributes = state
    shared = vars(owner)[name]
    for key, attribute in list(attributes.items()):
        shared.setdefault(key, attribute)  # What this process has already put there stays.
    set_dict(value, shared)


@_in_the_format
def add_attributes(value: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    """Set the object's own state as pickle would, and then the attributes that the user added."""
    setter, own_state, added = state
    if setter:
        setter(value, own_state)
    elif own_state is not None:
        _set_state_as_pickle_does(value, own_state)
    for name, attribute in added.items():
        vars(value).setdefault(name, attribute)


def _set_state_as_pickle_does(value: Any, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    slots = None
    if isinstance(state, tuple):
        state, slots = state
    if state:
        vars(value).update(state)
    if slots:
        set_attributes(value, slots)


@_in_the_format
def instance(cls: type, base: Any, arguments: tuple[Any, ...], needs_init: bool) -> Any:
    """Make an instance of the user's subclass of a built-in type, with only the base's code."""
    value = base.__new__(cls, *arguments)
    if needs_init and base.__init__ is not object.__init__:
        base.__init__(value, *arguments)
    return value


@_in_the_format
def fill_instance(value: Any, kept: tuple[Any, ...]) -> None:
    base, state, items, attributes, slots = kept
    if state is not None:
        base.__setstate__(value, state)
    values.refill(value, items)
    if attributes is not None:
        set_dict(value, attributes)
    for name, slot in slots.items():
        object.__setattr__(value, name, slot)


@_in_the_format
def set_enum_state(cls: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    set_class_state, class_state, members = state
    set_class_state(cls, class_state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)


@_in_the_format
def set_pandas_state(frame: Any, state: dict[str, Any]) -> None:
    """Load a frame or a series, and give it its own copy of the columns that it shared."""
    frame.__setstate__(state)
    frame._mgr = frame._mgr.copy(deep=True)


@_in_the_format
def cached(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


@_in_the_format
def closed_file(name: object, mode: str) -> Any:
    """Make a closed file, like the `f` that `with open(...) as f` leaves behind."""
    file: Any
    with open(os.devnull, mode) as file:
        getattr(file, "buffer", file).raw.name = name
    return file


@_in_the_format
def weak_reference(referent: object) -> Any:
    if referent is None:
        return weakref.ref(set())  # The set dies at once, which leaves a dead reference.
    return weakref.ref(referent)


@_in_the_format
def weak_proxy(referent: object) -> Any:
    if referent is None:
        return weakref.proxy(set())
    return weakref.proxy(referent)


@_in_the_format
def array(
    owner: Any, offset: int, shape: tuple[int, ...], strides: Any, dtype: Any, writeable: bool
) -> Any:
    """Make a view of a buffer, of another array, or of a storage in CPU RAM."""
    numpy = importlib.import_module("numpy")
    if isinstance(owner, bytearray | memoryview):
        owner = numpy.frombuffer(owner, numpy.uint8)
    elif not isinstance(owner, numpy.ndarray):
        owner = transfers.as_bytes(owner).numpy()
    view = numpy.ndarray(shape, dtype, owner.ravel("K"), offset, strides)
    if not writeable:
        view.flags.writeable = False
    return view


@_in_the_format
def typed_storage(storage: Any, dtype: Any) -> Any:
    return _torch().storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


@_in_the_format
def tensor(cls: type, storage: Any, dtype: Any, layout: tuple[Any, ...], flags: list[str]) -> Any:
    torch = _torch()
    with tensors.undisturbed(), torch.inference_mode("inference" in flags):
        view = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
        torch._C._set_conj(view, "conj" in flags)
        torch._C._set_neg(view, "neg" in flags)
        if cls is not torch.Tensor:
            view = torch.Tensor._make_subclass(cls, view)
        return view.requires_grad_("requires_grad" in flags)


@_in_the_format
def set_tensor_state(value: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, native_fields = state
    vars(value).update(attributes)
    with tensors.undisturbed():
        set_attributes(value, native_fields)
        if attributes.get("is_paged") and _torch().cuda.is_available():
            _make_paged(value)


def _make_paged(state: Any) -> None:
    """Move a paged optimizer's state into managed memory, where it poses as a CPU tensor.

    The CUDA kernels of bitsandbytes end the process if they are given ordinary RAM.
    """
    get_paged = imported("bitsandbytes.functional", "get_paged")
    paged = get_paged(*state.shape, dtype=state.dtype)
    state.data = paged.copy_(state)


@_in_the_format
def generator(device: Any, state: bytes) -> Any:
    torch = _torch()
    return torch.Generator(device).set_state(
        torch.tensor(list(state), dtype=torch.uint8, device="cpu")
    )


@_in_the_format
def default_generator(device: Any) -> Any:
    _torch().cuda.init()
    return _torch().cuda.default_generators[device.index]


@_in_the_format
def set_optimizer_state(optimizer: Any, state: tuple[dict[str, Any], bool]) -> None:
    attributes, has_scheduler = state
    defaults = dict(attributes.get("defaults", {}))
    optimizer.__setstate__(attributes)
    if "defaults" in attributes:  # `__setstate__` adds PyTorch's defaults to a user's optimizer.
        values.refill(optimizer.defaults, list(defaults.items()))
    if has_scheduler:
        # A scheduler wraps `step` as it is made, and warns if the wrapper has gone.
        # With no groups, a throwaway scheduler wraps it and changes no learning rate.
        groups = optimizer.param_groups
        optimizer.param_groups = []
        try:
            sys.modules["torch.optim.lr_scheduler"].LambdaLR(optimizer, [])
        finally:
            optimizer.param_groups = groups
