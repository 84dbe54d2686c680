"""`restore`: read kept variables into the namespace, and overwrite none."""

import contextlib
import importlib
import os
import platform
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import GpumemError, InterruptedTooLate, first_line
from ..heap.clock import Progress
from ..heap.roots import RootProvider
from ..interpreter import interrupts
from ..keeping import archive, files, imports, process_state
from ..keeping.archive import Index, Variable
from ..keeping.files import Identity
from ..keeping.reader import Reader
from ..pytorch import allocator, cuda_driver, runtime
from ..results.actions import Restored, Skipped
from ..results.diagnoses import Notice
from ..results.fixes import Wording
from ..system import folders
from ..system.mask import MASK
from ..units import counted, duration, listed, size
from . import placing
from .progress import Meter

_EXISTS = "a variable of that name exists"

# For each file, the ids of the values that this process has restored from it.
_restored: dict[Path, dict[str, int]] = {}


def notice(identity: Identity, wording: Wording) -> Notice | None:
    """If variables are waiting."""
    files.remove_expired()
    newest = next(iter(files.of(identity)), None)
    if newest is None or newest.mark.exists():
        return None
    age = duration(max(1, time.time() - newest.written))
    return Notice(
        f"Variables that were kept {age} ago are waiting ({size(newest.bytes)}, in {newest.path}). "
        f"{wording.mention('restore')} brings them back."
    )


def restore(
    given: str | os.PathLike[str] | None,
    roots: RootProvider,
    identity: Identity,
    dry_run: bool,
    progress: Progress | None,
) -> Restored:
    path = _newest(identity) if given is None else Path(given).expanduser().absolute()
    try:
        with files.open_trusted(path) as file:
            restoration = _Restoration(path, *archive.open_to_read(file, path), roots)
            return restoration.forecast() if dry_run else restoration.run(progress)
    except OSError as error:
        raise GpumemError(f"Cannot read {path}: {error.strerror or error}.") from None


def _newest(identity: Identity) -> Path:
    if ours := files.of(identity):
        return ours[0].path
    whose = "notebook" if identity.notebook else "kernel or folder"
    others = listed([each.path.name for each in files.everyones()])
    hint = f" For another's, give its path. That folder has {others}." if others else ""
    raise GpumemError(f"No variables of this {whose} are kept in {folders.own()}.{hint}")


