"""Room that was there, and that PyTorch could not have: other processes, a limit, and gaps."""

import os
from collections.abc import Iterator, Sequence

from ...machine import frameworks
from ...pytorch import allocator_settings
from ...results.accounts import DeviceAccount, Resident
from ...results.fixes import Command, Fix
from ...results.holders import GRAPH, Holders
from ...units import GIB, listed, size
from .findings import Finding, Proposal
from .evidence import Scene

_LARGEST_CONTEXT = int(1.25 * GIB)


def held_by_others(
    scene: Scene, card: DeviceAccount | None, neighbours: Sequence[Resident]
) -> Iterator[Finding]:
    """This kernel's own context is no part of it."""
    facts, mention = scene.facts, scene.wording.mention
    outside = facts.get("total", 0) - facts.get("free", 0) - facts.get("reserved", scene.room)
    named = sum(process.bytes or 0 for process in neighbours)
    in_this_process = (card.overhead or 0) if card else 0
    if named >= scene.room / 10:
        names = listed([_name_of(process) for process in neighbours])
        verb = "holds" if len(neighbours) == 1 else "hold"
        proposals = list(_for_processes(scene, neighbours))
        yield Finding(f"{names} {verb} {size(named)}.", proposals, named, "other processes")
    elif in_this_process > _LARGEST_CONTEXT:
        suspect = listed(frameworks.imported()) or "another library"
        proposals = [Proposal(in_this_process, text) for text in frameworks.greedy()[:1]]
        headline = f"{suspect} in this process holds {size(in_this_process)} beside PyTorch."
        yield Finding(headline, proposals, in_this_process, "other libraries in this process")
    elif (unknown := outside - _LARGEST_CONTEXT) >= scene.room / 10:
        proposal = Proposal(unknown, f"See who has it with {mention('processes')}.")
        headline = f"something other than PyTorch's tensors holds over {size(unknown)}."
        yield Finding(headline, [proposal], unknown, "other processes or libraries")


def limit(scene: Scene) -> Iterator[Finding]:
    allowed, device = scene.facts["allowed"], scene.failure.request.device
    call = f"{scene.snapshot.code_for_torch}.cuda.set_per_process_memory_fraction(1.0, {device})"
    text = "Lift the limit. Ask first, if you did not set it."
    proposal = Proposal(scene.facts["total"] - allowed, text, steps=Fix((), (call,)), mends=True)
    yield Finding(f"this process is limited to {size(allowed)}.", [proposal])


def fragmentation(scene: Scene, holders: Holders) -> Iterator[Finding]:
    """Only if the step would fit without it. Part way through, it may need as much again."""
    unused = scene.facts["reserved"] - scene.facts["allocated"]
    to_come = scene.working if scene.step.model_call or scene.needed[GRAPH] else 0
    if scene.step.phase == "backward":
        to_come = scene.requested
    if scene.least_need + to_come > scene.room:
        return
    headline = (
        f"{size(unused)} is unused, but in pieces, none of which fits {size(scene.requested)}."
    )
    note = "Fragmentation is the cause: the step would fit if that memory were in one piece."
    yield Finding(headline, list(_against_gaps(scene, holders, unused)), notes=[note])


def freer_gpu(scene: Scene, cards: Sequence[DeviceAccount]) -> Iterator[Proposal]:
    others = [card for card in cards if card.index != scene.failure.request.device and card.free]
    best = max(others, key=lambda card: card.free or 0, default=None)
    if best and (best.free or 0) >= max(scene.least_need, 1.1 * scene.room):
        how = f"Use `cuda:{best.index}`."
        if best.index is None:
            how = f"Restart, and run {scene.wording.mention('pick')} first."
        yield Proposal(
            (best.free or 0) - scene.room, f"{best.label} has {size(best.free)} free. {how}"
        )


def _name_of(process: Resident) -> str:
    if process.kind == "orphan":
        return f"a dead process's workers (pid {process.pid})"
    return f"`{process.notebook or process.name or 'a process'}` (pid {process.pid})"


def _for_processes(scene: Scene, neighbours: Sequence[Resident]) -> Iterator[Proposal]:
    for process in (each for each in neighbours if each.mine):
        if process.kind == "kernel":
            text = (
                f"Park {_name_of(process)}: run `%gpumem park` there, or press Park beside it in "
                "the sidebar. It keeps its variables."
            )
            yield Proposal(process.bytes or 0, text)
        elif process.kind == "orphan":
            steps = Fix((Command("kill", (process.pid,)),))
            yield Proposal(process.bytes or 0, f"End {_name_of(process)}.", steps=steps, mends=True)
    saves = sum(process.bytes or 0 for process in neighbours)
    yield Proposal(saves, f"Wait until they end. {scene.wording.mention('processes')} lists them.")


def _against_gaps(scene: Scene, holders: Holders, unused: int) -> Iterator[Proposal]:
    replaced = scene.stack.on_a_rerun.replaced
    pinning = [h for h in holders.holders if h._compactable and h._root not in replaced]
    pinning = [holder for holder in pinning if holder.pins >= scene.requested / 20]
    saves = sum(holder.pins for holder in pinning)
    if saves + scene.facts.get("free", 0) >= scene.requested and pinning:
        steps = Fix((Command("compact", tuple(holder._root for holder in pinning)),))
        yield Proposal(saves, "Close the gaps.", steps=steps, mends=True)
    is_expandable = any(segment.page for segment in scene.snapshot.blocks.segments)
    setting = allocator_settings.setting_to_expand_segments()
    if is_expandable or os.name == "nt":
        yield Proposal(unused, "Pad batches to a few fixed sizes, or run the largest first.")
    elif call := allocator_settings.code_to_expand_segments():
        steps = Fix((), (f"{scene.snapshot.code_for_torch}.{call}",))
        text = f"Turn on expandable segments, as {setting} does from the start."
        yield Proposal(unused, text, steps=steps, mends=True)
    else:
        yield Proposal(unused, f"Restart with {setting}.")
