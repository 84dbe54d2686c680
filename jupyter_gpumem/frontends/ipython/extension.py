"""Load and unload the extension: its session, hooks, magics and settings."""

from typing import Any, NamedTuple

from ... import api
from ...errors import GpumemError, logging_our_faults
from ...pytorch import moved
from ...session.session import Session
from .frontend import ShellFrontend
from .hooks import Hooks
from .magics import GpuMemMagics


class Extension(NamedTuple):
    """The parts of the extension while it is loaded."""

    frontend: ShellFrontend
    hooks: Hooks
    magics: GpuMemMagics


_loaded: Extension | None = None


def loaded() -> Extension:
    """Return the extension, and load it first if need be."""
    api.current_session()
    if _loaded is None:
        raise GpumemError("This works only in IPython or a Jupyter kernel.")
    return _loaded


def before_statement(key: int) -> None:
    if _loaded is not None:
        _loaded.hooks.waking.before_statement(key)


def load(shell: Any) -> None:
    global _loaded
    if _loaded is not None:
        return
    frontend = ShellFrontend(shell)
    hooks = Hooks(frontend)
    _loaded = Extension(frontend, hooks, GpuMemMagics(frontend, hooks))
    Session.current = frontend.session
    shell.configurables.append(frontend.settings)
    shell.register_magics(_loaded.magics)
    frontend.session.start()
    frontend.session.greet()
    hooks.install()
    frontend.settings.observe(lambda _: frontend.idle.reschedule(), "park_after_minutes")
    frontend.idle.reschedule()
    with logging_our_faults():
        frontend.panel.state.start()


def unload(shell: Any) -> None:
    global _loaded
    if _loaded is None:
        return
    frontend, hooks, magics = _loaded
    _loaded = None
    Session.current = None
    hooks.remove()
    frontend.idle.stop()
    frontend.waker.wake_if_possible(moved.parked())  # No later cell would wake them.
    frontend.panel.retire_the_widget()
    frontend.panel.state.stop()
    frontend.session.stop()
    shell.magics_manager.registry.pop(GpuMemMagics.__name__, None)
    for kind, table in magics.magics.items():
        for name in table:
            shell.magics_manager.magics[kind].pop(name, None)
    ours = (frontend.settings, magics)
    shell.configurables[:] = [other for other in shell.configurables if other not in ours]
