"""`restore`: read kept variables into the namespace. Only `replace` lets it overwrite any."""

import contextlib
import importlib
import os
import zipfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import GpumemError
from ..holders.clock import Progress
from ..holders.roots import RootProvider
from ..interpreter.objects import MISSING
from ..machine import folders
from ..move import placing
from ..move.progress import Meter
from ..move.transaction import Transaction
from ..pytorch import runtime
from ..results.actions import Restored, Skipped
from ..results.fixes import Wording
from ..units import listed
from . import (
    archive,
    cell_code,
    files,
    gpu_numbers,
    import_path,
    logging_settings,
    module_restore,
    process_state,
    restore_remarks,
    torch_settings,
    trust,
    waiting,
)
from .archive import Index, ModuleValue, Variable
from .environment import Environment
from .files import Identity
from .reader import Earlier, Reader
from .restore_room import CardRoom
from .selection import select

_EXISTS = "a variable of that name exists"
_CHANGED_HERE = "it has been changed in this kernel too"

_earlier: dict[Path, Earlier] = {}


class Request(NamedTuple):
    """What the user asked for, and where."""

    roots: RootProvider
    identity: Identity
    wording: Wording
    dry_run: bool
    replace: bool


def restore(
    given: str | os.PathLike[str] | None, request: Request, progress: Progress | None
) -> Restored:
    path = _newest(request) if given is None else Path(given).expanduser().absolute()
    try:
        with trust.open_trusted(path) as file:
            restoration = _Restoration(path, *archive.open_to_read(file, path), request)
            return restoration.forecast() if request.dry_run else restoration.run(progress)
    except OSError as error:
        raise GpumemError(f"Cannot read {path}: {error.strerror or error}.") from None


def _newest(request: Request) -> Path:
    if ours := files.of(request.identity):
        return ours[0].path
    whose = "notebook" if request.identity.notebook else "kernel or folder"
    message = f"No variables of this {whose} are kept in {folders.own()}."
    if any(file.is_waiting for file in files.everyones()):
        message += (
            f" {request.wording.mention('restore', '--list')} shows those of other notebooks."
        )
    raise GpumemError(message)


