"""Sort the variables into those that are kept and those that are lost, and write the file."""

import itertools
import linecache
import os
import pickle
import platform
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec

from ..holders.roots import RootProvider
from ..interpreter.libraries import is_users_module
from ..machine.mask import ORDER
from ..pytorch import allocator, runtime
from ..pytorch.transfers import Advance
from . import (
    archive,
    arrays,
    cell_code,
    data,
    environment,
    handles,
    import_path,
    logging_settings,
    not_kept,
    process_state,
    torch_settings,
)
from .archive import ModuleValue, Variable
from .fingerprint import Fingerprinter, difference
from .losses import Kind, Loss, of_handle
from .lost_variables import LostVariables
from .module_places import Place
from .module_state import ModuleState
from .pickler import Surroundings, ids_of_the_process
from .proof.prover import Prover
from .reducers import has_identity
from .writer import Writer

_NO_CHECKSUM = -1  # No data has it.


class Keeper:
    """Call `plan`. Then call `forecast`, or else `write` and `finish`."""

    def __init__(self, roots: RootProvider, cells: Sequence[str], advance: Advance) -> None:
        script = roots.namespace.get("__file__")
        if not cells and isinstance(script, str):
            cells = ["".join(linecache.getlines(script))]
        self._roots, self._cells, self._advance = roots, cells, advance
        self._values: dict[str, Any] = {}
        for name in roots.variable_names():
            if not cell_code.is_a_tools_name(name, cells):
                self._values[name] = roots.namespace[name]
        self._code = cell_code.CellCode(cells, self._values)
        self._modules = ModuleState(self._code)
        self._surroundings = self._survey()
        self._writer = self._new_writer()
        self._members = data.DataMembers()
        self._part_numbers = itertools.count()
        self._written: list[Variable] = []
        self._settings: dict[str, Any] = {}
        self._rescued_size = 0
        self.lost = LostVariables()
        self.harmful_imports: dict[str, str] = {}  # of the user's modules

    @property
    def modules_to_import(self) -> list[str]:
        modules = ["torch"] if runtime.loaded() else []
        modules += self._modules.users_modules
        modules += [origin[0] for origin in self._code.origins.values()]
        return list(dict.fromkeys([*modules, *self._code.submodules]))

    @property
    def size(self) -> int:
        return self._writer.bytes + self._rescued_size

    @property
    def least_size(self) -> int:
        return self._writer.least_bytes

    @property
    def kept_names(self) -> list[str]:
        names = [name for name in self._values if name not in self.lost]
        return [*names, *self.lost.stand_ins]

    @property
    def with_graphs(self) -> list[str]:
        return [name for name in self._writer.with_graphs if name not in self.lost]

    @property
    def not_kept(self) -> list[str]:
        failed = self.lost.of_kind(Kind.SETTING)
        return not_kept.names(self._code, self._modules, failed, self._values)

    def plan(self, prover: Prover | None) -> None:
        """A trial run. Without a prover, every module is taken to be as a fresh import is."""
        self._try(self._values)
        if prover is not None:
            self._compare_modules(prover)
        for name, loss in self._writer.lost.items():
            self._lose(name, loss, may_be_a_handle=True)

    def forecast(self) -> None:
        self._rescued_size = self.lost.rescue(self._new_writer, self._values).bytes

    def write(self, file: IO[bytes], path: Path, prover: Prover, advance: Advance) -> None:
        """`path` is where the open file is."""
        for name, loss in self._write_and_prove(self._writer, file, path, prover, advance).items():
            self._lose(name, loss, may_be_a_handle=False)  # What can be pickled has data.
        fresh = prover.fresh_settings()
        self._settings = {
            "torch_settings": torch_settings.changed_from(fresh.get("torch", {}), self._cells),
            "logging": logging_settings.changed_from(fresh.get("logging", {})),
        }
        rescued = self.lost.rescue(self._new_writer, self._values)
        if rescued.values:
            for stand_in in self._write_and_prove(rescued, file, path, prover, advance):
                del self.lost.stand_ins[stand_in]
        harms = prover.harmful_imports()
        self.harmful_imports = {name: harms[name] for name in harms if is_users_module(name)}

    def finish(self, file: IO[bytes], notebook: str | None) -> None:
        """Only what the index lists can be restored."""
        state = process_state.read(bool(self._surroundings.sticky_error))
        state |= {"environment": environment.to_keep(self._cells), **self._settings}
        with zipfile.ZipFile(file, "a") as members:
            members.writestr(archive.PROCESS_STATE, pickle.dumps(state, archive.PROTOCOL))
            archive.write_index(members, self._index(notebook))

    def _survey(self) -> Surroundings:
        ids = ids_of_the_process(self._roots)
        for name, origin in self._code.origins.items():
            value = self._values[name]
            if has_identity(value) and id(value) not in self._modules.owned:
                ids.setdefault(id(value), ("import", *origin))
        return Surroundings(
            ids,
            owned=self._modules.owned,
            array_views=arrays.shared_views(self._values.values()),
            assigned_attributes=self._code.assigned_attributes,
            sticky_error=allocator.sticky_error(wait=True),
        )

    def _try(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name not in self._writer.values and name not in self._writer.lost:
                self._writer.try_variable(name, value)

    def _compare_modules(self, prover: Prover) -> None:
        """What is kept of a module may lead to more of the modules' objects, so this repeats."""
        modules = self._modules
        while True:
            places = modules.not_yet_compared([*modules.users_places, *self._writer.places])
            fingerprinter = self._fingerprinter(self._checksum, places=())
            modules.compare(places, prover.fresh_values(places), fingerprinter)
            shares_more = modules.keep_what_is_shared(self._writer.has_reached)
            if not places and not shares_more:
                return
            if not self._writer.places <= set(modules.owned.values()):  # Those are pickled now.
                self._writer = self._new_writer()
                self._try(self._values)
            self._try({name: change.value for name, change in modules.changes.items()})

    def _write_and_prove(
        self, writer: Writer, file: IO[bytes], path: Path, prover: Prover, advance: Advance
    ) -> dict[str, Loss]:
        def checksum(source: Any) -> int:
            is_on_a_gpu = getattr(source, "is_cuda", False)
            if is_on_a_gpu and not writer.has_reached(data.key_of(source)):
                return _NO_CHECKSUM  # At most a copy of it is written, which may be on the CPU.
            return self._checksum(source)

        fingerprinter = self._fingerprinter(checksum, writer.places)
        before = {name: fingerprinter.fingerprint(value) for name, value in writer.values.items()}
        with zipfile.ZipFile(file, "a") as members:
            written = writer.write(members, self._part_numbers, self._members, advance)
        file.flush()
        entries = [self._entry(variable) for variable in written]
        self._written += entries
        outcomes = prover.load(path, self._members.records, entries, list(writer.places))
        losses = {}
        fingerprinter = self._fingerprinter(checksum, writer.places)
        for name, outcome in outcomes.items():
            if isinstance(outcome, Loss):
                losses[name] = outcome
            elif outcome == before[name]:
                continue
            elif fingerprinter.fingerprint(writer.values[name]) != before[name]:
                losses[name] = Loss("another thread is changing it", Kind.UNCHECKED)
            else:
                losses[name] = Loss(f"it would come back {difference(before[name], outcome)}")
        return losses

    def _entry(self, variable: Variable) -> Variable:
        """The variable as the index has it."""
        if change := self._modules.changes.get(variable.name):
            return ModuleValue(
                **msgspec.structs.asdict(variable),
                module=change.place.module,
                attribute=change.place.name,
                refills=change.refills,
                replaces=change.replaces,
                is_users=is_users_module(change.place.module),
            )
        value = self._values.get(variable.name)
        origin = self._code.origins.get(variable.name, ())
        if id(value) in self._modules.owned:
            origin = tuple(self._modules.owned[id(value)])
        elif id(value) in self._modules.copied:
            origin = ()
        return msgspec.structs.replace(variable, imported=origin)

    def _fingerprinter(
        self, checksum: Callable[[Any], int], places: Iterable[Place]
    ) -> Fingerprinter:
        return Fingerprinter(self._roots, checksum, places, self._surroundings.sticky_error)

    def _checksum(self, source: Any) -> int:
        try:
            return data.checksum(source, lambda piece: self._advance(len(piece)))
        except RuntimeError:  # It is on a GPU whose context is dead.
            return _NO_CHECKSUM

    def _lose(self, name: str, loss: Loss, may_be_a_handle: bool) -> None:
        change = self._modules.changes.get(name)
        value = change.place.value() if change else self._values[name]
        if change and not is_users_module(change.place.module):
            loss = loss._replace(kind=Kind.SETTING)
        elif may_be_a_handle and loss.needs_consent and handles.is_handle(value):
            loss = of_handle(value, loss)
        self.lost.add(name, value, loss)

    def _new_writer(self) -> Writer:
        return Writer(self._surroundings, self._advance)

    def _index(self, notebook: str | None) -> archive.Index:
        kept = {*self.kept_names, *(self._modules.changes.keys() - self.lost.losses.keys())}
        kept.update(self.lost.of_kind(Kind.UNCHECKED))
        entries = [entry for entry in self._written if entry.name in kept]
        torch = runtime.loaded()
        return archive.Index(
            archive.FORMAT,
            archive.VERSION,
            python=platform.python_version(),
            torch=str(torch.__version__) if torch else None,
            variables=[entry for entry in entries if not isinstance(entry, ModuleValue)],
            storages=self._members.records,
            lost=self.lost.reasons(is_written=True),
            submodules=self._code.submodules,
            import_path=import_path.users_folders(),
            folder=environment.working_folder(),
            host=platform.node(),
            mask=environment.mask_in_force(),
            order=os.environ.get(ORDER),
            notebook=notebook,
            gpus=[device.uuid for device in allocator.devices()],
            module_values=[entry for entry in entries if isinstance(entry, ModuleValue)],
            assigned_attributes=sorted(self._code.assigned_attributes),
            not_kept=self.not_kept,
        )
