"""`restore`: read kept variables into the namespace, and overwrite none."""

import contextlib
import importlib
import os
import platform
import time
import zipfile
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from ..errors import GpumemError, InterruptedTooLate
from ..heap.clock import Progress
from ..heap.roots import RootProvider
from ..interpreter import interrupts
from ..interpreter.objects import MISSING
from ..keeping import archive, files, imports, process_state
from ..keeping.archive import Index, Variable
from ..keeping.files import Identity, KeptFile
from ..keeping.reader import Earlier, Reader
from ..pytorch import allocator, cuda_driver, runtime
from ..results.actions import Restored, Skipped
from ..results.diagnoses import Notice
from ..results.fixes import Wording
from ..system import folders
from ..system.mask import MASK, ORDER
from ..system.torch_build import installed_build
from ..units import duration, listed, size
from . import placing, room
from .progress import Meter
from .restore_room import CardRoom

_EXISTS = "a variable of that name exists"

_earlier: defaultdict[Path, Earlier] = defaultdict(Earlier)


def waiting(identity: Identity) -> KeptFile | None:
    """The newest file, unless it has been restored."""
    files.remove_expired()
    newest = next(iter(files.of(identity)), None)
    return None if newest is None or newest.mark.exists() else newest


def is_untouched(path: Path) -> bool:
    """By this process."""
    return path not in _earlier or not _earlier[path].values


def notice(newest: KeptFile, wording: Wording) -> Notice:
    age = duration(max(1, time.time() - newest.written))
    return Notice(
        f"Variables that were kept {age} ago are waiting ({size(newest.bytes)}, in {newest.path}). "
        f"{wording.mention('restore')} brings them back."
    )


