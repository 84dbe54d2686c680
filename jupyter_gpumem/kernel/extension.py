"""Load and unload: the tracker, the magics and the settings."""

from typing import Any

from . import tracker, watch
from .magics import GpuMemMagics
from .settings import GpuMem


def load(shell: Any) -> None:
    if tracker.active is not None:
        return
    settings = GpuMem(parent=shell)
    tracker.active = tracker.Tracker(shell, settings)
    shell.configurables.append(settings)
    shell.register_magics(GpuMemMagics(shell, tracker.active))
    shell.input_transformers_cleanup.append(watch.strip_magic)
    tracker.active.start()


def unload(shell: Any) -> None:
    if tracker.active is None:
        return
    leaving, tracker.active = tracker.active, None
    leaving.stop()
    magics = shell.magics_manager.registry.pop(GpuMemMagics.__name__, None)
    for kind, name in (("line", "gpumem"), ("cell", "gpumem"), ("cell", "gpuwatch")):
        shell.magics_manager.magics[kind].pop(name, None)
    ours = (leaving.settings, magics)
    shell.configurables[:] = [each for each in shell.configurables if each not in ours]
    transformers = shell.input_transformers_cleanup
    transformers[:] = [each for each in transformers if each is not watch.strip_magic]
