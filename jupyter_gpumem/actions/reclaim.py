"""`clean`, `free`, `detach`, `offload` and `compact`: plan, carry out, and measure."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import GpumemError, InterruptedTooLate
from ..heap import moved_holders, targets
from ..heap import snapshot as snapshots
from ..heap.clock import Clock, Progress
from ..heap.plans import Planner
from ..heap.roots import RootProvider
from ..interpreter import interrupts
from ..pytorch import allocator, memory_map, moved, runtime
from ..results.actions import Reclaimed, Verb
from ..units import listed
from . import forecast, room
from .changes import Changes


def reclaim(
    roots: RootProvider,
    verb: Verb,
    names: Sequence[str],
    dry_run: bool,
    progress: Progress | None = None,
) -> Reclaimed:
    """All that is slow or can fail comes before the first change, and no interrupt after it."""
    names = list(dict.fromkeys(names))
    if verb != "clean" and not names:
        raise GpumemError(f"{verb} needs the name of at least one variable.")
    for name in names:
        targets.check_early(roots, name)
    allocator.refuse_during_a_capture()
    before, parked_before = allocator.counters(), moved.parked_bytes()
    try:
        changes, result = _plan(roots, verb, names, progress)
        if dry_run:
            return result
        changes.copy_to_host()
        changes.refuse_if_in_use(before)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"{verb} has changed nothing.") from None
    with interrupts.deferred() as interrupted:
        left = changes.commit()
        result = replace(
            result,
            dry_run=False,
            left=(*result.left, *left),
            _pinned_freed=changes.pinned_freed,
            _parked_freed=parked_before - moved.parked_bytes(),
        )
        if not allocator.why_no_counters():
            old, new = allocator.total(before), allocator.total(allocator.counters())
            freed, allocated_freed = old.reserved - new.reserved, old.allocated - new.allocated
            result = replace(result, freed=freed, allocated_freed=allocated_freed)
    if interrupted.is_set():
        changed = listed(result.dropped, 20) or "nothing"
        raise InterruptedTooLate(
            f"{verb} had gone too far to stop, and has changed {changed}.", result
        )
    return result


def _plan(
    roots: RootProvider, verb: Verb, names: list[str], progress: Progress | None
) -> tuple[Changes, Reclaimed]:
    changes = Changes(roots, verb, names)
    if not runtime.started() or (memory_map.why_no_map() and verb in ("clean", "free")):
        changes.add_targets([targets.without_a_map(roots, name) for name in names])
        if not runtime.started():
            return changes, forecast.without_a_map(changes, freed=0)
        starts = [targets.start_of(name) for name in names]
        changes.add_hidden(snapshots.hidden_references_without_a_map(roots, starts))
        return changes, forecast.without_a_map(changes, freed=None)
    if verb not in ("clean", "free"):
        _refuse_if_parked(roots, names)
    with snapshots.take(roots, Clock(progress=progress)) as snapshot:
        if not snapshot.complete:
            raise GpumemError("Another thread is in a long backward pass. Try again after it.")
        named = [targets.resolve(snapshot, roots.variable_names(), name) for name in names]
        changes.add_targets(named)
        planner = Planner(snapshot)
        plan = planner.plan(verb, named)
        changes.add_plan(snapshot, plan)
        if verb in ("clean", "free"):
            changes.add_hidden(moved_holders.hidden_references(roots, names))
        room.check_host(changes.host_bytes)
        room.check_cards(snapshot.blocks, plan)
        return changes, forecast.of_plan(snapshot, planner, plan, named, changes)


def _refuse_if_parked(roots: RootProvider, names: list[str]) -> None:
    for name in names:
        if moved_holders.parked_holders(roots, name, Clock()):
            raise GpumemError(f"{name} is parked, so it is off the card already. Resume it first.")
