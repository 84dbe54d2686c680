"""`clean`, `free`, `detach`, `offload` and `compact`: plan, carry out, and measure."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import GpumemError
from ..holders import snapshot as snapshots
from ..holders import targets
from ..holders.plans import Planner
from ..pytorch import allocator, memory_map, moved, runtime
from ..results.actions import Reclaimed, Verb
from . import forecast, placing
from .changes import Changes
from .mover import Mover
from .transaction import Transaction


def reclaim(mover: Mover, verb: Verb, names: Sequence[str], dry_run: bool) -> Reclaimed:
    names = list(dict.fromkeys(names))
    if verb != "clean" and not names:
        raise GpumemError(f"{verb} needs the name of at least one variable.")
    for name in names:
        targets.check_early(mover.roots, name)
    parked_before = moved.parked_bytes()
    with Transaction(verb, mover.progress) as transaction:
        changes = Changes(mover, verb, names)
        result = _plan(mover, changes)
        if dry_run:
            return result
        changes.copy_out(transaction)
        transaction.commit()
        left = changes.carry_out()
        result = replace(
            result,
            dry_run=False,
            left=(*result.left, *left),
            _pinned_freed=changes.pinned_freed,
            _parked_freed=parked_before - moved.parked_bytes(),
        )
        if not allocator.why_no_counters():
            freed, allocated_freed = transaction.freed()
            result = replace(result, freed=freed, allocated_freed=allocated_freed)
        return transaction.finish(result)


def _plan(mover: Mover, changes: Changes) -> Reclaimed:
    roots, verb, names = mover.roots, changes.verb, changes.names
    if not runtime.started() or (memory_map.why_no_map() and verb in ("clean", "free")):
        changes.add_targets([targets.without_a_map(roots, name) for name in names])
        if not runtime.started():
            return forecast.without_a_map(changes, freed=0)
        starts = [targets.start_of(name) for name in names]
        changes.add_hidden(snapshots.hidden_references_without_a_map(roots, starts))
        return forecast.without_a_map(changes, freed=None)
    with mover.search(moved.parked()) as snapshot:
        named = [targets.resolve(snapshot, roots.variable_names(), name) for name in names]
        changes.add_targets(named)
        planner = Planner(snapshot)
        plan = planner.plan(verb, named)
        changes.add_plan(snapshot, plan)
        placing.check_copies(snapshot.blocks, plan)
        return forecast.of_plan(snapshot, planner, plan, named, changes)
