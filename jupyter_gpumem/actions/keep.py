"""`release --keep`: write the variables to a file. The release follows only if that succeeds."""

import contextlib
import os
import pickle
import platform
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..errors import GpumemError, first_line
from ..heap.clock import Progress
from ..heap.roots import RootProvider
from ..interpreter.objects import is_a
from ..keeping import archive, files, imports, process_state
from ..keeping.files import Identity
from ..keeping.imports import Imports
from ..keeping.pickler import Surroundings
from ..keeping.writer import Writer
from ..pytorch import allocator, guards, runtime, transfers
from ..results.actions import Release, Skipped
from ..system import folders
from ..system.mask import MASK, ORDER
from ..units import MIB, listed, size
from .progress import Meter

_UNCHANGED = "The kernel goes on, unchanged."
_SLOW_TO_SYNC = 128 * MIB


class _NeedsResuming(GpumemError):
    """A variable reads its tensors as it is pickled."""


def keep(
    release: Release,
    roots: RootProvider,
    cells: Sequence[str],
    identity: Identity,
    progress: Progress | None,
) -> Release:
    allocator.refuse_during_a_capture()
    path, why_unreadable = files.new_path(identity), _why_the_cards_are_unreadable()
    variables = {name: roots.namespace[name] for name in roots.variable_names()}
    try:
        found = Imports(cells, variables)
        writer = Writer(Surroundings(roots, variables, found), why_unreadable)
        meter = Meter("Looking through the variables", None, progress)
        for name, value in variables.items():
            writer.try_variable(name, value, meter.advance)
        if not why_unreadable:
            _refuse_to_lose_what_is_parked(writer.lost)
        _salvage_weights(writer, variables, meter)
        _check_room(path.parent, writer.least_bytes)
        if not release.dry_run:
            _write(path, writer, found, Meter("Keeping", writer.bytes, progress))
            files.remove_superseded(path, identity, has_all_tensors=not why_unreadable)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"release has stopped. {_UNCHANGED}") from None
    except _NeedsResuming:
        raise
    except (OSError, RuntimeError, MemoryError, GpumemError) as error:
        raise GpumemError(
            f"Could not keep the variables in {path.parent}: {first_line(error).rstrip('.')}. "
            f"{_UNCHANGED} {folders.FOLDER} can name another folder."
        ) from None
    return replace(
        release,
        kept=str(path),
        lost=tuple(Skipped(name, reason) for name, reason in writer.lost.items()),
        _kept_names=tuple(writer.names),
        _kept_bytes=writer.bytes if release.dry_run else path.stat().st_size,
        _with_graphs=tuple(writer.with_graphs),
    )


def _why_the_cards_are_unreadable() -> str | None:
    cards = {card for card in range(len(allocator.devices())) if allocator.has_context(card)}
    try:
        transfers.synchronize(cards)
    except RuntimeError as error:
        return f"it has tensors on a GPU, which cannot be read ({first_line(error)})"
    return None


def _refuse_to_lose_what_is_parked(lost: dict[str, str]) -> None:
    if names := [f"`{name}`" for name, reason in lost.items() if guards.PARKED in reason]:
        advice = f"Resume or delete that first. {_UNCHANGED}"
        raise _NeedsResuming(f"{listed(names)} cannot be kept while parked. {advice}")


def _salvage_weights(writer: Writer, variables: dict[str, Any], meter: Meter) -> None:
    """One hook or attribute that cannot be pickled must not cost a model's training."""
    torch = runtime.loaded()
    for name in list(writer.lost) if torch else ():
        stand_in, value = f"{name}_state_dict", variables[name]
        if is_a(value, torch.nn.Module, torch.optim.Optimizer) and stand_in not in variables:
            with contextlib.suppress(Exception):
                writer.try_variable(stand_in, value.state_dict(), meter.advance)
                if not writer.lost.pop(stand_in, None):
                    writer.lost[name] += f". Its state is kept, as `{stand_in}`"


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := folders.free_space(folder)):
        raise GpumemError(f"they need at least {size(needed)}, and the disk has {size(free)} free")


def _write(path: Path, writer: Writer, found: Imports, meter: Meter) -> None:
    torch = runtime.loaded()
    with files.creating(path) as file, zipfile.ZipFile(file, "w") as members:
        state = pickle.dumps(process_state.read(), archive.PROTOCOL)
        members.writestr(archive.PROCESS_STATE, state)
        variables, storages = writer.write(members, found.origins, meter.advance)
        index = archive.Index(
            archive.FORMAT,
            archive.VERSION,
            python=platform.python_version(),
            torch=str(torch.__version__) if torch else None,
            variables=variables,
            storages=storages,
            lost=writer.lost,
            submodules=found.submodules,
            import_path=imports.users_folders(),
            folder=os.getcwd(),
            host=platform.node(),
            mask=os.environ.get(MASK),
            order=os.environ.get(ORDER),
        )
        members.writestr(archive.INDEX, msgspec.json.encode(index))
        if writer.bytes >= _SLOW_TO_SYNC:
            meter.say("Syncing the file to the disk…")