def restore(
    given: str | os.PathLike[str] | None,
    roots: RootProvider,
    identity: Identity,
    wording: Wording,
    dry_run: bool,
    progress: Progress | None,
) -> Restored:
    path = _newest(identity) if given is None else Path(given).expanduser().absolute()
    try:
        with files.open_trusted(path) as file:
            restoration = _Restoration(path, *archive.open_to_read(file, path), roots, wording)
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
    """Each variable is set as it is read, since the code that reads the next may use it."""

    def __init__(
        self, path: Path, file: zipfile.ZipFile, index: Index, roots: RootProvider, wording: Wording
    ) -> None:
        self._path, self._file, self._index = path, file, index
        self._roots, self._wording, self._earlier = roots, wording, _earlier[path]
        self._wanted: list[Variable] = []
        self._present: list[Variable] = []  # from an earlier restore
        self._in_the_way: list[Variable] = []
        existing = set(roots.variable_names())
        for each in index.variables:
            if each.name not in existing:
                self._wanted.append(each)
            elif self._earlier.values.get(each.name) == id(roots.namespace[each.name]):
                self._present.append(each)
            elif not imports.is_bound_to(roots.namespace[each.name], each.imported):
                self._in_the_way.append(each)
        self._replaced: dict[str, object] = {}  # for each that is set: the shell's own, or MISSING
        self._parts_read: set[int] = set()
        self._failed: dict[str, str] = {}
        self._notes: list[str] = []

    def forecast(self) -> Restored:
        """It runs none of the file's code and does not start CUDA, so it cannot foresee all."""
        if runtime.started():
            self._get_room(self._earlier.storages, dry_run=True)
        return self._result(self._wanted, dry_run=True)

    def run(self, progress: Progress | None) -> Restored:
        try:
            state = self._read(Meter("Restoring", self._path.stat().st_size, progress))
        except KeyboardInterrupt as error:
            with interrupts.deferred():
                self._undo()
                placing.give_back(error)
            raise KeyboardInterrupt("restore has stopped, and has set no variable.") from None
        with interrupts.deferred() as interrupted:
            if state and self._replaced and not self._earlier.values:
                process_state.apply(state)
            for name in self._replaced:
                self._earlier.values[name] = id(self._roots.namespace.get(name))
            if self._failed:
                allocator.empty_cache()
            else:
                files.mark_restored(self._path, is_whole=not self._in_the_way)
            result = self._result([v for v in self._wanted if v.name in self._replaced], False)
        if interrupted.is_set():
            raise InterruptedTooLate("restore had gone too far to stop, and is done.", result)
        return result

    def _read(self, meter: Meter) -> dict[str, Any]:
        """Returns the state of the process."""
        reader = Reader(self._file, self._index, self._roots, meter.advance)
        reader.go_on_from(self._earlier, self._present)
        self._set_the_mask()
        reader.on_cards = self._get_room(reader.storages, dry_run=False)
        imports.add_folders(self._index.import_path)
        for name in self._index.submodules if self._wanted else ():
            with contextlib.suppress(Exception):  # its first use will say what is wrong
                importlib.import_module(name)
        self._set(sorted(self._wanted, key=lambda each: not each.imported), reader)
        reader.forget_failures()
        self._set([v for v in self._wanted if "NameError" in self._failed.get(v.name, "")], reader)
        self._parts_read = reader.used_parts
        # Only for a second try, since PyTorch cannot swap a tensor that has a weak reference.
        if self._failed or self._in_the_way:
            reader.note_in(self._earlier)
        try:
            return reader.process_state()
        except GpumemError as error:
            self._notes.append(f"The random number generators were not restored: {error}.")
            return {}

    def _set(self, variables: list[Variable], reader: Reader) -> None:
        namespace = self._roots.namespace
        for each in variables:
            try:
                value = reader.item(each.part, each.item)
            except GpumemError as error:
                self._failed[each.name] = f"{error}{self._other_versions()}"
                continue
            self._failed.pop(each.name, None)
            self._replaced[each.name] = namespace.get(each.name, MISSING)
            namespace[each.name] = value

    def _undo(self) -> None:
        for name, before in self._replaced.items():
            self._roots.namespace.pop(name, None)
            if before is not MISSING:
                self._roots.namespace[name] = before

    def _get_room(self, existing: Container[int], dry_run: bool) -> dict[int, Any]:
        cards = CardRoom(self._index, self._wanted, existing)
        room.check_host(sum(each.bytes for each in cards.needed().values() if each.card is None))
        cards.take(dry_run)
        self._wanted, self._failed = cards.wanted, cards.left_out
        resume = self._wording.mention("resume")
        for shortage in cards.shortages:
            self._notes.append(f"{shortage} So what was parked is on the CPU, until {resume}.")
        return cards.storages

    def _set_the_mask(self) -> None:
        """If a cell had set it, `cuda:0` would otherwise be another card now."""
        if self._index.host != platform.node() or cuda_driver.has_started() or MASK in os.environ:
            return
        for name, value in ((ORDER, self._index.order), (MASK, self._index.mask)):
            if value is not None and name not in os.environ:
                os.environ[name] = value
                self._notes.append(f"Set `{name}={value}`, as it was.")

    def _other_versions(self) -> str:
        build = installed_build()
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

    def _result(self, restored: list[Variable], dry_run: bool) -> Restored:
        restored = sorted(restored, key=lambda each: bool(each.imported))  # the user's own first
        skipped = dict.fromkeys((each.name for each in self._in_the_way), _EXISTS) | self._failed
        return Restored(
            str(self._path),
            dry_run,
            restored=tuple(each.name for each in restored),
            skipped=tuple(Skipped(name, reason.strip()) for name, reason in skipped.items()),
            _bytes=self._path.stat().st_size,
            _notes=(*self._notes, *self._remarks(restored)),
        )

    def _remarks(self, restored: list[Variable]) -> Iterator[str]:
        again = "To have them together, delete both and restore again."
        for other in self._in_the_way:
            storages = set(other.storages)
            if tied := [each.name for each in restored if not storages.isdisjoint(each.storages)]:
                yield (
                    f"In {listed(tied)}, the tensors are those of the kept `{other.name}`, and not "
                    f"of the one that exists. {again}"
                )
        copied = [v.name for v in self._present if not self._parts_read.isdisjoint(v.parts)]
        if copied:
            yield f"These have their own copies of what they shared with {listed(copied)}. {again}"
        if lost := [name for name in self._index.lost if name not in self._roots.namespace]:
            yield f"These could not be kept, and must be made again: {listed(lost, 30)}."
        if self._index.folder not in ("", os.getcwd()):
            back = f"import os; os.chdir({self._index.folder!r})"
            yield f"The working folder was another. For relative paths to work, run `{back}`."
