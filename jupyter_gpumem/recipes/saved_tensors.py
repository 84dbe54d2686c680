"""Copies of tensors in CPU RAM, from which they get their values back in place."""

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

_SMALL = 64 * MIB
_MOST_OTHERS = 5000  # More tensors than this, besides the weights, are a data set.


class _User(NamedTuple):
    tensor: Any
    layout: Layout
    dtype: torch.dtype


@dataclass
class _Saved:
    """One storage. A step may replace it, so a reference would add to the step's memory."""

    reference: "weakref.ref[Any]"
    card: int | None
    size: int
    users: list[_User] = field(default_factory=list)
    is_needed: bool = False
    copy: Any = None

    def storage(self) -> Any:
        """None if it has gone. In older PyTorch, the object keeps its data only after the fix."""
        storage = self.reference()
        if storage is not None:
            storage._fix_weakref()
        return storage


def save(reached: list[Any], needed: Set[int], undo: contextlib.ExitStack) -> list[Any]:
    """Copy tensors, for `undo` to put back. Returns those that were not copied.

    The `needed` ids are always copied. The rest may be an average of the weights, so each is copied
    that is no larger than a weight and fits in half of the free RAM.
    """
    with tensors.undisturbed():
        storages = _by_storage(reached, needed)
        chosen = _within_the_ram(storages)
        transfers.synchronize({saved.card for saved in chosen if saved.card is not None})
        for saved in chosen:
            saved.copy = transfers.new_storage(saved.size, None)
            transfers.copy(saved.storage(), saved.copy, _go_on)
            _preserve_versions(saved, undo)
            undo.callback(_put_back, saved)
        for tensor in reached:
            if id(tensor) in needed and tensor.layout != torch.strided:
                undo.callback(torch.no_grad()(tensor.copy_), tensor.detach().to("cpu", copy=True))
    return [user.tensor for saved in storages if saved.copy is None for user in saved.users]


def _preserve_versions(saved: _Saved, undo: contextlib.ExitStack) -> None:
    """A graph that awaits its backward pass refuses a tensor whose version has changed."""
    autograd: Any = torch.autograd
    for user in saved.users:
        if not user.tensor.is_inference():
            undo.enter_context(autograd._unsafe_preserve_version_counter(user.tensor))


def _by_storage(reached: list[Any], needed: Set[int]) -> list[_Saved]:
    found: dict[int, _Saved] = {}
    for tensor in reached:
        storage = tensors.reader().dense_storage(tensor)
        if storage is None or tensor.is_nested or not _can_be_read(storage):
            continue
        saved = _Saved(weakref.ref(storage), storage.device.index, storage.nbytes())
        saved = found.setdefault(storage._cdata, saved)
        saved.users.append(_User(tensor, layout_of(tensor), tensor.dtype))
        saved.is_needed |= id(tensor) in needed
    return list(found.values())


def _can_be_read(storage: Any) -> bool:
    """A wrapper subclass has its data in its attributes, and a parked tensor has none."""
    if storage.device.type not in ("cpu", "cuda"):
        return False
    try:
        return bool(storage.data_ptr()) or not storage.nbytes()
    except RuntimeError:
        return False


def _within_the_ram(storages: list[_Saved]) -> list[_Saved]:
    chosen = [saved for saved in storages if saved.is_needed]
    needed = sum(saved.size for saved in chosen)
    try:
        placing.check_ram(needed)
    except GpumemError as error:
        reason = "fit_batch copies the weights and the optimizer's state, to undo its trials."
        raise GpumemError(f"{reason} {error}") from None
    largest = max([_SMALL, *(saved.size for saved in chosen)])
    spare = (host_memory.available().bytes - needed) / 2
    others = [saved for saved in storages if not saved.is_needed and not _is_a_loaders(saved)]
    others.sort(key=lambda saved: not isinstance(saved.users[0].tensor, torch.nn.Parameter))
    for saved in others[:_MOST_OTHERS]:
        if saved.size <= min(largest, spare):
            chosen.append(saved)
            spare -= saved.size
    return chosen


def _is_a_loaders(saved: _Saved) -> bool:
    """Worker processes write to shared memory, and their batches must not be undone."""
    return saved.card is None and saved.storage().is_shared()


def _put_back(saved: _Saved) -> None:
    with tensors.undisturbed():
        storage = saved.storage()
        if storage is None or storage.nbytes() != saved.size:
            storage = transfers.new_storage(saved.size, saved.card)
        # RAM may be a read-only map of a file, so it is written only where it has changed.
        if storage.is_cuda or not transfers.as_bytes(storage).equal(transfers.as_bytes(saved.copy)):
            transfers.copy(saved.copy, storage, _go_on)
        for tensor, layout, dtype in saved.users:
            was_replaced = tensor.untyped_storage()._cdata != storage._cdata
            if was_replaced or layout_of(tensor) != layout:
                rebinding.rebind([tensor], storage, [layout], dtype=dtype)


def _go_on(_: int) -> None:
    """These copies show no progress."""
