"""`clean`, `free`, `detach`, `offload` and `compact`: carry out a plan, and measure the result."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import psutil

from ..errors import GpumemError
from ..holders import blocks
from ..holders.plans import Plan, Planner
from ..holders.report import unknown_name
from ..holders.roots import Root, Source
from ..holders.survey import Survey, slots_holding_tensors, surveyed
from ..ledger import cache
from ..probes import allocator, pytorch
from ..probes.shell import Shell, Slot, in_whole_groups, variable_names
from ..units import MIB, counted, listed, size
from . import relocate

Command = Literal["clean", "free", "detach", "offload", "compact"]


@dataclass(frozen=True)
class StillHeld:
    path: str
    bytes: int


@dataclass(frozen=True)
class Reclaimed:
    command: Command
    dry_run: bool
    freed: int | None
    allocated_freed: int | None
    dropped: tuple[str, ...]
    still_held_by: tuple[StillHeld, ...] = ()
    ends_debug: bool = False


@dataclass
class _Work:
    """A plan in terms of objects, which outlives its survey."""

    slots: list[Slot]
    detached: list[Any]
    moved: list[Any]
    trimmed: set[int]
    dropped: list[str]
    still_held: tuple[StillHeld, ...] = ()
    freed: int | None = None
    allocated_freed: int | None = None


def reclaim(shell: Shell, command: Command, names: Sequence[str], dry_run: bool) -> Reclaimed:
    names = list(dict.fromkeys(names))
    if command != "clean" and not names:
        raise GpumemError(f"{command} needs the name of at least one variable.")
    known = variable_names(shell)
    for name in names:
        if name not in known:
            raise unknown_name(name, known)
    before = allocator.counters()
    work = _prepare(shell, command, names)
    dropped = (*(names if command == "free" else ()), *work.dropped)
    ends_debug = any(slot.sort == "traceback" for slot in work.slots)
    if not dry_run:
        _carry_out(shell, command, names, work)
        if not allocator.blind_spot():
            pairs = list(zip(before, allocator.counters(), strict=False))
            work.freed = sum(old.reserved - new.reserved for old, new in pairs)
            work.allocated_freed = sum(old.allocated - new.allocated for old, new in pairs)
    return Reclaimed(
        command, dry_run, work.freed, work.allocated_freed, dropped, work.still_held, ends_debug
    )


def _prepare(shell: Shell, command: Command, names: list[str]) -> _Work:
    if not pytorch.started():
        return _Work([], [], [], set(), [], freed=0, allocated_freed=0)
    if blocks.obstacle() and command in ("clean", "free"):
        return _without_a_map(shell, names)
    with blocks.mapped() as mapped, surveyed(shell, mapped) as survey:
        graph, planner = survey.graph, Planner(survey)
        roots = [root for root in graph.roots_from(Source.VARIABLE) if root.label in names]
        plan = planner.clean() if command == "clean" else planner.for_command(command)(roots)
        _check_host_memory(survey, plan)
        slots = in_whole_groups(shell, [root.slot for root in plan.hidden if root.slot])
        changed = graph.roots_above([*plan.detached, *plan.moved])
        dropped = [name for name in names if any(r.label == name for r in changed)]
        dropped += sorted({slot.label for slot in slots})
        dropped += [graph.garbage.label] if graph.garbage else []
        released = cache.split(survey.blocks.segments, plan.freed).releasable
        return _Work(
            slots=slots,
            detached=[graph.objects[key] for key in plan.detached],
            moved=[graph.objects[key] for key in plan.moved],
            trimmed=plan.trimmed,
            dropped=dropped,
            still_held=_still_held(survey, command, roots, plan),
            freed=released - cache.segments_for(plan.added) if plan.certain else None,
            allocated_freed=planner.net_bytes(plan) if plan.certain else None,
        )


def _without_a_map(shell: Shell, names: list[str]) -> _Work:
    """Nothing can be predicted, but the hidden references to GPU tensors can still be found."""
    slots = in_whole_groups(shell, slots_holding_tensors(shell, names))
    return _Work(slots, [], [], set(), sorted({slot.label for slot in slots}))


def _check_host_memory(survey: Survey, plan: Plan) -> None:
    copied = {survey.graph.block_of[key] for key in plan.moved} - plan.trimmed
    needed, available = survey.blocks.bytes_of(copied), psutil.virtual_memory().available
    if needed > available:
        raise GpumemError(f"That needs {size(needed)} of host RAM, and {size(available)} is free.")


def _still_held(
    survey: Survey, command: Command, roots: list[Root], plan: Plan
) -> tuple[StillHeld, ...]:
    """Who else keeps the memory that the names were to let go of."""
    graph = survey.graph
    kept = graph.blocks_under(roots) - plan.freed
    if command != "free":  # a graph leads to weights too, which nobody expects to go with it
        moved = {graph.block_of[key] for key in plan.moved}
        kept -= graph.blocks_outside_graphs() - moved
    held: dict[str, int] = {}
    gone = {*roots, *plan.hidden, graph.garbage}
    for root in graph.roots_holding(kept)[:200]:
        if root not in gone:
            label = root.label or "something that Python cannot see"
            share = survey.blocks.bytes_of(graph.blocks_under([root], plan.cuts) & kept)
            held[label] = max(held.get(label, 0), share)
    least = min(MIB, survey.blocks.bytes_of(graph.blocks_under(roots)) // 10)
    ranked = sorted(held.items(), key=lambda item: (-item[1], item[0]))
    return tuple(StillHeld(path, n) for path, n in ranked if n > least)


def _carry_out(shell: Shell, command: Command, names: list[str], work: _Work) -> None:
    groups: list[relocate.Group] = []
    try:
        if work.detached or work.moved:
            relocate.drop_graphs(work.detached)
            groups = relocate.grouped(work.moved, work.trimmed)
            relocate.to_host(groups, work.trimmed)
        for slot in work.slots:
            slot.drop()
        for name in names if command == "free" else ():
            shell.user_ns.pop(name, None)
        _collect()
        allocator.empty_cache()
    finally:
        stranded = relocate.back_to_cards(groups) if command == "compact" and groups else 0
    if stranded:
        raise GpumemError(
            f"The card had no room to take back {counted(stranded, 'tensor')} of "
            f"{listed(names)}. The values are safe, on the CPU."
        )


def _collect() -> None:
    """A cycle that an autograd graph keeps is freed only by the pass after the graph's own."""
    for _ in range(4):
        before = allocator.counters()
        if not gc.collect() or allocator.counters() == before:
            return
