"""Each command as a function that returns its result: thin calls on the current session."""

import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Callable, Container, Sequence
from typing import Any, ParamSpec, TypeVar

from .checkup import check_up
from .diagnosis import fix as fixing
from .display.wording import MAGICS, PYTHON
from .error_text.explain import explain_file, explain_text
from .errors import GpumemError
from .gpus import kill as killing
from .gpus import pick as picking
from .keep import release as releasing
from .keep import restore as restoring
from .keep import waiting
from .keep.keeping import Keeping, discard
from .keep.restore import Request
from .machine import gpu_processes, nvml_thread
from .move import park as parking
from .move import resume as resuming
from .move.reclaim import reclaim
from .peak.watch import Detail
from .pytorch import allocator, moved
from .results.accounts import Account, Residents
from .results.actions import (
    Killed,
    Parked,
    Picked,
    Reclaimed,
    Release,
    Restored,
    Resumed,
    Verb,
    Waiting,
)
from .results.cells import History
from .results.diagnoses import Checkup, Explanation, Fixed
from .results.fixes import Command, Wording
from .results.holders import Holders
from .session import Session
from .session.block import Watcher
from .session.script import Script
from .tracking import own_account

P = ParamSpec("P")
R = TypeVar("R")


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def current_session() -> Session:
    """In IPython this loads the extension if need be. In a script it patches and starts nothing."""
    if shell := _shell():
        shell.extension_manager.load_extension(__package__)
    if Session.current is None:
        Session.current = Session(Script())
    return Session.current


def _wording() -> Wording:
    return MAGICS if _shell() else PYTHON


def _leaving_no_trace(function: Callable[P, R]) -> Callable[P, R]:
    """IPython keeps the last traceback, and our frames in it would keep the user's objects."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        outer = sys.exc_info()[1]
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            ours: BaseException | None = error
            while ours is not None and ours is not outer:
                traceback.clear_frames(ours.__traceback__)
                ours = ours.__context__
            raise

    return wrapper


def _check_names(names: Sequence[object]) -> None:
    if not all(type(name) is str for name in names):
        raise GpumemError('Give the name of the variable, as in "model", and not its value.')


def _refuse_on_a_dead_context() -> None:
    allocator.refuse_during_a_capture()
    if error := allocator.sticky_error():
        keep = _wording().mention("release", "--keep")
        raise GpumemError(
            f"This process can no longer use the GPU or free memory there ({error}). Nothing was "
            f"changed. {keep} frees it all, and keeps the variables that are not on the GPU."
        )


def account() -> Account:
    """Where each card's memory is."""
    return own_account.read()


def cells() -> History:
    """What each cell has done to memory, oldest first."""
    return History(tuple(current_session().cells))


@_leaving_no_trace
def why(name: str | None = None) -> Holders:
    """What holds the allocated memory, or one variable's part of it."""
    if name is not None:
        _check_names([name])
    session = current_session()
    return session.finder.find(name, progress=session.frontend.show_progress)


def _reclaim(verb: Verb, names: Sequence[str], dry_run: bool) -> Reclaimed:
    _check_names(names)
    if not dry_run:
        _refuse_on_a_dead_context()
    return reclaim(current_session().mover, verb, names, dry_run)


@_leaving_no_trace
def clean(*, dry_run: bool = False) -> Reclaimed:
    """Drop the output history, tracebacks and cycles that hold GPU memory; empty the cache."""
    return _reclaim("clean", (), dry_run)


@_leaving_no_trace
def detach(*names: str, dry_run: bool = False) -> Reclaimed:
    """Keep the values under these names, and drop their autograd graphs."""
    return _reclaim("detach", names, dry_run)


@_leaving_no_trace
def compact(*names: str, dry_run: bool = False) -> Reclaimed:
    """Copy the tensors under these names out of the storages or segments that they pin."""
    return _reclaim("compact", names, dry_run)


@_leaving_no_trace
def offload(*names: str, dry_run: bool = False) -> Reclaimed:
    """Move every tensor under these names to the CPU, in place."""
    return _reclaim("offload", names, dry_run)


@_leaving_no_trace
def free(*names: str, dry_run: bool = False) -> Reclaimed:
    """Delete these variables and the hidden references to their memory."""
    return _reclaim("free", names, dry_run)


@_leaving_no_trace
def park(*, dry_run: bool = False) -> Parked:
    """Move all of this process's tensors off the cards, until `resume`."""
    if not dry_run:
        _refuse_on_a_dead_context()
    return parking.park(current_session().mover, dry_run)


@_leaving_no_trace
def resume(*names: str, dry_run: bool = False) -> Resumed:
    """Bring back what `park` or `offload` moved: all of it, or what is under these names."""
    _check_names(names)
    if moved.entries() and not dry_run:
        _refuse_on_a_dead_context()
    return resuming.resume(current_session().mover, names, dry_run)


@_leaving_no_trace
def release(*, dry_run: bool = False, keep: bool = False, force: bool = False) -> Release:
    """End this process and its descendants. Only a dry run returns.

    With `keep`, the variables are written to disk first, for `restore`. It stops if data would be
    lost, unless `force` is given.
    """
    result, frontend = prepare_release(dry_run, keep, force), current_session().frontend
    if not dry_run:
        frontend.show(result)
        frontend.end_process()
    return result


