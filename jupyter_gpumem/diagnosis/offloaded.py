"""Recognise a device mismatch that our own move to the CPU has caused."""

import traceback

from ..holders import reach, targets
from ..holders.roots import RootProvider
from ..pytorch import moved
from ..results.fixes import Command, Fix, Wording
from ..units import listed


def undoing(error: BaseException, roots: RootProvider, wording: Wording) -> tuple[str, Fix] | None:
    """The summary, and the step that mends it. None unless the code could get at moved tensors."""
    on_cpu = {handle: entry for handle, entry in moved.entries().items() if not entry.is_parked}
    if not on_cpu or "numpy" in str(error):
        return None
    with reach.exploring(roots, on_cpu, on_cpu) as walk:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            walk.add_frame(frame)
    reached = [on_cpu[handle] for handle in walk.reached.blocks]
    if not reached:
        return None
    names = sorted({name for entry in reached for name in entry.names})
    mover = wording.mention("offload" if names else "restore")
    if not set(map(targets.start_of, names)) <= set(roots.variable_names()):
        names = []
    what = listed([f"`{name}`" for name in names]) or "some of them"
    summary = f"One operation got tensors on different devices: {mover} moved {what} to the CPU."
    return summary, Fix((Command("resume", tuple(names)),))
