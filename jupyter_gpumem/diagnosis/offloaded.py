"""Recognise a device mismatch that our own move to the CPU has caused."""

import traceback
from dataclasses import replace

from ..heap import frame_reach, targets
from ..heap import snapshot as snapshots
from ..heap.clock import Clock
from ..heap.holders import AUTOMATIC_SECONDS
from ..heap.roots import RootProvider
from ..pytorch import moved
from ..results.diagnoses import Explanation, Remedy
from ..results.fixes import Command, Fix, Wording
from ..units import listed


def explanation(
    found: Explanation, error: BaseException, roots: RootProvider, wording: Wording
) -> Explanation | None:
    """None unless the failed code could get at tensors that were moved."""
    on_cpu = {handle: entry for handle, entry in moved.entries().items() if entry.copy is None}
    if not on_cpu or "numpy" in str(error):
        return None
    clock, passing = Clock(AUTOMATIC_SECONDS), [id(error)]
    with snapshots.take_moved(roots, on_cpu, clock, passing) as snapshot:
        stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        reached = [on_cpu[handle] for handle in frame_reach.blocks_in_reach(snapshot, stack)]
    if not reached:
        return None
    names = sorted({name for entry in reached for name in entry.names})
    is_parked = any(entry.is_parked for entry in reached)
    if is_parked or not set(map(targets.start_of, names)) <= set(roots.variable_names()):
        names = []
    what = listed([f"`{name}`" for name in names]) or "some of them"
    mover = wording.mention("park" if is_parked else "offload")
    if not any(entry.is_parked or entry.names for entry in reached):
        mover = wording.mention("restore")
    fix = Fix((Command("resume", tuple(names)),))
    return replace(
        found,
        summary=f"One operation got tensors on different devices: {mover} moved {what} to the CPU.",
        advice=(f"Run {wording.in_a_sentence(fix)}, and then the cell again.",),
        remedies=(Remedy(0, "Run this, and then the cell again.", wording.code(fix)),),
    )
