"""`restore`: read kept variables into the namespace. It overwrites none without `replace`."""

import contextlib
import importlib
import os
import platform
import sys
import zipfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import GpumemError
from ..holders.clock import Progress
from ..holders.roots import RootProvider
from ..interpreter.objects import MISSING
from ..machine.torch_build import installed_build
from ..move import placing
from ..move.progress import Meter
from ..move.transaction import Transaction
from ..pytorch import runtime
from ..results.actions import Restored, Skipped
from ..results.fixes import Wording
from . import files, messages, restore_plan, waiting
from .files import Identity
from .pickling import archive
from .pickling.archive import Index, ModuleValue, Variable
from .pickling.reader import EarlierRestores, Reader
from .pickling.values import Place
from .state import cell_code, environment, modules, settings

_earlier_restores: dict[Path, EarlierRestores] = {}


class Request(NamedTuple):
    """What the user asked for, and in which notebook."""

    roots: RootProvider
    identity: Identity
    wording: Wording
    dry_run: bool
    replace: bool


def restore(
    given: str | os.PathLike[str] | None, request: Request, progress: Progress | None
) -> Restored:
    """Restore from the given file, or else from this notebook's newest."""
    path = _file_to_restore(given, request)
    try:
        with files.open_trusted(path) as file:
            members, index = archive.open_to_read(file, path)
            restoration = _Restoration(path, members, index, request)
            if request.dry_run:
                return restoration.forecast()
            return restoration.run(progress)
    except OSError as error:
        raise GpumemError(f"Cannot read {path}: {error.strerror or error}.") from None


def _file_to_restore(given: str | os.PathLike[str] | None, request: Request) -> Path:
    if given is not None:
        return Path(given).expanduser().absolute()
    own_files = files.of(request.identity)
    if own_files:
        return own_files[0].path
    is_a_notebook = bool(request.identity.notebook)
    are_others_waiting = any(file.is_waiting for file in files.everyones())
    raise GpumemError(messages.nothing_is_kept(is_a_notebook, are_others_waiting, request.wording))


