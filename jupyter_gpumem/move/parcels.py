"""Copy bytes off a GPU, and leave their tensors parked or on the CPU.

Call these functions inside `tensors.undisturbed()`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..machine.spill_file import Extent, SpillFile
from ..pytorch import guards, layouts, moved, transfers
from ..pytorch.layouts import Layout
from ..pytorch.moved import Moved
from ..pytorch.transfers import Advance
from . import rebinding


@dataclass(eq=False)
class Parcel:
    """Bytes of one storage that move together, and the tensors that follow them."""

    storage: Any  # This is the storage that the tensors use at present.
    entry: Moved
    tensors: list[Any]  # This is empty if the storage stays and only its data is swapped out.
    window: Layout | None = None  # Only these bytes move. With None, the whole storage does.
    layouts: Sequence[Layout] = ()  # The tensors have these layouts in a copy of the window.
    source: Any = field(default=None, repr=False)  # The bytes are read from this.
    copy: Any = field(default=None, repr=False)  # This is a storage in RAM, or a file's extent.

    @classmethod
    def whole(cls, storage: Any, entry: Moved, tensors: list[Any]) -> "Parcel":
        return cls(storage, entry, tensors, source=storage)

    @classmethod
    def shown_by(cls, tensors: list[Any], entry: Moved, is_last_use: bool) -> "Parcel":
        """Take only the bytes that the tensors show. `is_last_use` says that their storage goes."""
        storage = tensors[0].untyped_storage()
        window, new_layouts = layouts.cut_out(list(map(layouts.layout_of, tensors)))
        parcel = cls(storage, entry, tensors, window, new_layouts, source=storage)
        parked = moved.entry_of(storage)
        if parked:
            parcel.source = parked.copy
            # A parked copy that nothing else needs can become the tensors' storage as it is.
            is_in_ram = not isinstance(parked.copy, Extent)
            if is_in_ram and is_last_use and parcel.is_all_of(parked.bytes):
                parcel.copy = parked.copy
        return parcel

    def is_all_of(self, size: int) -> bool:
        if self.window is None:
            return True
        return self.window.visible == size and self.window.is_dense

    def guard(self, message: str) -> None:
        """Make every use of the tensors raise this error before it reaches the GPU."""
        if not self.tensors:
            self.source = guards.take_data(self.storage, message)
            return
        self.storage = guards.without_data(self.storage.device, self.entry.bytes)
        rebinding.rebind(self.tensors, self.storage, self.layouts, guard=message)

    def unguard(self) -> None:
        """Undo as much of `guard` as has happened. The parcel must be a whole storage."""
        if self.source is self.storage:
            return
        if self.tensors:
            rebinding.rebind(self.tensors, self.source)
        else:
            guards.put_data(self.storage, self.source)

    def leave_parked(self) -> None:
        self.entry.copy = self.copy
        self.entry.keeps_its_storage = not self.tensors
        moved.add(self.storage, self.entry)
        self.source = None
        self.copy = None

    def leave_on_the_cpu(self) -> None:
        rebinding.rebind(self.tensors, self.copy, self.layouts)
        self.entry.tensors = frozenset(tensor._cdata for tensor in self.tensors)
        moved.add(self.copy, self.entry)
        self.storage = None
        self.source = None
        self.copy = None


def bytes_to_copy(parcels: list[Parcel]) -> int:
    return sum(parcel.entry.bytes for parcel in parcels if parcel.copy is None)


def copy_out(parcels: list[Parcel], advance: Advance, folder: Path | None = None) -> None:
    """Give each parcel its copy, in a file in this folder or else in CPU RAM."""
    transfers.synchronize({parcel.entry.card for parcel in parcels})
    if folder is not None:
        _write_out(parcels, advance, SpillFile(folder))
        return
    for parcel in parcels:
        if parcel.copy is None:
            parcel.copy = _copy_in_ram(parcel, advance)


def _copy_in_ram(parcel: Parcel, advance: Advance) -> Any:
    source = parcel.source
    if isinstance(source, Extent):
        source = transfers.new_storage(parcel.storage.nbytes(), None)
        transfers.read(parcel.source.open(), source, advance)
        if parcel.is_all_of(source.nbytes()):
            return source
    copy = transfers.new_storage(parcel.entry.bytes, None)
    transfers.copy(source, copy, advance, parcel.window)
    return copy


def _write_out(parcels: list[Parcel], advance: Advance, spill: SpillFile) -> None:
    for parcel in parcels:
        parcel.copy = spill.new_extent(parcel.entry.bytes)
        transfers.write(parcel.source, spill.file, advance)
    spill.sync()
