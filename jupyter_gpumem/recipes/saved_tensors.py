"""Copies of tensors in CPU RAM, from which they get their values back in place."""

import contextlib
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import GpumemError
from ..move import placing
from ..pytorch import rebinding, tensors, transfers
from ..pytorch.layouts import Layout, layout_of
from ..system import host_memory
from ..units import MIB

_SMALL = 64 * MIB


@dataclass
class _Saved:
    """One storage. A step may replace it, so a reference would add to the step's memory."""

    storage: "weakref.ref[Any]"
    card: int | None
    size: int
    users: list[tuple[Any, Layout, torch.dtype]] = field(default_factory=list)
    is_needed: bool = False
    copy: Any = None


class SavedTensors:
    """What trains is always copied. Of the rest, which may be an average of the weights, all is
    copied that is no larger than a weight and fits in half of the free RAM."""

    def __init__(self, reached: list[Any], changed_by_training: list[Any]) -> None:
        self._versions = contextlib.ExitStack()
        self._uncopied: list[tuple[Any, int]] = []  # Each has its version.
        with tensors.undisturbed():
            self.leaves = [t for t in reached if t.requires_grad and t.is_leaf]
            self._saved = _by_storage(reached, {*map(id, self.leaves + changed_by_training)})
            chosen = _within_the_ram(self._saved)
            transfers.synchronize({saved.card for saved in chosen if saved.card is not None})
            for saved in chosen:
                saved.copy = transfers.new_storage(saved.size, None)
                transfers.copy(saved.storage(), saved.copy, _go_on)
            self._note_versions()

    def _note_versions(self) -> None:
        """A graph that awaits its backward pass refuses tensors whose versions have changed."""
        for saved in self._saved:
            for tensor, *_ in saved.users:
                if tensor.is_inference():
                    continue
                if saved.copy is None:
                    self._uncopied.append((tensor, tensor._version))
                else:
                    preserving = torch.autograd._unsafe_preserve_version_counter(tensor)  # type: ignore[attr-defined]
                    self._versions.enter_context(preserving)

    def has_lost_a_value(self) -> bool:
        return any(tensor._version != version for tensor, version in self._uncopied)

    def put_back(self) -> None:
        with tensors.undisturbed(), self._versions:
            while self._saved:
                saved = self._saved.pop()
                if saved.copy is not None:
                    _put_back(saved)


def _by_storage(reached: list[Any], needed: set[int]) -> list[_Saved]:
    found: dict[int, _Saved] = {}
    for tensor in reached:
        storage = tensors.reader().dense_storage(tensor)
        if storage is None or tensor.is_nested or not _has_data(storage):
            continue
        saved = _Saved(weakref.ref(storage), storage.device.index, storage.nbytes())
        saved = found.setdefault(storage._cdata, saved)
        saved.users.append((tensor, layout_of(tensor), tensor.dtype))
        saved.is_needed |= id(tensor) in needed
    return list(found.values())


def _has_data(storage: Any) -> bool:
    """A wrapper subclass has its data in its attributes, and a parked tensor has none."""
    try:
        return storage.device.type in ("cpu", "cuda") and bool(storage.data_ptr())
    except RuntimeError:
        return False


def _within_the_ram(everything: list[_Saved]) -> list[_Saved]:
    chosen = [saved for saved in everything if saved.is_needed]
    needed = sum(saved.size for saved in chosen)
    try:
        placing.check_ram(needed)
    except GpumemError as error:
        reason = "fit_batch copies the weights and the optimizer's state, to undo its trials."
        raise GpumemError(f"{reason} {error}") from None
    largest = max([_SMALL, *(saved.size for saved in chosen)])
    spare = (host_memory.available().bytes - needed) / 2
    for saved in sorted(everything, key=lambda saved: saved.size):
        if not saved.is_needed and saved.size <= min(largest, spare):
            chosen.append(saved)
            spare -= saved.size
    return chosen


def _put_back(saved: _Saved) -> None:
    storage = saved.storage()
    if storage is None or storage.nbytes() != saved.size:
        storage = transfers.new_storage(saved.size, saved.card)
    # RAM may be a read-only map of a file, so it is written only where it has changed.
    if storage.is_cuda or not transfers.as_bytes(storage).equal(transfers.as_bytes(saved.copy)):
        transfers.copy(saved.copy, storage, _go_on)
    for tensor, layout, dtype in saved.users:
        was_replaced = tensor.untyped_storage()._cdata != storage._cdata
        if was_replaced and tensor.dtype == dtype:
            rebinding.rebind([tensor], storage, [layout])


def _go_on(_: int) -> None:
    """These copies show no progress."""
