"""Each command as a function that returns its result. Modules load when first needed."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from .errors import GpumemError

if TYPE_CHECKING:
    from .actions.kill import Killed
    from .actions.pick import Picked
    from .actions.reclaim import Command, Reclaimed
    from .actions.release import Release
    from .diagnosis.doctor import Checkup
    from .diagnosis.explain import Explanation
    from .holders.answer import Holders
    from .kernel.tracker import Tracker
    from .ledger.account import Account
    from .ledger.history import History
    from .ledger.residents import Residents

P = ParamSpec("P")
R = TypeVar("R")


def _tracker() -> Tracker:
    """The kernel's tracker, which starts now if the extension was not loaded."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        raise GpumemError("This works only in IPython or a Jupyter kernel.")
    from .kernel import tracker

    if tracker.active is None:
        shell.extension_manager.load_extension(__package__)
    assert tracker.active is not None
    return tracker.active


def _leaving_no_trace(function: Callable[P, R]) -> Callable[P, R]:
    """IPython keeps the last traceback, and our frames in it would keep the user's objects."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise

    return wrapper


def account() -> Account:
    """Where each card's memory is."""
    from .ledger import own_account

    return own_account.read()


def cells() -> History:
    """What each cell has done to memory, oldest first."""
    from .ledger.history import History

    return History(tuple(_tracker().cells))


@_leaving_no_trace
def why(name: str | None = None) -> Holders:
    """What holds the allocated memory, or one variable's part of it."""
    from .holders.report import find_holders

    tracker = _tracker()
    return find_holders(
        tracker.shell, tracker.gpu.origins, _as_names([name])[0] if name is not None else None
    )


def _as_names(names: Sequence[object]) -> list[str]:
    if not all(type(name) is str for name in names):
        raise GpumemError('Give the name of the variable, as in "model", and not its value.')
    return list(map(str, names))


def _reclaim(command: Command, names: Sequence[str], dry_run: bool) -> Reclaimed:
    from .actions.reclaim import reclaim

    return reclaim(_tracker().shell, command, _as_names(names), dry_run)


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
    """Delete these variables and IPython's hidden references to their memory."""
    return _reclaim("free", names, dry_run)


def release(*, dry_run: bool = False) -> Release:
    """End this process and its descendants. Only a dry run returns."""
    from .actions import release
    from .kernel import output
    from .views import cards

    shell = _tracker().shell
    result = release.plan(shell, dry_run)
    if not dry_run:
        output.show(shell, cards.release(result))
        release.carry_out(shell)
        raise release.Released
    return result


def _aliases() -> dict[int, int]:
    from .ledger import own_account
    from .probes import nvml_thread

    uses = own_account.uses()
    own = own_account.entry.identify(nvml_thread.read(), uses) if uses else None
    return {own: os.getpid()} if own else {}


def processes() -> Residents:
    """Who is on the cards."""
    from .ledger.residents import census
    from .probes import nvml_thread

    return census(nvml_thread.read(), _aliases())


def kill(pid: int, *, dry_run: bool = False) -> Killed:
    """End one of your own GPU processes, or the children that keep a dead one's memory."""
    from .actions.kill import kill

    return kill(pid, dry_run, aliases=_aliases())


def explain(text: str | None = None) -> Explanation:
    """The cause of the error in `text`, or of this kernel's last GPU error."""
    from .diagnosis.explain import Explanation, explain_text

    if text is not None:
        return explain_text(str(text))
    return _tracker().gpu.errors.last() or Explanation(
        None, summary="No cell has failed with a GPU error."
    )


def doctor() -> Checkup:
    """Check the set-up, without starting CUDA."""
    from .diagnosis.doctor import check_up

    return check_up()


def pick(count: int = 1) -> Picked:
    """Restrict this process to the freest cards. CUDA must not have started."""
    from .actions.pick import pick

    return pick(count, apply=True)


def quiet(level: str = "footers") -> dict[str, bool]:
    """Show no footers ("footers"), no warnings either ("all"), or both again ("off")."""
    if level not in ("footers", "all", "off"):
        raise GpumemError(f"quiet takes all or off, not {level!r}.")
    settings = _tracker().settings
    settings.footers, settings.warnings = level == "off", level != "all"
    return {"footers": settings.footers, "warnings": settings.warnings}


def widget() -> Any:
    """An ipywidget with this notebook's memory, and Clean and Release buttons."""
    from .kernel.widget import MemoryWidget

    return MemoryWidget(_tracker()).box
