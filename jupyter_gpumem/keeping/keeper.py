"""Sort the variables into those that are kept and those that are lost, and write the file."""

import itertools
import linecache
import os
import pickle
import platform
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec

from ..heap.roots import RootProvider
from ..pytorch import allocator, runtime
from ..pytorch.transfers import Advance
from ..system.mask import ORDER
from . import (
    archive,
    arrays,
    cell_code,
    data,
    environment,
    handles,
    import_path,
    process_state,
    torch_settings,
)
from .archive import ModuleValue, Variable
from .fingerprint import Fingerprinter
from .losses import Kind, Loss, of_handle
from .module_places import Place
from .module_state import ModuleState
from .pickler import Surroundings, has_identity, ids_of_the_process
from .proof.prover import Prover
from .rescue import rescue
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
        self._modules = ModuleState(self._code.changes_in_libraries)
        self._surroundings = self._survey()
        self._writer = Writer(self._surroundings, advance)
        self._members = data.DataMembers()
        self._part_numbers = itertools.count()
        self._written: list[Variable] = []
        self._settings: dict[str, Any] = {}
        self.lost: dict[str, Loss] = {}
        self.stand_ins: dict[str, str] = {}  # for a lost variable, the name of what was rescued

    @property
    def modules_to_import(self) -> list[str]:
        modules = [origin[0] for origin in self._code.origins.values()]
        return list(dict.fromkeys([*modules, *self._code.submodules]))

    @property
    def size(self) -> int:
        return self._writer.bytes

    @property
    def least_size(self) -> int:
        return self._writer.least_bytes

    @property
    def kept_names(self) -> list[str]:
        names = [name for name in self._values if name not in self.lost]
        return [*names, *self.stand_ins.values()]

    @property
    def with_graphs(self) -> list[str]:
        return [name for name in self._writer.with_graphs if name not in self.lost]

    @property
    def not_kept(self) -> list[str]:
        """The changes inside modules that will not come back."""
        names = [str(place) for place in (*self._modules.patched, *self._modules.not_kept)]
        names += [name for name, loss in self.lost.items() if loss.kind is Kind.SETTING]
        by_full_name = dict(zip(names, names, strict=True))
        for full_name, as_typed in self._code.changes_in_libraries.items():
            if full_name not in self._modules.changes:
                by_full_name[full_name] = as_typed
        return list(by_full_name.values())

    def plan(self, prover: Prover | None) -> None:
        """A trial run. Without a prover, every module is taken to be as a fresh import is."""
        self._try(self._values)
        if prover is not None:
            self._compare_with_a_fresh_process(prover)
        self._note_losses(self._writer.lost)

    def _compare_with_a_fresh_process(self, prover: Prover) -> None:
        if runtime.loaded():
            self._settings = torch_settings.changed_from(prover.fresh_settings())
        places = [*self._modules.users_places, *self._writer.places]
        while places := self._modules.not_yet_compared(places):
            self._compare_modules(places, prover)
            places = list(self._writer.places)

    def forecast(self) -> None:
        self._rescue()

    def write(self, file: IO[bytes], path: Path, prover: Prover, advance: Advance) -> None:
        """`path` is where the open file is."""
        self._note_losses(self._write_and_prove(self._writer, file, path, prover, advance))
        rescued = self._rescue()
        if rescued.values:
            failures = self._write_and_prove(rescued, file, path, prover, advance)
            self.stand_ins = {
                name: new for name, new in self.stand_ins.items() if new not in failures
            }

    def finish(self, file: IO[bytes], notebook: str | None) -> None:
        """Only what the index lists can be restored."""
        state = process_state.read(bool(self._surroundings.sticky_error))
        state |= {"environment": environment.to_keep(self._cells), "torch_settings": self._settings}
        with zipfile.ZipFile(file, "a") as members:
            members.writestr(archive.PROCESS_STATE, pickle.dumps(state, archive.PROTOCOL))
            archive.write_index(members, self._index(notebook))

    def reason(self, name: str) -> str:
        loss = self.lost[name]
        sentences = [loss.reason]
        if loss.kind is Kind.UNCHECKED:
            sentences.append("It is written all the same, but may not come back as it is")
        if name in self.stand_ins:
            sentences.append(f"What can be saved of it is kept as `{self.stand_ins[name]}`")
        return ". ".join(sentences)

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

    def _compare_modules(self, places: list[Place], prover: Prover) -> None:
        summarise = self._fingerprinter([], self._checksum).summary
        self._modules.compare(places, prover.fresh_values(places), summarise)
        still_owned = set(self._modules.owned.values())
        if not still_owned.issuperset(self._writer.places):  # Those must now be pickled.
            self._writer = Writer(self._surroundings, self._advance)
            self._try(self._values)
        self._try({name: change.value for name, change in self._modules.changes.items()})

    def _write_and_prove(
        self, writer: Writer, file: IO[bytes], path: Path, prover: Prover, advance: Advance
    ) -> dict[str, Loss]:
        with zipfile.ZipFile(file, "a") as members:
            written = writer.write(members, self._part_numbers, self._members, advance)
        file.flush()
        originals = {self._entry(variable): writer.values[variable.name] for variable in written}
        self._written += originals
        places = list(writer.places)
        records = self._members.records

        def checksum(source: Any) -> int:
            prover.show_progress()
            is_left_out = getattr(source, "is_cuda", False) and source not in self._members
            return _NO_CHECKSUM if is_left_out else self._checksum(source)

        return prover.check(
            path, records, originals, places, lambda: self._fingerprinter(places, checksum)
        )

    def _entry(self, variable: Variable) -> Variable:
        """The variable as the index has it."""
        if change := self._modules.changes.get(variable.name):
            return ModuleValue(
                **msgspec.structs.asdict(variable),
                module=change.place.module,
                attribute=change.place.name,
                refills=change.refills,
                replaces=change.replaces,
                is_users=change.is_users,
            )
        value = self._values.get(variable.name)
        origin = self._code.origins.get(variable.name, ())
        if id(value) in self._modules.owned:
            origin = tuple(self._modules.owned[id(value)])
        elif id(value) in self._modules.disowned:
            origin = ()
        return msgspec.structs.replace(variable, imported=origin)

    def _fingerprinter(self, places: list[Place], checksum: Callable[[Any], int]) -> Fingerprinter:
        """The second process knows the same objects by name, and no others."""
        owned = {id(place.value()): place for place in places}
        sticky_error = self._surroundings.sticky_error
        known = Surroundings(ids_of_the_process(self._roots), owned, sticky_error=sticky_error)
        return Fingerprinter(known, checksum)

    def _checksum(self, source: Any) -> int:
        try:
            return data.checksum(source, lambda piece: None)
        except RuntimeError:  # It is on a GPU whose context is dead.
            return _NO_CHECKSUM

    def _note_losses(self, losses: dict[str, Loss]) -> None:
        for name, loss in losses.items():
            self.lost[name] = self._weighed(name, loss)

    def _weighed(self, name: str, loss: Loss) -> Loss:
        if change := self._modules.changes.get(name):
            is_in_a_variable = change.is_users and change.place in self._writer.places
            if not is_in_a_variable:
                return loss._replace(kind=Kind.SETTING)
        elif loss.needs_consent and handles.is_handle(self._values[name]):
            return of_handle(self._values[name], loss)
        return loss

    def _rescue(self) -> Writer:
        writer = Writer(self._surroundings, self._advance)
        for name in [name for name in self.lost if name in self._values]:
            found = rescue(self._values[name], self.lost[name], self._can_be_pickled)
            if found is None:
                continue
            stand_in = f"{name}_{found.suffix}"
            while stand_in in self._values:
                stand_in += "_"
            writer.try_variable(stand_in, found.value)
            if stand_in in writer.values:
                self.stand_ins[name] = stand_in
        return writer

    def _can_be_pickled(self, value: Any) -> bool:
        writer = Writer(self._surroundings, self._advance)
        writer.try_variable("", value)
        return not writer.lost

    def _index(self, notebook: str | None) -> archive.Index:
        kept = {*self.kept_names, *(self._modules.changes.keys() - self.lost.keys())}
        kept.update(name for name, loss in self.lost.items() if loss.kind is Kind.UNCHECKED)
        entries = [entry for entry in self._written if entry.name in kept]
        torch = runtime.loaded()
        return archive.Index(
            archive.FORMAT,
            archive.VERSION,
            python=platform.python_version(),
            torch=str(torch.__version__) if torch else None,
            variables=[entry for entry in entries if not isinstance(entry, ModuleValue)],
            storages=self._members.records,
            lost={name: self.reason(name) for name in self.lost if name in self._values},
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
