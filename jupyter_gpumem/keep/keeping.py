"""`release --keep`: have the variables written and checked, and stop if data would be lost."""

import contextlib
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import GpumemError
from ..holders.clock import Progress
from ..holders.roots import RootProvider
from ..interpreter import collector
from ..machine import folders
from ..move.progress import Meter
from ..pytorch import allocator
from ..results.actions import Release, Skipped
from ..results.fixes import Wording
from ..units import MIB
from . import files, messages
from .files import Identity
from .keeper import Keeper
from .pickling.losses import Kind
from .proof.prover import Prover

_SLOW_TO_SYNC = 128 * MIB


class _Refused(GpumemError):
    """The keep has stopped to avoid a loss. The message is complete."""


class WouldLoseData(_Refused):
    """The keep goes on only if the user agrees to `losses`."""

    def __init__(self, losses: Sequence[Skipped], wording: Wording) -> None:
        super().__init__(messages.would_lose_data(losses, wording))
        self.losses = losses


class Keeping:
    """One keep, or its dry run."""

    def __init__(
        self, roots: RootProvider, identity: Identity, wording: Wording, progress: Progress | None
    ) -> None:
        self._roots = roots
        self._identity = identity
        self._wording = wording
        self._progress = progress
        self._path = files.new_path(identity)

    def run(
        self, release: Release, cells: Sequence[str], accepted: Container[str] | None
    ) -> Release:
        """Add the keep to a planned release.

        `accepted` names the variables that the user agrees to lose. None stands for any.
        """
        allocator.refuse_during_a_capture()
        try:
            # On a dead context, collecting a pinned tensor would abort the process.
            with collector.paused():
                meter = Meter("Looking through the variables", None, self._progress)
                keeper = Keeper(self._roots, cells, meter.advance)
                if release.dry_run:
                    self._plan(keeper, prover=None)
                    keeper.forecast()
                else:
                    self._write(keeper, accepted)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(messages.KEEP_WAS_INTERRUPTED) from None
        except _Refused:
            raise
        except OSError as error:
            raise GpumemError(messages.could_not_write(error, self._path.parent)) from None
        except (RuntimeError, MemoryError, GpumemError) as error:
            raise GpumemError(messages.could_not_keep(error)) from None
        return self._result(release, keeper)

    def _plan(self, keeper: Keeper, prover: Prover | None) -> None:
        keeper.plan(prover)
        parked = [name for name, loss in keeper.lost.losses.items() if loss.is_parked]
        if parked and not allocator.sticky_error():  # After `resume`, these could be kept.
            raise _Refused(messages.must_resume_first(parked, self._wording))
        free = folders.free_space(self._path.parent)
        if keeper.least_bytes > free:
            raise OSError(messages.disk_is_too_small(keeper.least_bytes, free))

    def _write(self, keeper: Keeper, accepted: Container[str] | None) -> None:
        checking = Meter("Checking", None, self._progress)
        machinery = list(self._roots.machinery())
        prover = Prover(keeper.modules_to_import, machinery, checking.say_now_and_then)
        with contextlib.closing(prover):
            self._plan(keeper, prover)
            with files.creating(self._path) as file:
                writing = Meter("Writing the variables", keeper.estimated_bytes, self._progress)
                keeper.write(file, files.unfinished(self._path), prover, writing.advance)
                prover.close()  # Windows cannot rename a file that is open.
                self._refuse_to_lose_data(keeper, accepted)
                keeper.finish(file, self._identity.notebook)
                if keeper.estimated_bytes >= _SLOW_TO_SYNC:
                    checking.say("Syncing the file to the disk…")

    def _refuse_to_lose_data(self, keeper: Keeper, accepted: Container[str] | None) -> None:
        losses = _losses_that_need_consent(keeper)
        if accepted is not None and any(loss.name not in accepted for loss in losses):
            raise WouldLoseData(losses, self._wording)

    def _result(self, release: Release, keeper: Keeper) -> Release:
        if release.dry_run:
            file_size = keeper.estimated_bytes
        else:
            file_size = self._path.stat().st_size
            # An older file may be the only copy of data that the new file lacks.
            if not keeper.lost.of_kind(Kind.DATA, Kind.UNCHECKED, Kind.DEAD_CONTEXT):
                files.remove_restored(self._identity)
        return replace(
            release,
            kept=str(self._path),
            lost=tuple(_losses(keeper, is_written=not release.dry_run)),
            needs_force=bool(_losses_that_need_consent(keeper)),
            _kept_names=tuple(keeper.kept_names),
            _kept_bytes=file_size,
            _with_graphs=tuple(keeper.with_graphs),
            _not_kept=tuple(keeper.not_kept),
            _is_out_of_sight=folders.was_chosen_here(),
        )


def discard(release: Release) -> None:
    """Remove the file of a keep, because its kernel goes on running after all."""
    if release.kept and not release.dry_run:
        Path(release.kept).unlink(missing_ok=True)


def _losses(keeper: Keeper, is_written: bool) -> list[Skipped]:
    """Return the lost variables, and the user's files that a restore would destroy."""
    losses = [Skipped(name, reason) for name, reason in keeper.lost.reasons(is_written).items()]
    for module, harm in keeper.harmful_imports.items():
        losses.append(Skipped(harm.path, messages.import_would_harm(module, harm.verb)))
    return losses


def _losses_that_need_consent(keeper: Keeper) -> list[Skipped]:
    unavoidable = keeper.lost.of_kind(Kind.HANDLE, Kind.DEAD_CONTEXT)
    return [loss for loss in _losses(keeper, is_written=False) if loss.name not in unavoidable]
