"""Remember the storages whose addresses other code may have. Those never move."""

import bisect
import contextlib
import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..interpreter.objects import own_attributes
from ..pytorch.patches import Patch

# These ask for addresses only to learn which tensors share a storage, as they save or copy a model.
_ONLY_COMPARE = {
    "accelerate.utils.modeling",
    "huggingface_hub.serialization._torch",
    "safetensors.torch",
    "torch.nn.modules.rnn",
    "torch.serialization",
    "transformers.modeling_utils",
    "transformers.pytorch_utils",
}
_ASK_FOR_THEIR_CALLER = {__name__, Patch.__module__, "torch.storage"}
_EXPORTERS = ("to_dlpack", "_to_dlpack", "_to_dlpack_versioned")
_MOST_ITEMS = 1000

_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note(storage: Any) -> None:
    _known[storage._cdata] = storage


def is_known_to_others(storage: Any) -> bool:
    return storage._cdata in _known


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Note each storage whose address is asked for, or that is handed to another library."""
    with contextlib.ExitStack() as undo:
        for cls in (torch.Tensor, torch.UntypedStorage):
            for name in ("data_ptr", "const_data_ptr"):
                if hasattr(cls, name):
                    undo.callback(Patch(cls, name, _note_and_call).remove)
        for module, name in _names_of_the_exporters():
            undo.callback(Patch(module, name, _note_and_call).remove)
        yield


def _names_of_the_exporters() -> Iterator[tuple[object, str]]:
    """A module that has imported one of these functions has a name of its own for it."""
    exporters = {id(getattr(torch._C, name, None)) for name in _EXPORTERS} - {id(None)}
    for module in list(sys.modules.values()):
        attributes = own_attributes(module)
        for name in _EXPORTERS:
            if id(attributes.get(name)) in exporters:
                yield module, name


def _note_and_call(function: Callable[..., Any], subject: Any, *args: Any, **kwargs: Any) -> Any:
    if not _caller_only_compares():
        # A sparse tensor has no storage, and the function itself will say so.
        with contextlib.suppress(RuntimeError, AttributeError):
            note(_storage_of(subject))
    return function(subject, *args, **kwargs)


def _storage_of(subject: Any) -> Any:
    if isinstance(subject, torch.UntypedStorage):
        return subject
    return subject.untyped_storage()


def _caller_only_compares() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _ASK_FOR_THEIR_CALLER:
        frame = frame.f_back
    module = frame.f_globals.get("__name__")
    if module == "torch._tensor":
        return frame.f_code.co_name == "__deepcopy__"
    return module in _ONLY_COMPARE


def blocks_pointed_at(variables: Iterable[object], sizes: dict[int, int]) -> set[int]:
    """Return the blocks that numbers among the user's variables point into.

    That is how an address shows that an earlier cell has asked for.
    """
    starts = sorted(sizes)
    blocks = set()
    for number in _numbers_among(variables, depth=2):
        place = bisect.bisect_right(starts, number) - 1
        if place >= 0 and number < starts[place] + sizes[starts[place]]:
            blocks.add(starts[place])
    return blocks


def _numbers_among(values: Iterable[Any], depth: int) -> Iterator[int]:
    for value in values:
        if type(value) is int:
            yield value
        elif type(value) is ctypes.c_void_p:
            yield value.value or 0
        elif depth:
            yield from _numbers_among(itertools.islice(_parts_of(value), _MOST_ITEMS), depth - 1)


def _parts_of(value: Any) -> Any:
    if type(value) in (list, tuple, set):
        return value
    if type(value) is dict:
        return value.values()
    if type(value) is functools.partial:
        return value.args
    if type(value) is type(sys):
        return ()
    return own_attributes(value).values()
