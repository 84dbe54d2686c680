"""Run `clean`, `free`, `detach`, `offload` or `compact`: plan it, carry it out, and measure it."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import GpumemError
from ..holders import snapshot as snapshots
from ..holders import targets
from ..holders.plans import Planner
from ..pytorch import allocator, memory_map, moved, runtime, spilled
from ..results.actions import Reclaimed, Verb
from . import forecast, messages, placing
from .changes import Changes
from .mover import Mover
from .transaction import Transaction, complete_search


def reclaim(mover: Mover, verb: Verb, names: Sequence[str], dry_run: bool) -> Reclaimed:
    names = list(dict.fromkeys(names))
    if verb != "clean" and not names:
        raise GpumemError(messages.needs_a_name(verb, mover.wording))
    for name in names:
        targets.check_early(mover.roots, name)
    parked_before = moved.parked_bytes()
    spilled_before = spilled.total_bytes()
    with Transaction(verb, mover.progress) as transaction:
        changes = Changes(mover, verb, names)
        result = _plan(mover, changes)
        if dry_run:
            return result
        changes.copy_out(transaction)
        transaction.commit()
        left = changes.carry_out()
        spilled.give_back_free_ram()
        result = replace(
            result,
            dry_run=False,
            left=(*result.left, *left),
            _pinned_freed=changes.pinned_freed,
            _parked_freed=parked_before - moved.parked_bytes(),
            _spilled_freed=spilled_before - spilled.total_bytes(),
        )
        if not allocator.why_no_counters():
            freed, allocated_freed = transaction.freed()
            result = replace(result, freed=freed, allocated_freed=allocated_freed)
        return transaction.finish(result)


def _plan(mover: Mover, changes: Changes) -> Reclaimed:
    """Fill in the changes, and return the result that they are predicted to have."""
    if not runtime.started():
        _add_targets_without_a_map(mover, changes)
        return forecast.without_a_map(changes, freed=0)
    if memory_map.why_no_map() and changes.verb in ("clean", "free"):
        _add_targets_without_a_map(mover, changes)
        variables = list(map(targets.start_of, changes.names))
        changes.add_hidden(snapshots.hidden_references_without_a_map(mover.roots, variables))
        return forecast.without_a_map(changes, freed=None)

    with complete_search(mover, moved.parked(), with_spilled=True) as snapshot:
        variables = mover.roots.variable_names()
        named = [targets.resolve(snapshot, variables, name) for name in changes.names]
        changes.add_targets(named)
        planner = Planner(snapshot)
        plan = planner.plan(changes.verb, named)
        changes.add_plan(snapshot, plan)
        placing.check_copies(snapshot.blocks, plan)
        return forecast.Forecast(snapshot, plan, named, changes).result(planner)


def _add_targets_without_a_map(mover: Mover, changes: Changes) -> None:
    changes.add_targets([targets.without_a_map(mover.roots, name) for name in changes.names])