@_leaving_no_trace
def prepare_release(
    dry_run: bool, keep: bool, force: bool = False, accepted: Container[str] = ()
) -> Release:
    """All of a release but its report and the end. `accepted` is `force` for some variables."""
    session = current_session()
    frontend, begun = session.frontend, session.begun
    if force and not keep:
        together = frontend.wording.mention("release", "--keep", "--force")
        raise GpumemError(f"Nothing was released: to force a keep, run {together}.")
    result = releasing.plan(frontend.roots, dry_run)
    result = dataclasses.replace(result, waiting=session.look_for_kept_files().files)
    if not dry_run:
        releasing.flush_files(frontend.roots)
    if not keep:
        return result
    keeping = Keeping(frontend.roots, frontend.identity(), frontend.wording, frontend.show_progress)
    result = keeping.run(result, frontend.cells(), None if force else accepted)
    if session.begun != begun and not dry_run:  # It ran in another subshell.
        discard(result)
        raise GpumemError("A cell has run while the variables were written. Nothing was ended.")
    return result


@_leaving_no_trace
def restore(
    path: str | os.PathLike[str] | None = None,
    *,
    dry_run: bool = False,
    replace: bool = False,
    list: bool = False,
) -> Restored | Waiting:
    """Read back the variables that a release has kept: this notebook's newest, or this file's.

    With `replace`, it also overwrites variables that exist. With `list`, it restores nothing, and
    returns every file that is waiting.
    """
    if list and (path is not None or replace):
        raise GpumemError(
            "--list only shows the waiting files. It takes no path, and no --replace."
        )
    if list:
        return waiting.everyones()
    session = current_session()
    frontend = session.frontend
    request = Request(frontend.roots, frontend.identity(), frontend.wording, dry_run, replace)
    try:
        return restoring.restore(path, request, frontend.show_progress)
    finally:
        session.look_for_kept_files()


def watch(*, lines: bool = False, layers: bool = False) -> Watcher:
    """Report on a `with` block as `%%gpuwatch` does on a cell. Afterwards it has a `result`."""
    return Watcher(current_session(), Detail(lines, layers))


def processes() -> Residents:
    """Who is on the cards."""
    reading = nvml_thread.read()
    return gpu_processes.identify(reading, own_account.aliases(reading))


def kill(pid: int, *, dry_run: bool = False) -> Killed:
    """End one of your own GPU processes, or the children that keep a dead one's memory."""
    aliases = own_account.aliases(nvml_thread.read())
    return killing.kill(pid, _wording(), dry_run, aliases=aliases)


def explain(text: str | None = None, *, file: str | os.PathLike[str] | None = None) -> Explanation:
    """The cause of the error in `text` or in a file, or else of this process's last GPU error."""
    if text is not None and file is not None:
        raise GpumemError("Give explain either a file or pasted text, and not both.")
    if file is not None:
        return explain_file(file, _wording())
    if text is not None:
        return explain_text(str(text), _wording())
    session = current_session()
    diagnoser = session.diagnoser
    # No span has seen an error that is being handled now, or one from before the session.
    if (error := sys.exc_info()[1]) is not None:
        diagnoser.diagnose(error, session.span_here())
    elif diagnoser.last is None and (error := getattr(sys, "last_value", None)):
        diagnoser.diagnose(error)
    return diagnoser.last or Explanation(None, summary="Nothing has failed with a GPU error.")


@_leaving_no_trace
def fix(number: int = 1, *, dry_run: bool = False) -> Fixed:
    """Carry out a remedy of the last diagnosis. It changes none of your cells or files."""
    session = current_session()
    frontend = session.frontend
    mender = fixing.Mender(session.diagnoser, frontend.roots.namespace, _run, frontend.wording)
    result = mender.preview(number) if dry_run else mender.carry_out(number)
    if not dry_run and result.cells and result._is_new:
        frontend.offer_cell(fixing.as_one_cell(result.cells))
    return result


def _run(command: Command) -> object:
    functions = (clean, compact, detach, free, kill, offload, park, resume)
    by_name: dict[str, Callable[..., object]] = {each.__name__: each for each in functions}
    return by_name[command.verb](*command.targets)


def doctor() -> Checkup:
    """Check the set-up, without starting CUDA."""
    return check_up(_wording())


def pick(count: int = 1) -> Picked:
    """Restrict this process to the freest cards. CUDA must not have started."""
    return picking.pick(count, apply=True)


def quiet(level: str = "footers") -> dict[str, bool]:
    """Show no footers ("footers"), no warnings either ("all"), or both again ("off")."""
    if level not in ("footers", "all", "off"):
        raise GpumemError(f"quiet takes all or off, not {level!r}.")
    settings = current_session().frontend.settings
    settings.footers = level == "off"
    if level != "footers":
        settings.warnings = level == "off"
    return {"footers": settings.footers, "warnings": settings.warnings}
