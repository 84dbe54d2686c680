"""Copy tensors to CPU RAM before `fit_batch`'s trials, and put their values back afterwards."""

import contextlib
import weakref
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import GpumemError
from ..machine import host_memory
from ..move import placing, rebinding
from ..pytorch import tensors, transfers
from ..pytorch.layouts import Layout, layout_of
from ..units import MIB
from . import messages

_SMALL_ENOUGH_TO_COPY = 64 * MIB
_MOST_OPTIONAL_COPIES = 5000  # More tensors than this, besides the weights, are a data set.


class _User(NamedTuple):
    """A tensor that uses a saved storage, and how it showed that storage before the trials."""

    tensor: Any
    layout: Layout
    dtype: torch.dtype


@dataclass
class _Saved:
    """One storage. A step may replace it, so a strong reference would add to the step's peak."""

    reference: "weakref.ref[Any]"
    card: int | None
    size: int
    users: list[_User] = field(default_factory=list)
    is_needed: bool = False
    copy: Any = None

    def storage(self) -> Any:
        """Return None if the storage has been freed."""
        storage = self.reference()
        if storage is not None:
            # In older PyTorch, an object from a weak reference keeps its data only after this call.
            storage._fix_weakref()
        return storage


def save(reached: list[Any], needed: Set[int], undo: contextlib.ExitStack) -> list[Any]:
    """Copy tensors for `undo` to put back, and return those that were not copied.

    The tensors whose ids are `needed` are always copied. Any other may be an average of the
    weights, so it is copied if it is no larger than a weight and fits in half of the free RAM.
    """
    with tensors.undisturbed():
        storages = _by_storage(reached, needed)
        chosen = _choose_what_fits(storages)
        transfers.synchronize({saved.card for saved in chosen if saved.card is not None})
        for saved in chosen:
            saved.copy = transfers.new_storage(saved.size, None)
            transfers.copy(saved.storage(), saved.copy, _ignore_progress)
            _preserve_versions(saved, undo)
            undo.callback(_put_back, saved)
        for tensor in reached:
            if id(tensor) in needed and tensor.layout != torch.strided:
                undo.callback(_put_back_sparse, tensor, tensor.detach().to("cpu", copy=True))
    uncopied = []
    for saved in storages:
        if saved.copy is None:
            uncopied += [user.tensor for user in saved.users]
    return uncopied


def _preserve_versions(saved: _Saved, undo: contextlib.ExitStack) -> None:
    """A graph that awaits its backward pass refuses a tensor whose version has changed."""
    autograd: Any = torch.autograd
    for user in saved.users:
        if not user.tensor.is_inference():
            undo.enter_context(autograd._unsafe_preserve_version_counter(user.tensor))


def _by_storage(reached: list[Any], needed: Set[int]) -> list[_Saved]:
    by_handle: dict[int, _Saved] = {}
    for tensor in reached:
        storage = tensors.reader().dense_storage(tensor)
        if storage is None or tensor.is_nested or not _can_be_read(storage):
            continue
        handle = storage._cdata
        if handle not in by_handle:
            by_handle[handle] = _Saved(weakref.ref(storage), storage.device.index, storage.nbytes())
        saved = by_handle[handle]
        saved.users.append(_User(tensor, layout_of(tensor), tensor.dtype))
        if id(tensor) in needed:
            saved.is_needed = True
    return list(by_handle.values())


def _can_be_read(storage: Any) -> bool:
    """A wrapper subclass has its data in its attributes, and a parked tensor has none."""
    if storage.device.type not in ("cpu", "cuda"):
        return False
    try:
        return bool(storage.data_ptr()) or not storage.nbytes()
    except RuntimeError:
        return False


def _choose_what_fits(storages: list[_Saved]) -> list[_Saved]:
    chosen = []
    optional = []
    needed = 0
    size_limit = _SMALL_ENOUGH_TO_COPY
    for saved in storages:
        if saved.is_needed:
            chosen.append(saved)
            needed += saved.size
            size_limit = max(size_limit, saved.size)
        elif not _is_shared_with_workers(saved):
            optional.append(saved)
    try:
        placing.check_ram(needed)
    except GpumemError as error:
        raise GpumemError(messages.no_ram_for_copies(error)) from None

    spare = (host_memory.available().bytes - needed) / 2
    optional.sort(key=_is_parameter, reverse=True)
    for saved in optional[:_MOST_OPTIONAL_COPIES]:
        if saved.size <= min(size_limit, spare):
            chosen.append(saved)
            spare -= saved.size
    return chosen


def _is_parameter(saved: _Saved) -> bool:
    return isinstance(saved.users[0].tensor, torch.nn.Parameter)


def _is_shared_with_workers(saved: _Saved) -> bool:
    """Worker processes write to shared memory, and their batches must not be undone."""
    return saved.card is None and saved.storage().is_shared()


def _put_back(saved: _Saved) -> None:
    with tensors.undisturbed():
        storage = saved.storage()
        if storage is None or storage.nbytes() != saved.size:
            storage = transfers.new_storage(saved.size, saved.card)
        # RAM may be a read-only map of a file, so it is written only where it has changed.
        if storage.is_cuda or not transfers.as_bytes(storage).equal(transfers.as_bytes(saved.copy)):
            transfers.copy(saved.copy, storage, _ignore_progress)
        for tensor, layout, dtype in saved.users:
            was_replaced = tensor.untyped_storage()._cdata != storage._cdata
            if was_replaced or layout_of(tensor) != layout:
                rebinding.rebind([tensor], storage, [layout], dtype=dtype)


def _put_back_sparse(tensor: Any, copy: Any) -> None:
    with torch.no_grad():
        tensor.copy_(copy)


def _ignore_progress(piece_size: int) -> None:
    """These copies show no progress."""
