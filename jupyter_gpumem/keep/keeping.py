"""`release --keep`: write the variables to a file, and prove it before the release follows."""

import contextlib
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import GpumemError, first_line
from ..holders.clock import Progress
from ..holders.roots import RootProvider
from ..interpreter import collector
from ..machine import folders
from ..move.progress import Meter
from ..pytorch import allocator, guards
from ..results.actions import Release, Skipped
from ..results.fixes import Wording
from ..units import MIB, listed, size
from . import files
from .files import Identity
from .keeper import Keeper
from .losses import Kind
from .proof.prover import Prover

_UNCHANGED = "The kernel goes on, unchanged."
_SLOW_TO_SYNC = 128 * MIB
_MOST_LOSSES = 30


class Refused(GpumemError):
    """The keep has stopped to avoid a loss. The folder is not to blame."""


class WouldLoseData(Refused):
    """`losses` has what the user must first agree to."""

    def __init__(self, losses: Sequence[Skipped], wording: Wording) -> None:
        lines = [f"  `{loss.name}`: {loss.reason}." for loss in losses[:_MOST_LOSSES]]
        if len(losses) > _MOST_LOSSES:
            rest = [f"`{loss.name}`" for loss in losses[_MOST_LOSSES:]]
            lines.append(f"  Also {listed(rest, 10 * _MOST_LOSSES)}.")
        force = wording.mention("release", "--keep", "--force")
        headline = f"Nothing was released, because data would be lost. {_UNCHANGED}"
        super().__init__("\n".join([headline, *lines, f"To accept that and release, run {force}."]))
        self.losses = losses


class Keeping:
    """One keep, or the forecast of one."""

    def __init__(
        self, roots: RootProvider, identity: Identity, wording: Wording, progress: Progress | None
    ) -> None:
        self._roots, self._identity = roots, identity
        self._wording, self._progress = wording, progress
        self._path = files.new_path(identity)

    def run(
        self, release: Release, cells: Sequence[str], accepted: Container[str] | None
    ) -> Release:
        """`accepted` has the variables that the user agrees to lose. None stands for any."""
        allocator.refuse_during_a_capture()
        try:
            # On a dead context, collecting a pinned tensor would abort the process.
            with collector.paused():
                meter = Meter("Looking through the variables", None, self._progress)
                keeper = Keeper(self._roots, cells, meter.advance)
                if release.dry_run:
                    self._plan(keeper, None)
                    keeper.forecast()
                else:
                    self._write(keeper, accepted)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"release has stopped. {_UNCHANGED}") from None
        except Refused:
            raise
        except OSError as error:
            raise GpumemError(
                f"Could not keep the variables in {self._path.parent}: {_cause(error)}. "
                f"{_UNCHANGED} {folders.FOLDER} can name another folder."
            ) from None
        except (RuntimeError, MemoryError, GpumemError) as error:
            raise GpumemError(
                f"Could not keep the variables: {_cause(error)}. {_UNCHANGED}"
            ) from None
        return self._result(release, keeper)

    def _plan(self, keeper: Keeper, prover: Prover | None) -> None:
        keeper.plan(prover)
        self._refuse_to_lose_what_is_parked(keeper)
        free = folders.free_space(self._path.parent)
        if keeper.least_size > free:
            raise OSError(
                f"they need {size(keeper.least_size)}, and the disk has {size(free)} free"
            )

    def _refuse_to_lose_what_is_parked(self, keeper: Keeper) -> None:
        losses = keeper.lost.losses
        names = [f"`{name}`" for name, loss in losses.items() if guards.PARKED in loss.reason]
        if names and not allocator.sticky_error():
            resume = self._wording.mention("resume")
            raise Refused(
                f"{listed(names)} cannot be kept while parked. Run {resume} first. {_UNCHANGED}"
            )

    def _write(self, keeper: Keeper, accepted: Container[str] | None) -> None:
        meter = Meter("Checking", None, self._progress)
        prover = Prover(
            keeper.modules_to_import, list(self._roots.machinery()), meter.say_now_and_then
        )
        with contextlib.closing(prover):
            self._plan(keeper, prover)
            with files.creating(self._path) as file:
                writing = Meter("Keeping", keeper.size, self._progress)
                keeper.write(file, files.unfinished(self._path), prover, writing.advance)
                prover.close()  # Windows cannot rename a file that is open.
                self._refuse_to_lose_data(keeper, accepted)
                keeper.finish(file, self._identity.notebook)
                if keeper.size >= _SLOW_TO_SYNC:
                    meter.say("Syncing the file to the disk…")

    def _refuse_to_lose_data(self, keeper: Keeper, accepted: Container[str] | None) -> None:
        losses = _losses_of_data(keeper)
        if accepted is not None and any(loss.name not in accepted for loss in losses):
            raise WouldLoseData(losses, self._wording)

    def _result(self, release: Release, keeper: Keeper) -> Release:
        lacks_data = keeper.lost.of_kind(Kind.DATA, Kind.UNCHECKED, Kind.DEAD_CONTEXT)
        if not release.dry_run and not lacks_data:
            files.remove_restored(self._identity)
        return replace(
            release,
            kept=str(self._path),
            lost=tuple(_losses(keeper, is_written=not release.dry_run)),
            needs_force=bool(_losses_of_data(keeper)),
            _kept_names=tuple(keeper.kept_names),
            _kept_bytes=keeper.size if release.dry_run else self._path.stat().st_size,
            _with_graphs=tuple(keeper.with_graphs),
            _not_kept=tuple(keeper.not_kept),
            _is_out_of_sight=folders.was_chosen_here(),
        )


def discard(release: Release) -> None:
    """The kernel goes on after all, so its variables are not waiting anywhere."""
    if release.kept and not release.dry_run:
        Path(release.kept).unlink(missing_ok=True)


def _losses(keeper: Keeper, is_written: bool) -> list[Skipped]:
    variables = [Skipped(name, reason) for name, reason in keeper.lost.reasons(is_written).items()]
    return variables + _losses_of_files(keeper)


def _losses_of_data(keeper: Keeper) -> list[Skipped]:
    harmless = keeper.lost.of_kind(Kind.HANDLE, Kind.DEAD_CONTEXT)
    return [loss for loss in _losses(keeper, is_written=False) if loss.name not in harmless]


def _losses_of_files(keeper: Keeper) -> list[Skipped]:
    losses = []
    for module, harm in keeper.harmful_imports.items():
        verb, _, path = harm.partition(" ")
        reason = f"importing `{module}` again, as a restore does, would {verb} it. Copy it first"
        losses.append(Skipped(path, reason))
    return losses


def _cause(error: BaseException) -> str:
    return first_line(error).rstrip(".")
