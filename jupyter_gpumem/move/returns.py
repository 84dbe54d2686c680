"""Bring moved bytes back to their GPUs. Use it inside `undisturbed()`."""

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


def bring_back(returns: list[Return], meter: Meter) -> dict[int, int | None]:
    """Get and fill all the new blocks, and only then change the tensors.

    Returns the cells that the parked blocks came from, by the new blocks' addresses.
    """
    blocks = placing.allocate([(back.entry.card, back.entry.bytes) for back in returns])
    for back, block in zip(returns, blocks, strict=True):
        _fill(block, back, meter)
    gradients = _copy_new_gradients(returns)
    transfers.synchronize({back.entry.card for back in returns})

    cells = {}
    for back, block in zip(returns, blocks, strict=True):
        if back.entry.is_parked:
            cells[block.data_ptr()] = back.entry.origin
        if back.entry.keeps_its_storage:
            guards.put_data(back.storage, block)
        else:
            rebinding.rebind(back.tensors, block)
        moved.remove(back.storage._cdata)
    for tensor, gradient in gradients:
        tensor.grad = gradient
    if not moved.parked():
        guards.allow_optimizers()
    return cells


def _fill(block: Any, back: Return, meter: Meter) -> None:
    source = back.entry.copy if back.entry.is_parked else back.storage
    if isinstance(source, Extent):
        transfers.read(source.open(), block, meter.advance)
    else:
        transfers.copy(source, block, meter.advance)


def _copy_new_gradients(returns: list[Return]) -> list[tuple[Any, Any]]:
    """Pair each tensor that got a gradient on the CPU with a copy of that on its GPU."""
    returning = {id(tensor) for back in returns for tensor in back.tensors}
    pairs = []
    for back in returns:
        for tensor in back.tensors:
            gradient = tensors.reader().grad(tensor)
            if gradient is not None and not gradient.is_cuda and id(gradient) not in returning:
                pairs.append((tensor, gradient.detach().to(f"cuda:{back.entry.card}")))
    return pairs
