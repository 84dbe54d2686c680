"""Each command as a function that returns its result.

These are thin calls on the current session. Each imports its feature when it is first called.
"""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Container, Sequence
from dataclasses import replace as with_changes
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from .errors import GpumemError
from .interpreter.collector import first_use
from .machine import nvml_thread
from .pytorch import allocator, moved, spilled
from .results.cells import History
from .results.diagnoses import Explanation
from .session.frontend import Detail
from .session.session import Session
from .session.wording import MAGICS, PYTHON
from .tracking import own_account

if TYPE_CHECKING:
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
    from .results.diagnoses import Checkup, Fixed
    from .results.fixes import Command, Wording
    from .results.holders import Holders
    from .session.block import Watcher
    from .session.spill_block import SpillBlock

P = ParamSpec("P")
R = TypeVar("R")


def _shell() -> Any:
    if "IPython" not in sys.modules:
        return None
    return sys.modules["IPython"].get_ipython()


def current_session() -> Session:
    """In IPython this loads the extension if need be. In a script it patches and starts nothing."""
    shell = _shell()
    if shell:
        shell.extension_manager.load_extension(__package__)
    if Session.current is None:
        with first_use():
            from .session.script import Script

        Session.current = Session(Script())
    return Session.current


def _wording() -> Wording:
    return MAGICS if _shell() else PYTHON


def _leaving_no_trace(function: Callable[P, R]) -> Callable[P, R]:
    """IPython keeps the last traceback, and our frames in it would keep the user's objects."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        callers_error = sys.exc_info()[1]
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            our_error: BaseException | None = error
            while our_error is not None and our_error is not callers_error:
                traceback.clear_frames(our_error.__traceback__)
                our_error = our_error.__context__
            raise

    return wrapper


def _check_names(names: Sequence[object]) -> None:
    if not all(type(name) is str for name in names):
        raise GpumemError('Give the name of the variable, as in "model", and not its value.')


def _refuse_on_a_dead_context() -> None:
    allocator.refuse_during_a_capture()
    error = allocator.sticky_error()
    if error:
        keep = _wording().mention("release", "--keep")
        raise GpumemError(
            f"This process can no longer use the GPU or free memory there ({error}). Nothing was "
            f"changed. {keep} frees it all, and keeps the variables that are not on the GPU."
        )


def account() -> Account:
    """Where each GPU's memory is."""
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
    with first_use():
        from .move.reclaim import reclaim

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
    """Copy the tensors under these names out of the larger blocks of memory that they hold."""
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
    """Move all of this process's tensors off the GPUs, until `resume`."""
    with first_use():
        from .move import park as parking

    if not dry_run:
        _refuse_on_a_dead_context()
    return parking.park(current_session().mover, dry_run)


@_leaving_no_trace
def resume(*names: str, dry_run: bool = False) -> Resumed:
    """Bring back parked, offloaded and spilled tensors: all, or those under these names."""
    with first_use():
        from .move import resume as resuming

    _check_names(names)
    if (moved.entries() or spilled.pools) and not dry_run:
        _refuse_on_a_dead_context()
    return resuming.resume(current_session().mover, names, dry_run)


@_leaving_no_trace
def release(*, dry_run: bool = False, keep: bool = False, force: bool = False) -> Release:
    """End this process and its descendants. Only a dry run returns.

    With `keep`, the variables are written to disk first, for `restore`. It stops if data would be
    lost, unless `force` is given.
    """
    result = prepare_release(dry_run, keep, force)
    if not dry_run:
        frontend = current_session().frontend
        frontend.show(result)
        frontend.end_process()
    return result


