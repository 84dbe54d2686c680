"""Sort the variables into those that are kept and those that are lost, and write the file."""

import itertools
import linecache
import logging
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
from ..interpreter.objects import is_a
from ..machine.mask import ORDER
from ..pytorch import allocator, runtime
from ..pytorch.transfers import Advance
from .pickling import archive, arrays, handles, raw_data
from .pickling.archive import ModuleValue, Variable
from .pickling.fingerprint import Fingerprinter, difference
from .pickling.losses import Kind, Loss, LostVariables, of_handle
from .pickling.pickler import Surroundings, ids_of_the_process
from .pickling.values import Place, has_identity
from .pickling.writer import Writer
from .proof.prover import Prover
from .proof.write_guard import Harm
from .state import cell_code, environment, settings
from .state.modules import ModuleState

_NO_CHECKSUM = -1  # A real checksum is never negative.


class Keeper:
    """Call `plan` first. Then call `forecast` for a dry run, or else `write` and `finish`."""

    def __init__(self, roots: RootProvider, cells: Sequence[str], advance: Advance) -> None:
        script = roots.namespace.get("__file__")
        if not cells and isinstance(script, str):
            cells = ["".join(linecache.getlines(script))]
        self._roots = roots
        self._cells = cells
        self._advance = advance
        self._values: dict[str, Any] = {}
        for name in roots.variable_names():
            if not cell_code.was_added_by_a_tool(name, cells):
                self._values[name] = roots.namespace[name]
        self._code = cell_code.CellCode(cells, self._values)
        self._modules = ModuleState(self._code)
        self._surroundings = self._find_surroundings()
        self._writer = self._new_writer()
        self._members = raw_data.DataMembers()
        self._part_numbers = itertools.count()
        self._written: list[Variable] = []
        self._settings: dict[str, Any] = {}
        self._bytes_of_stand_ins = 0
        self.lost = LostVariables()
        self.harmful_imports: dict[str, Harm] = {}  # The keys are names of the user's modules.

    @property
    def modules_to_import(self) -> list[str]:
        modules = []
        if runtime.loaded():
            modules.append("torch")
        modules += self._modules.users_modules
        modules += [origin[0] for origin in self._code.origins.values()]
        modules += self._code.submodules
        return list(dict.fromkeys(modules))

    @property
    def estimated_bytes(self) -> int:
        return self._writer.estimated_bytes + self._bytes_of_stand_ins

    @property
    def least_bytes(self) -> int:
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
        """The names of the settings that the user must make again."""
        names = self._modules.not_kept(self.lost.of_kind(Kind.SETTING))
        for name, value in self._values.items():
            is_the_users_logger = is_a(value, logging.Logger) and name not in self._code.origins
            if is_the_users_logger and not settings.can_keep_handlers(value):
                names.append(f"{name}.handlers")
        for extension in self._code.extensions:
            names.append(f"%load_ext {extension}")
        return names

    def plan(self, prover: Prover | None) -> None:
        """Find what cannot be pickled. Without a prover, every module is taken to be unchanged."""
        self._try_variables(self._values)
        if prover is not None:
            self._compare_modules(prover)
        for name, loss in self._writer.lost.items():
            self._lose(name, loss, may_be_a_handle=True)

    def forecast(self) -> None:
        self._bytes_of_stand_ins = self._try_stand_ins().estimated_bytes

    def write(self, file: IO[bytes], path: Path, prover: Prover, advance: Advance) -> None:
        """Write and prove the variables, and then their stand-ins. `file` is open at `path`."""
        losses = self._write_and_prove(self._writer, file, path, prover, advance)
        for name, loss in losses.items():
            self._lose(name, loss, may_be_a_handle=False)  # What could be pickled has data.
        self._settings = settings.changed_from(prover.fresh_settings(), self._cells)
        stand_ins = self._try_stand_ins()
        if stand_ins.values:
            for name in self._write_and_prove(stand_ins, file, path, prover, advance):
                del self.lost.stand_ins[name]
        for module, harm in prover.harmful_imports().items():
            if is_users_module(module):
                self.harmful_imports[module] = harm

    def finish(self, file: IO[bytes], notebook: str | None) -> None:
        """Write the process's state and the index. Only what the index lists can be restored."""
        state = settings.read_generators(has_dead_context=bool(self._surroundings.sticky_error))
        state["environment"] = environment.changes_to_keep(self._cells)
        state.update(self._settings)
        with zipfile.ZipFile(file, "a") as members:
            members.writestr(archive.PROCESS_STATE, pickle.dumps(state, archive.PICKLE_PROTOCOL))
            archive.write_index(members, self._index(notebook))

    def _find_surroundings(self) -> Surroundings:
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

    def _new_writer(self) -> Writer:
        return Writer(self._surroundings, self._advance)

    def _try_variables(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name not in self._writer.values and name not in self._writer.lost:
                self._writer.try_variable(name, value)

    def _try_stand_ins(self) -> Writer:
        """Name and try what can be saved of the lost variables. Return the writer that has them."""
        writer = self._new_writer()
        for rescue in self.lost.rescues(self._can_be_pickled):
            name = f"{rescue.variable.replace('.', '_')}_{rescue.suffix}"
            while name in self._values:
                name += "_"
            writer.try_variable(name, rescue.value)
            if name in writer.values:
                self.lost.stand_ins[name] = rescue
        return writer

    def _can_be_pickled(self, value: Any) -> bool:
        trial = self._new_writer()
        trial.try_variable("", value)
        return not trial.lost

    def _compare_modules(self, prover: Prover) -> None:
        modules = self._modules
        # What is kept of a module may lead to more of the modules' objects, so this repeats.
        while True:
            places = modules.not_yet_compared([*modules.users_places, *self._writer.places])
            fingerprinter = self._new_fingerprinter(self._checksum, places=())
            modules.compare(places, prover.fresh_values(places), fingerprinter)
            keeps_more = modules.keep_what_is_shared(self._writer.has_reached)
            if not places and not keeps_more:
                return
            # If the trial has referred to objects that must now be copied, it starts again.
            if not self._writer.places.issubset(modules.owned.values()):
                self._writer = self._new_writer()
                self._try_variables(self._values)
            self._try_variables({name: change.value for name, change in modules.changes.items()})

    def _write_and_prove(
        self, writer: Writer, file: IO[bytes], path: Path, prover: Prover, advance: Advance
    ) -> dict[str, Loss]:
        """Write the writer's variables, and return those that do not come back the same."""

        def checksum(source: Any) -> int:
            is_on_a_gpu = getattr(source, "is_cuda", False)
            if is_on_a_gpu and not writer.has_reached(raw_data.key_of(source)):
                # At most a copy of this storage is written, which may come back on the CPU.
                return _NO_CHECKSUM
            return self._checksum(source)

        fingerprinter = self._new_fingerprinter(checksum, writer.places)
        before = {name: fingerprinter.fingerprint(value) for name, value in writer.values.items()}
        with zipfile.ZipFile(file, "a") as members:
            written = writer.write(members, self._part_numbers, self._members, advance)
        file.flush()
        entries = [self._index_entry(variable) for variable in written]
        self._written += entries
        outcomes = prover.load(path, self._members.records, entries, list(writer.places))

        # The first fingerprinter remembers its checksums, and would miss a change.
        fingerprinter = self._new_fingerprinter(checksum, writer.places)
        losses = {}
        for name, outcome in outcomes.items():
            if outcome == before[name]:
                continue
            if isinstance(outcome, Loss):
                losses[name] = outcome
            elif fingerprinter.fingerprint(writer.values[name]) != before[name]:
                losses[name] = Loss("another thread is changing it", Kind.UNCHECKED)
            else:
                losses[name] = Loss(f"it would come back {difference(before[name], outcome)}")
        return losses

    def _new_fingerprinter(
        self, checksum: Callable[[Any], int], places: Iterable[Place]
    ) -> Fingerprinter:
        return Fingerprinter(self._roots, checksum, places, self._surroundings.sticky_error)

    def _checksum(self, source: Any) -> int:
        try:
            return raw_data.checksum(source, after_piece=lambda piece: self._advance(len(piece)))
        except RuntimeError:  # The data is on a GPU whose context is dead.
            return _NO_CHECKSUM

    def _lose(self, name: str, loss: Loss, may_be_a_handle: bool) -> None:
        change = self._modules.changes.get(name)
        value = change.place.value() if change else self._values[name]
        if change and not is_users_module(change.place.module):
            loss = loss._replace(kind=Kind.SETTING)
        elif may_be_a_handle and loss.needs_consent and handles.has_only_handles(value):
            loss = of_handle(value, loss)
        self.lost.add(name, value, loss)

    def _index_entry(self, variable: Variable) -> Variable:
        """Add to the writer's entry which module the value belongs in, or is imported from."""
        change = self._modules.changes.get(variable.name)
        if change:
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

    def _index(self, notebook: str | None) -> archive.Index:
        restorable = set(self.kept_names)
        restorable.update(self._modules.changes.keys() - self.lost.losses.keys())
        restorable.update(self.lost.of_kind(Kind.UNCHECKED))
        variables = []
        module_values = []
        for entry in self._written:
            if entry.name not in restorable:
                continue
            if isinstance(entry, ModuleValue):
                module_values.append(entry)
            else:
                variables.append(entry)
        torch = runtime.loaded()
        return archive.Index(
            archive.FORMAT,
            archive.VERSION,
            python=platform.python_version(),
            torch=str(torch.__version__) if torch else None,
            variables=variables,
            storages=self._members.records,
            lost=self.lost.reasons(is_written=True),
            submodules=self._code.submodules,
            import_path=environment.users_import_folders(),
            folder=environment.working_folder(),
            host=platform.node(),
            mask=environment.mask_in_force(),
            order=os.environ.get(ORDER),
            notebook=notebook,
            gpus=[device.uuid for device in allocator.devices()],
            module_values=module_values,
            assigned_attributes=sorted(self._code.assigned_attributes),
            not_kept=self.not_kept,
        )
