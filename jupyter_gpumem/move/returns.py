"""Bring moved bytes back to their GPUs. Call these functions inside `tensors.undisturbed()`."""

from dataclasses import dataclass, field
from typing import Any

from ..machine.spill_file import Extent
from ..pytorch import guards, moved, tensors, transfers
from ..pytorch.moved import Moved
from . import placing, rebinding
from .progress import Meter


@dataclass
class Return:
    """One storage on its way back."""

    storage: Any
    entry: Moved
    tensors: list[Any] = field(default_factory=list)  # These get a new storage in its place.


def room_for(returns: list[Return]) -> list[placing.Request]:
    return [(trip.entry.card, trip.entry.bytes) for trip in returns]


def bring_back(returns: list[Return], meter: Meter) -> dict[int, int | None]:
    """Allocate and fill all the new blocks, and only then change the tensors.

    Return the number of the cell that first made each parked block, by the block's new address.
    """
    blocks = placing.allocate(room_for(returns))
    for trip, block in zip(returns, blocks, strict=True):
        _fill(block, trip, meter)
    gradients = _copy_new_gradients(returns)
    transfers.synchronize({trip.entry.card for trip in returns})

    origins = {}
    for trip, block in zip(returns, blocks, strict=True):
        if trip.entry.is_parked:
            origins[block.data_ptr()] = trip.entry.origin
        if trip.entry.keeps_its_storage:
            guards.put_data(trip.storage, block)
        else:
            rebinding.rebind(trip.tensors, block)
        moved.remove(trip.storage._cdata)
    for tensor, gradient in gradients:
        tensor.grad = gradient
    if not moved.has_parked():
        guards.allow_optimizers()
    return origins


def _fill(block: Any, trip: Return, meter: Meter) -> None:
    if not trip.entry.is_parked:
        transfers.copy(trip.storage, block, meter.advance)
    elif isinstance(trip.entry.copy, Extent):
        transfers.read(trip.entry.copy.open(), block, meter.advance)
    else:
        transfers.copy(trip.entry.copy, block, meter.advance)


def _copy_new_gradients(returns: list[Return]) -> list[tuple[Any, Any]]:
    """Pair each tensor that got a gradient on the CPU with a copy of that gradient on its GPU."""
    returning: set[int] = set()
    for trip in returns:
        returning.update(map(id, trip.tensors))
    pairs = []
    for trip in returns:
        for tensor in trip.tensors:
            gradient = tensors.reader().grad(tensor)
            if gradient is None or gradient.is_cuda or id(gradient) in returning:
                continue
            pairs.append((tensor, gradient.detach().to(f"cuda:{trip.entry.card}")))
    return pairs