@_leaving_no_trace
def prepare_release(
    dry_run: bool, keep: bool, force: bool = False, accepted: Container[str] = ()
) -> Release:
    """Do all of a release but its report and the end.

    `accepted` names the variables that the user agrees to lose, and `force` stands for any.
    """
    with first_use():
        from .keep import release as releasing
        from .keep.keeping import Keeping, discard

    session = current_session()
    frontend = session.frontend
    spans_at_the_start = session.begun
    if force and not keep:
        together = frontend.wording.mention("release", "--keep", "--force")
        raise GpumemError(f"Nothing was released: to force a keep, run {together}.")
    result = releasing.plan(frontend.roots, dry_run)
    result = with_changes(result, waiting=session.waiting_files().files)
    if not dry_run:
        releasing.flush_files(frontend.roots)
    if not keep:
        return result
    keeping = Keeping(frontend.roots, frontend.identity(), frontend.wording, frontend.show_progress)
    result = keeping.run(result, frontend.cells(), None if force else accepted)
    # A cell can run meanwhile in another subshell.
    if session.begun != spans_at_the_start and not dry_run:
        discard(result)
        raise GpumemError(
            "A cell has run while the variables were written. Nothing was ended. "
            "Try again when no cell is running."
        )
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
    with first_use():
        from .keep import restore as restoring
        from .keep import waiting

    if list and (path is not None or replace):
        raise GpumemError(
            "--list only shows the waiting files. It takes no path, and no --replace."
        )
    if list:
        return waiting.everyones()
    frontend = current_session().frontend
    request = restoring.Request(
        frontend.roots, frontend.identity(), frontend.wording, dry_run, replace
    )
    return restoring.restore(path, request, frontend.show_progress)


def watch(*, lines: bool = False, layers: bool = False) -> Watcher:
    """Report on a `with` block as `%%gpuwatch` does on a cell. Afterwards it has a `result`."""
    with first_use():
        from .session.block import Watcher

    return Watcher(current_session(), Detail(lines, layers))


def spill() -> SpillBlock:
    """Let a `with` block use more than the GPU has, as `%%gpuspill` lets a cell.

    Afterwards it has a `result`.
    """
    with first_use():
        from .session.spill_block import SpillBlock

    return SpillBlock(current_session())


def processes() -> Residents:
    """Who is on the GPUs."""
    with first_use():
        from .machine import gpu_processes

    reading = nvml_thread.read()
    return gpu_processes.identify(reading, own_account.aliases(reading))


def kill(pid: int, *, dry_run: bool = False) -> Killed:
    """End one of your own GPU processes, or the children that keep a dead one's memory."""
    with first_use():
        from .gpus import kill as killing

    aliases = own_account.aliases(nvml_thread.read())
    return killing.kill(pid, _wording(), dry_run, aliases=aliases)


def explain(text: str | None = None, *, file: str | os.PathLike[str] | None = None) -> Explanation:
    """The cause of the error in `text` or in a file, or else of this process's last GPU error."""
    with first_use():
        from .error_text.explain import explain_file, explain_text

    if text is not None and file is not None:
        raise GpumemError("Give explain either a file or pasted text, and not both.")
    if file is not None:
        return explain_file(file, _wording())
    if text is not None:
        return explain_text(str(text), _wording())
    return _explain_the_last_error(current_session())


def _explain_the_last_error(session: Session) -> Explanation:
    """No span has seen an error that is being handled now, or one from before the session."""
    diagnoser = session.diagnoser
    error = sys.exc_info()[1]
    if error is not None:
        diagnoser.diagnose(error, session.span_here())
    elif diagnoser.last is None:
        error = getattr(sys, "last_value", None)
        if error is not None:
            diagnoser.diagnose(error)
    return diagnoser.last or Explanation(None, summary="Nothing has failed with a GPU error.")


@_leaving_no_trace
def fix(number: int = 1, *, dry_run: bool = False) -> Fixed:
    """Carry out a remedy of the last diagnosis. It changes none of your cells or files."""
    with first_use():
        from .diagnosis.fix import as_one_cell

    result = prepare_fix(number, dry_run)
    if result.cells and result._is_new and not dry_run:
        current_session().frontend.offer_cell(as_one_cell(result.cells))
    return result


@_leaving_no_trace
def prepare_fix(number: int, dry_run: bool) -> Fixed:
    """Do all of a fix but put the corrected cell into the notebook."""
    with first_use():
        from .diagnosis import fix as fixing

    session = current_session()
    frontend = session.frontend
    mender = fixing.Mender(session.diagnoser, frontend.roots.namespace, _run, frontend.wording)
    if dry_run:
        return mender.preview(number)
    return mender.carry_out(number)


def _run(command: Command) -> object:
    functions: dict[str, Callable[..., object]] = {
        function.__name__: function
        for function in (clean, compact, detach, free, kill, offload, park, resume)
    }
    return functions[command.verb](*command.targets)


def doctor() -> Checkup:
    """Check the set-up, without starting CUDA."""
    with first_use():
        from .checkup import check_up

    return check_up(_wording())


def pick(count: int = 1) -> Picked:
    """Restrict this process to the freest GPUs. CUDA must not have started."""
    with first_use():
        from .gpus import pick as picking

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