class _Restoration:
    """Nothing is in the namespace until all has been read."""

    def __init__(
        self, path: Path, file: zipfile.ZipFile, index: Index, roots: RootProvider
    ) -> None:
        self._path, self._file, self._index, self._roots = path, file, index, roots
        self._wanted = [each for each in index.variables if each.name not in roots.namespace]
        self._wanted.sort(key=lambda each: bool(each.imported))  # the user's own are named first
        self._earlier = [each for each in index.variables if self._is_from_this_file(each)]
        self._in_the_way = [
            each
            for each in index.variables
            if each.name in roots.namespace
            and not self._is_from_this_file(each)
            and not imports.is_bound_to(roots.namespace[each.name], each.imported)
        ]
        self._failed: dict[str, str] = {}
        self._notes: list[str] = []

    def _is_from_this_file(self, variable: Variable) -> bool:
        namespace, name = self._roots.namespace, variable.name
        return name in namespace and _restored.get(self._path, {}).get(name) == id(namespace[name])

    def forecast(self) -> Restored:
        """It runs none of the file's code and does not start CUDA, so it cannot foresee all."""
        if runtime.started():
            self._leave_out_what_has_no_card()
        return self._result([each.name for each in self._wanted], dry_run=True)

    def run(self, progress: Progress | None) -> Restored:
        meter = Meter("Restoring", self._path.stat().st_size, progress)
        try:
            values, state = self._read(meter)
        except KeyboardInterrupt as error:
            placing.give_back(error)
            raise KeyboardInterrupt("restore has stopped, and has set no variable.") from None
        with interrupts.deferred() as interrupted:
            if state and values and self._path not in _restored:
                process_state.apply(state)
            for name, value in values.items():
                self._roots.namespace.setdefault(name, value)
                _restored.setdefault(self._path, {})[name] = id(value)
            if self._failed:
                allocator.empty_cache()
            else:
                files.mark_restored(self._path, is_whole=not self._in_the_way)
            result = self._result(list(values), dry_run=False)
        if interrupted.is_set():
            raise InterruptedTooLate("restore had gone too far to stop, and is done.", result)
        return result

    def _read(self, meter: Meter) -> tuple[dict[str, Any], dict[str, Any]]:
        reader = Reader(self._file, self._index, self._roots, meter.advance)
        for each in self._earlier:
            reader.known[each.part, each.item] = self._roots.namespace[each.name]
        imports.add_folders(self._index.import_path)
        self._set_the_mask()
        self._leave_out_what_has_no_card()
        reader.on_cards = self._get_room()
        values = {}
        for variable in self._wanted:
            try:
                values[variable.name] = reader.item(variable.part, variable.item)
            except GpumemError as error:
                self._failed[variable.name] = f"{error}{self._other_versions()}"
            meter.advance(0)
        for name in self._index.submodules if values else ():
            with contextlib.suppress(Exception):  # its first use will say what is wrong
                importlib.import_module(name)
        try:
            return values, reader.process_state()
        except GpumemError as error:
            self._notes.append(f"The random number generators were not restored: {error}.")
            return values, {}

    def _set_the_mask(self) -> None:
        """If a cell had set it, `cuda:0` would otherwise be another card now."""
        mask, is_here = self._index.mask, self._index.host == platform.node()
        if (
            mask is not None
            and is_here
            and MASK not in os.environ
            and not cuda_driver.has_started()
        ):
            os.environ[MASK] = mask
            self._notes.append(f"Set `{MASK}={mask}`, as it was.")

    def _cards_of(self, variable: Variable) -> set[int]:
        cards = (self._index.storages[number].card for number in variable.storages)
        return {card for card in cards if card is not None}

    def _leave_out(self, cards: set[int], reason: str) -> None:
        self._failed |= {each.name: reason for each in self._wanted if self._cards_of(each) & cards}
        self._wanted = [each for each in self._wanted if each.name not in self._failed]

    def _requests(self) -> dict[int, placing.Request]:
        numbers = {number for each in self._wanted for number in each.storages}
        records = {number: self._index.storages[number] for number in numbers}
        return {n: (each.card, each.bytes) for n, each in records.items() if each.card is not None}

    def _leave_out_what_has_no_card(self) -> None:
        for card in sorted({card for card, _ in self._requests().values()}):
            try:
                count = importlib.import_module("torch").cuda.device_count()
                if card >= count:
                    seen = counted(count, "card")
                    raise GpumemError(f"it was on GPU {card}, and this process sees {seen}")
                placing.check([each for each in self._requests().values() if each[0] == card])
            except GpumemError as error:
                self._leave_out({card}, str(error))
            except (ImportError, RuntimeError, AssertionError) as error:
                who = placing.who_has(card) if runtime.started() else ""
                self._leave_out({card}, f"GPU {card} cannot be used ({first_line(error)}). {who}")

    def _get_room(self) -> dict[int, Any]:
        requests = self._requests()
        try:
            with placing.new_storages(list(requests.values())) as storages:
                return dict(zip(requests, storages, strict=True))
        except (placing.NoRoom, RuntimeError) as error:
            self._leave_out({card for card, _ in requests.values()}, first_line(error))
            return {}

    def _other_versions(self) -> str:
        build = runtime.installed_build()
        versions = {
            "Python": (self._index.python, platform.python_version()),
            "PyTorch": (self._index.torch, build.version if build else "none"),
        }
        changes = [
            f"{name} {then}, and this is {now}"
            for name, (then, now) in versions.items()
            if then and then.split(".")[:2] != now.split(".")[:2]
        ]
        return f" (it was kept with {'; '.join(changes)})" if changes else ""

    def _result(self, names: list[str], dry_run: bool) -> Restored:
        skipped = dict.fromkeys((each.name for each in self._in_the_way), _EXISTS) | self._failed
        return Restored(
            str(self._path),
            dry_run,
            restored=tuple(names),
            skipped=tuple(Skipped(name, reason.strip()) for name, reason in skipped.items()),
            _bytes=self._path.stat().st_size,
            _notes=(*self._notes, *self._remarks(set(names))),
        )

    def _remarks(self, names: set[str]) -> Iterator[str]:
        restored = [each for each in self._index.variables if each.name in names]
        for other in self._in_the_way:
            storages = set(other.storages)
            if tied := [each.name for each in restored if not storages.isdisjoint(each.storages)]:
                yield (
                    f"In {listed(tied)}, the tensors are those of the kept `{other.name}`, and not "
                    "of the one that exists. To have them together, delete both and restore again."
                )
        if lost := [name for name in self._index.lost if name not in self._roots.namespace]:
            yield f"These could not be kept, and must be made again: {listed(lost, 30)}."
        if self._index.folder not in ("", os.getcwd()):
            yield f"The working folder was {self._index.folder}."
