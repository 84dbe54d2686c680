"""Decide what a restore reads, given the variables that exist and the GPUs that have room."""

import contextlib
import importlib
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..errors import GpumemError
from ..holders.roots import RootProvider
from ..interpreter.objects import MISSING
from ..move import placing
from ..pytorch import allocator, runtime
from ..pytorch.card_names import card_name
from ..spilling import support
from . import messages
from .pickling import raw_data
from .pickling.archive import Index, ModuleValue, Storage, Variable
from .pickling.fingerprint import Fingerprinter
from .pickling.reader import EarlierRestores
from .pickling.values import Place, is_imported


@dataclass
class Selection:
    """A file's variables, by what a restore does with them. Modules' values count too."""

    wanted: list[Variable] = field(default_factory=list)
    restored_earlier: list[Variable] = field(default_factory=list)
    clashing: list[Variable] = field(default_factory=list)  # This kernel has its own of these.


def select(index: Index, roots: RootProvider, earlier: EarlierRestores, replace: bool) -> Selection:
    selection = Selection()
    existing = set(roots.variable_names())
    for variable in index.variables:
        if variable.name not in existing:
            selection.wanted.append(variable)
        elif is_imported(roots.namespace[variable.name], variable.imported):
            continue
        elif replace:
            selection.wanted.append(variable)
        elif variable.name in earlier.names:
            selection.restored_earlier.append(variable)
        else:
            selection.clashing.append(variable)

    module_values = [value for value in index.module_values if value.name not in earlier.names]
    changed_here = _changed_here(module_values, roots)
    for value in module_values:
        if replace or value not in changed_here:
            selection.wanted.append(value)
        elif value.is_users:  # A library's state stays as this process has made it, unreported.
            selection.clashing.append(value)
    return selection


def _changed_here(module_values: list[ModuleValue], roots: RootProvider) -> list[ModuleValue]:
    """Return the values whose places now have something that is neither fresh nor what was kept."""
    imported = [value for value in module_values if value.module in sys.modules]
    if not imported:
        return []
    fingerprinter = Fingerprinter(roots, raw_data.checksum)
    changed = []
    for value in imported:
        present = Place(value.module, value.attribute).value()
        if present is not MISSING and fingerprinter.summary(present).digest not in value.replaces:
            changed.append(value)
    return changed


def start_cuda_if_needed(index: Index) -> None:
    """Start CUDA, without opening a context, so that the GPUs' UUIDs are known."""
    for record in index.storages:
        if record.card is not None or record.offloaded_from is not None:
            # If this fails, each variable that needs a GPU will report the error.
            with contextlib.suppress(ImportError, RuntimeError, AssertionError):
                importlib.import_module("torch").cuda.init()
            return


def new_gpu_numbers(index: Index) -> dict[int, int]:
    """Map the old number to the new one, for each GPU that this process numbers differently."""
    numbers_here = {device.uuid: number for number, device in enumerate(allocator.devices())}
    new_numbers = {}
    for old_number, uuid in enumerate(index.gpus):
        if uuid and uuid in numbers_here and numbers_here[uuid] != old_number:
            new_numbers[old_number] = numbers_here[uuid]
    return new_numbers


def notes_on_gpus(index: Index, new_numbers: dict[int, int]) -> list[str]:
    uuids_here = [device.uuid for device in allocator.devices()]
    used_gpus = {record.card for record in index.storages if record.card is not None}
    notes = []
    for gpu in sorted(used_gpus):
        are_both_known = gpu < len(index.gpus) and gpu < len(uuids_here)
        if gpu in new_numbers:
            notes.append(messages.gpu_was_renumbered(gpu, new_numbers[gpu]))
        elif are_both_known and index.gpus[gpu] != uuids_here[gpu]:
            notes.append(messages.gpu_is_another(gpu))
    return notes


class Room:
    """Takes the room for the wanted variables, as far as `placing` finds any.

    A GPU that is missing or full costs only the variables that have a tensor on it.
    """

    def __init__(
        self,
        records: list[Storage],
        new_gpu_numbers: dict[int, int],
        wanted: list[Variable],
        existing: Container[int],
    ) -> None:
        """`existing` has the numbers of the storages that an earlier restore has made."""
        self._existing = existing
        self.records = [_renumbered(record, new_gpu_numbers) for record in records]
        self.wanted = wanted
        self.left_out: dict[str, str] = {}  # Each of these variables has its reason.
        self.empty_storages: dict[int, Any] = {}
        self.shortages: list[str] = []  # Each explains why parked tensors stay in CPU RAM.

    def take(self, dry_run: bool) -> None:
        placing.check_ram(sum(self.records[number].bytes for number in self._needed_on(None)))
        gpus = {record.card for record in self.records if record.card is not None}
        for gpu in sorted(gpus):
            numbers = self._needed_on(gpu)
            if not numbers:
                continue
            try:
                self._take_on(gpu, numbers, dry_run)
            except placing.NoRoom as error:
                can_spill = support.why_not() is None
                self._leave_out(numbers, messages.no_room_to_restore(error, can_spill))
            except GpumemError as error:
                self._leave_out(numbers, str(error))
            except (ImportError, RuntimeError, AssertionError) as error:
                reason = messages.gpu_cannot_be_used(card_name(gpu), error)
                if runtime.started():
                    reason += f" {placing.who_has(gpu)}"
                self._leave_out(numbers, reason)

    def _needed_on(self, gpu: int | None) -> set[int]:
        """Return the numbers of the storages to make on this GPU, or in CPU RAM for None."""
        numbers = set()
        for variable in self.wanted:
            for number in variable.storages:
                if self.records[number].card == gpu and number not in self._existing:
                    numbers.add(number)
        return numbers

    def _take_on(self, gpu: int, numbers: set[int], dry_run: bool) -> None:
        visible_gpus = importlib.import_module("torch").cuda.device_count()
        if gpu >= visible_gpus:
            raise GpumemError(messages.gpu_is_missing(gpu, visible_gpus))
        try:
            self._allocate(gpu, sorted(numbers), dry_run)
        except placing.NoRoom as error:
            # What was parked may never have fitted beside the rest, so it can wait in CPU RAM.
            not_parked = [number for number in numbers if not self.records[number].was_parked]
            self._allocate(gpu, sorted(not_parked), dry_run)
            self.shortages.append(str(error))

    def _allocate(self, gpu: int, numbers: list[int], dry_run: bool) -> None:
        requests = [(gpu, self.records[number].bytes) for number in numbers]
        placing.check(requests)
        if not dry_run:
            self.empty_storages.update(zip(numbers, placing.allocate(requests), strict=True))

    def _leave_out(self, numbers: set[int], reason: str) -> None:
        for variable in self.wanted:
            if not numbers.isdisjoint(variable.storages):
                self.left_out[variable.name] = reason
        self.wanted = [variable for variable in self.wanted if variable.name not in self.left_out]


def _renumbered(record: Storage, new_numbers: dict[int, int]) -> Storage:
    if record.card is not None and record.card in new_numbers:
        record = msgspec.structs.replace(record, card=new_numbers[record.card])
    if record.offloaded_from is not None and record.offloaded_from in new_numbers:
        record = msgspec.structs.replace(record, offloaded_from=new_numbers[record.offloaded_from])
    return record