class _Restoration:
    """An interrupt undoes it, up to the moment when all has been read."""

    def __init__(self, path: Path, file: zipfile.ZipFile, index: Index, request: Request) -> None:
        self._path, self._file, self._index, self._request = path, file, index, request
        self._namespace = request.roots.namespace
        self._earlier = Earlier() if request.replace else _earlier.get(path, Earlier())
        self._selection = select(index, request.roots, self._earlier, request.replace)
        self._previous: dict[str, object] = {}  # for each that is set: what was there, or MISSING
        self._module_values: dict[ModuleValue, Any] = {}
        self._new_numbers: dict[int, int] = {}  # of GPUs
        self._parts_read: set[int] = set()
        self._failed: dict[str, str] = {}
        self._notes: list[str] = []

    def forecast(self) -> Restored:
        """It runs none of the file's code and does not start CUDA, so it cannot foresee all."""
        if runtime.started():
            self._get_room(self._earlier.storages)
        return self._result()

    def run(self, progress: Progress | None) -> Restored:
        meter = Meter("Restoring", self._path.stat().st_size, progress)
        reader = Reader(self._file, self._index.storages, self._request.roots, meter.advance)
        with Transaction("restore", progress) as transaction:
            transaction.undo.callback(self._undo, reader)
            with logging_settings.appending_to_logs():
                state = self._read(reader, transaction.undo)
            transaction.commit()
            return transaction.finish(self._finish(reader, state))

    def _read(self, reader: Reader, undo: contextlib.ExitStack) -> dict[str, Any]:
        """Returns the state of the process, if that is to be set."""
        state = {}
        has_only_skips = self._selection.in_the_way and not self._selection.wanted
        if not self._earlier.names and not has_only_skips:
            state = self._read_the_state(reader, undo)
        import_path.add_folders(self._index.import_path)
        for name in self._index.submodules if self._selection.wanted else ():
            with contextlib.suppress(Exception):  # Its first use will say what is wrong.
                importlib.import_module(name)
        gpu_numbers.start_cuda(self._index)
        reader.go_on_from(self._earlier, self._selection.present)
        reader.on_cards = self._get_room(reader.storages)
        reader.renumber(self._new_numbers)
        for name, reason in reader.read_all(self._selection.wanted, self._bind).items():
            self._failed[name] = f"{reason}{restore_remarks.other_versions(self._index)}"
        module_restore.import_modules(list(self._module_values))
        if state.get("torch_settings"):
            with contextlib.suppress(ImportError):
                importlib.import_module("torch")
        return state

    def _read_the_state(self, reader: Reader, undo: contextlib.ExitStack) -> dict[str, Any]:
        """The environment comes before the variables, since libraries read it as they load."""
        try:
            state = reader.process_state()
        except GpumemError as error:
            self._notes.append(f"The settings and random generators were not restored: {error}.")
            state = {}
        environment = Environment(self._request.replace, undo)
        environment.set_variables(state.get("environment", {}), self._index)
        environment.enter_folder(self._index.folder, self._request.identity.folder)
        self._notes += environment.notes
        return state

    def _get_room(self, existing: Container[int]) -> dict[int, Any]:
        self._new_numbers = gpu_numbers.new_numbers(self._index)
        records = gpu_numbers.renumbered(self._index.storages, self._new_numbers)
        cards = CardRoom(records, self._selection.wanted, existing)
        placing.check_ram(
            sum(record.bytes for record in cards.needed().values() if record.card is None)
        )
        cards.take(self._request.dry_run)
        self._selection.wanted, self._failed = cards.wanted, cards.left_out
        resume = self._request.wording.mention("resume")
        for shortage in cards.shortages:
            self._notes.append(f"{shortage} So what was parked is on the CPU, until {resume}.")
        return cards.storages

    def _bind(self, variable: Variable, value: Any) -> None:
        if isinstance(variable, ModuleValue):
            self._module_values[variable] = value
        else:
            self._previous[variable.name] = self._namespace.get(variable.name, MISSING)
            self._namespace[variable.name] = value

    def _undo(self, reader: Reader) -> None:
        for name, previous in self._previous.items():
            self._namespace.pop(name, None)
            if previous is not MISSING:
                self._namespace[name] = previous
        self._module_values.clear()
        reader.let_go()
        placing.give_back()

    def _finish(self, reader: Reader, state: dict[str, Any]) -> Restored:
        self._put_back_module_values()
        process_state.register_models()
        if state:
            process_state.apply(state, self._new_numbers)
            if changed := torch_settings.apply(state.get("torch_settings", {})):
                self._notes.append(f"Also restored, in PyTorch's settings: {listed(changed, 6)}.")
        self._earlier.names.update(variable.name for variable in self._restored())
        _earlier[self._path] = self._earlier
        cell_code.carry_over(self._index)
        self._parts_read = reader.used_parts
        if not self._selection.in_the_way and not self._failed:
            files.mark_restored(self._path)
        else:  # This is only for a second try: PyTorch cannot swap a weakly referenced tensor.
            reader.note_in(self._earlier)
        reader.let_go()
        self._previous.clear()
        if self._failed or self._request.replace:
            placing.give_back()
        return self._result()

    def _put_back_module_values(self) -> None:
        for value, kept in self._module_values.items():
            if reason := module_restore.put_back(value, kept):
                self._failed[value.name] = reason
        for value in self._index.module_values:
            # A library's own state is no reason for the file to go on waiting.
            if not value.is_users and value.name in self._failed:
                del self._failed[value.name]
                self._notes.append(f"`{value.name}` is as a fresh import has it.")

    def _result(self) -> Restored:
        restored = self._restored()
        variables = [variable for variable in restored if not isinstance(variable, ModuleValue)]
        variables.sort(key=lambda variable: bool(variable.imported))  # The user's own come first.
        skipped = {}
        for variable in self._selection.in_the_way:
            skipped[variable.name] = _CHANGED_HERE if isinstance(variable, ModuleValue) else _EXISTS
        skipped |= self._failed
        identity = self._request.identity
        others = waiting.for_this_notebook(lambda: identity, but_not=self._path)
        newest = [file.path for file in files.of(identity)[:1]]
        return Restored(
            str(self._path),
            self._request.dry_run,
            restored=tuple(variable.name for variable in variables),
            skipped=tuple(Skipped(name, reason.strip()) for name, reason in skipped.items()),
            waiting=others.files,
            _bytes=self._path.stat().st_size,
            _notes=(*self._notes, *self._remarks(restored)),
            _not_kept=tuple(self._index.not_kept),
            _needs_replace=bool(self._selection.in_the_way),
            _is_the_newest=self._path in newest,
        )

    def _restored(self) -> list[Variable]:
        return [
            variable for variable in self._selection.wanted if variable.name not in self._failed
        ]

    def _remarks(self, restored: list[Variable]) -> Iterator[str]:
        replace = self._request.wording.mention("restore", "--replace", self._path)
        yield from gpu_numbers.remarks(self._index, self._new_numbers)
        yield from restore_remarks.on_modules(restored)
        yield from restore_remarks.on_skipped_ties(restored, self._selection.in_the_way)
        yield from restore_remarks.on_copies(self._selection.present, self._parts_read, replace)
        yield from restore_remarks.on_losses(self._index, restored, self._namespace)