class _Restoration:
    """One restore. Until everything has been read, an interrupt undoes it."""

    def __init__(self, path: Path, file: zipfile.ZipFile, index: Index, request: Request) -> None:
        self._path = path
        self._file = file
        self._index = index
        self._request = request
        self._namespace = request.roots.namespace
        self._earlier = EarlierRestores()
        if path in _earlier_restores and not request.replace:
            self._earlier = _earlier_restores[path]
        self._selection = restore_plan.select(index, request.roots, self._earlier, request.replace)
        self._previous_values: dict[str, object] = {}  # A variable that is new has MISSING here.
        self._module_values: dict[ModuleValue, Any] = {}
        self._new_gpu_numbers: dict[int, int] = {}
        self._parts_copied: set[int] = set()
        self._failed: dict[str, str] = {}  # Each of these variables has its reason.
        self._notes: list[str] = []

    def forecast(self) -> Restored:
        """Foresee what can be foreseen without running the file's code or starting CUDA."""
        if runtime.started():
            self._take_room(self._earlier.storages)
        return self._result()

    def run(self, progress: Progress | None) -> Restored:
        meter = Meter("Restoring", self._path.stat().st_size, progress)
        reader = Reader(self._file, self._index.storages, self._request.roots, meter.advance)
        with Transaction("restore", progress) as transaction:
            transaction.undo.callback(self._undo, reader)
            with settings.appending_to_logs():
                state = self._read_state(reader, transaction.undo)
                self._read_variables(reader)
                if state.get("torch_settings"):
                    with contextlib.suppress(ImportError):
                        importlib.import_module("torch")
            transaction.commit()
            return transaction.finish(self._finish(reader, state))

    def _read_state(self, reader: Reader, undo: contextlib.ExitStack) -> dict[str, Any]:
        """Return the process's kept state, or nothing if this restore must leave the state alone.

        The environment is set at once, because libraries read it as the variables import them.
        """
        skips_everything = self._selection.clashing and not self._selection.wanted
        if self._earlier.names or skips_everything:
            return {}
        try:
            state = reader.process_state()
        except GpumemError as error:
            self._notes.append(messages.settings_are_unreadable(error))
            state = {}
        replace = self._request.replace
        changes = state.get("environment", {})
        started_in = self._request.identity.folder
        self._notes += environment.restore_variables(changes, self._index, replace, undo)
        self._notes += environment.restore_working_folder(
            self._index.folder, started_in, replace, undo
        )
        return state

    def _read_variables(self, reader: Reader) -> None:
        environment.restore_import_folders(self._index.import_path)
        if self._selection.wanted:
            _try_to_import(self._index.submodules)
        restore_plan.start_cuda_if_needed(self._index)
        reader.share_with(self._earlier, self._selection.restored_earlier)
        room = self._take_room(reader.storages)
        reader.use_gpus(room.records, self._new_gpu_numbers, room.empty_storages)
        for name, reason in reader.read_all(self._selection.wanted, self._bind).items():
            self._failed[name] = reason + _note_on_versions(self._index)
        _try_to_import(value.module for value in self._module_values)

    def _take_room(self, existing: Container[int]) -> restore_plan.Room:
        self._new_gpu_numbers = restore_plan.new_gpu_numbers(self._index)
        wanted = self._selection.wanted
        room = restore_plan.Room(self._index.storages, self._new_gpu_numbers, wanted, existing)
        room.take(self._request.dry_run)
        self._selection.wanted = room.wanted
        self._failed.update(room.left_out)
        for shortage in room.shortages:
            self._notes.append(messages.parked_tensors_wait(shortage, self._request.wording))
        return room

    def _bind(self, variable: Variable, value: Any) -> None:
        if isinstance(variable, ModuleValue):  # A change to a module cannot be undone, so it waits.
            self._module_values[variable] = value
        else:
            self._previous_values[variable.name] = self._namespace.get(variable.name, MISSING)
            self._namespace[variable.name] = value

    def _undo(self, reader: Reader) -> None:
        for name, previous in self._previous_values.items():
            self._namespace.pop(name, None)
            if previous is not MISSING:
                self._namespace[name] = previous
        self._module_values.clear()
        reader.let_go()
        placing.give_back()

    def _finish(self, reader: Reader, state: dict[str, Any]) -> Restored:
        self._put_back_module_values()
        settings.register_transformers_models()
        if state:
            changed_settings = settings.restore(state, self._new_gpu_numbers)
            if changed_settings:
                self._notes.append(messages.torch_settings_were_restored(changed_settings))
        self._earlier.names.update(variable.name for variable in self._restored())
        _earlier_restores[self._path] = self._earlier
        cell_code.carry_over(self._index)
        self._parts_copied = reader.parts_with_mutable_items
        if self._selection.clashing or self._failed:
            # This is done only if a second restore is likely, because it takes weak references,
            # and PyTorch cannot swap a tensor that has one.
            reader.record_in(self._earlier)
        else:
            files.mark_restored(self._path)
        reader.let_go()
        self._previous_values.clear()
        if self._failed or self._request.replace:
            placing.give_back()
        return self._result()

    def _put_back_module_values(self) -> None:
        for value, kept in self._module_values.items():
            if value.module not in sys.modules:
                self._failed[value.name] = "its module cannot be imported"
                continue
            try:
                modules.put_back(Place(value.module, value.attribute), kept, value.refills)
            except (AttributeError, TypeError) as error:
                self._failed[value.name] = f"its module has changed ({error})"
        for value in self._index.module_values:
            # A library's own state is no reason for the file to go on waiting.
            if not value.is_users and value.name in self._failed:
                del self._failed[value.name]
                self._notes.append(messages.library_value_is_fresh(value.name))

    def _restored(self) -> list[Variable]:
        wanted = self._selection.wanted
        return [variable for variable in wanted if variable.name not in self._failed]

    def _result(self) -> Restored:
        restored = self._restored()
        variables = [variable for variable in restored if not isinstance(variable, ModuleValue)]
        identity = self._request.identity
        own_files = files.of(identity)
        return Restored(
            str(self._path),
            self._request.dry_run,
            restored=archive.names_with_imports_last(variables),
            skipped=self._skipped(),
            waiting=waiting.for_this_notebook(lambda: identity, but_not=self._path).files,
            _bytes=self._path.stat().st_size,
            _notes=(*self._notes, *self._notes_on(restored)),
            _not_kept=tuple(self._index.not_kept),
            _needs_replace=bool(self._selection.clashing),
            _is_the_newest=bool(own_files) and own_files[0].path == self._path,
        )

    def _skipped(self) -> tuple[Skipped, ...]:
        skipped = []
        for variable in self._selection.clashing:
            if isinstance(variable, ModuleValue):
                skipped.append(Skipped(variable.name, "it has been changed in this kernel too"))
            else:
                skipped.append(Skipped(variable.name, "a variable of that name already exists"))
        for name, reason in self._failed.items():
            skipped.append(Skipped(name, reason))
        return tuple(skipped)

    def _notes_on(self, restored: list[Variable]) -> Iterator[str]:
        """Say what the user must know, beyond which variables came back."""
        yield from restore_plan.notes_on_gpus(self._index, self._new_gpu_numbers)
        in_users_modules = []
        for variable in restored:
            if isinstance(variable, ModuleValue) and variable.is_users:
                in_users_modules.append(variable.name)
        if in_users_modules:
            yield messages.module_values_were_restored(in_users_modules)
        yield from self._notes_on_broken_ties(restored)
        yield from self._notes_on_losses(restored)

    def _notes_on_broken_ties(self, restored: list[Variable]) -> Iterator[str]:
        skipped_storages: set[int] = set()
        for variable in self._selection.clashing:
            skipped_storages.update(variable.storages)
        tied_to_skipped = []
        for variable in restored:
            if not skipped_storages.isdisjoint(variable.storages):
                tied_to_skipped.append(variable.name)
        if tied_to_skipped:
            yield messages.tied_to_skipped_variables(tied_to_skipped)

        no_longer_shared = []
        for variable in self._selection.restored_earlier:
            if not self._parts_copied.isdisjoint(variable.parts):
                no_longer_shared.append(variable.name)
        if no_longer_shared:
            yield messages.no_longer_shared(no_longer_shared, self._path, self._request.wording)

    def _notes_on_losses(self, restored: list[Variable]) -> Iterator[str]:
        restored_names = {variable.name for variable in restored}
        unchecked = []
        missing = []
        for name in self._index.lost:
            if name in restored_names:
                unchecked.append(name)
            elif name not in self._namespace:
                missing.append(name)
        if unchecked:
            yield messages.were_not_checked(unchecked)
        if missing:
            yield messages.were_not_kept(missing)


def _try_to_import(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):  # The module's first use will say what is wrong.
            importlib.import_module(name)


def _note_on_versions(index: Index) -> str:
    """Return an ending for the reason why a variable did not load, if a minor version differs."""
    build = installed_build()
    torch_version = build.version if build else "none"
    changes = []
    if _minor_version(index.python) != _minor_version(platform.python_version()):
        changes.append(f"Python {index.python}, and this is {platform.python_version()}")
    if index.torch and _minor_version(index.torch) != _minor_version(torch_version):
        changes.append(f"PyTorch {index.torch}, and this is {torch_version}")
    if not changes:
        return ""
    return f" (it was kept with {'; '.join(changes)})"


def _minor_version(version: str) -> list[str]:
    return version.split(".")[:2]
