"""Find memory that PyTorch could not have, because of other processes, a limit, or gaps."""

import os
from collections.abc import Iterator, Sequence

from ...machine import frameworks
from ...pytorch import allocator_settings
from ...pytorch.stacks import Phase
from ...results.accounts import DeviceAccount, Resident
from ...results.fixes import Command, Fix
from ...results.holders import GRAPH, Holders
from ...units import GIB
from . import messages
from .evidence import Evidence
from .findings import Finding, Proposal

_LARGEST_CONTEXT = int(1.25 * GIB)


def held_by_others(
    evidence: Evidence, gpus: Sequence[DeviceAccount], neighbours: Sequence[Resident]
) -> list[Finding]:
    """Find the memory outside PyTorch, apart from this kernel's own CUDA context."""
    in_neighbours = sum(process.bytes or 0 for process in neighbours)
    if in_neighbours >= evidence.capacity / 10:
        headline = messages.processes_hold(list(map(_name_of, neighbours)), in_neighbours)
        waiting = Proposal(in_neighbours, messages.wait(evidence.wording))
        proposals = [*_for_own_processes(neighbours), waiting]
        return [Finding(headline, proposals, in_neighbours, messages.PROCESSES_LABEL)]

    in_this_process = _overhead(gpus, evidence.failure.request.device)
    if in_this_process > _LARGEST_CONTEXT:
        headline = messages.libraries_hold(frameworks.imported(), in_this_process)
        proposals = [Proposal(in_this_process, text) for text in frameworks.greedy()[:1]]
        return [Finding(headline, proposals, in_this_process, messages.LIBRARIES_LABEL)]

    facts = evidence.facts
    used = facts.get("total", 0) - facts.get("free", 0)
    unknown = used - facts.get("reserved", evidence.capacity) - _LARGEST_CONTEXT
    if unknown >= evidence.capacity / 10:
        headline = messages.something_holds(unknown)
        proposals = [Proposal(unknown, messages.see_processes(evidence.wording))]
        return [Finding(headline, proposals, unknown, messages.UNKNOWN_LABEL)]
    return []


def limit(evidence: Evidence) -> Finding:
    allowed = evidence.facts["allowed"]
    torch = evidence.snapshot.code_for_torch
    call = f"{torch}.cuda.set_per_process_memory_fraction(1.0, {evidence.failure.request.device})"
    saves = evidence.facts["total"] - allowed
    proposal = Proposal(saves, messages.LIFT_THE_LIMIT, steps=Fix((), (call,)), steps_suffice=True)
    return Finding(messages.limited(allowed), [proposal])


def fragmentation(evidence: Evidence, holders: Holders) -> Iterator[Finding]:
    """Fragmentation is the cause only if the whole step would fit without it."""
    still_to_come = 0
    if evidence.step.phase is Phase.BACKWARD:
        still_to_come = evidence.requested
    elif evidence.step.model_call or evidence.needed[GRAPH]:
        still_to_come = evidence.activations  # The rest of the model may need as much again.
    if evidence.least_need + still_to_come > evidence.capacity:
        return
    unused = evidence.facts["reserved"] - evidence.facts["allocated"]
    proposals = [*_compacting(evidence, holders), _avoiding_gaps(evidence, unused)]
    headline = messages.in_pieces(unused, evidence.requested)
    yield Finding(headline, proposals, notes=[messages.WOULD_FIT_IN_ONE_PIECE])


def freer_gpu(evidence: Evidence, gpus: Sequence[DeviceAccount]) -> list[Proposal]:
    others = []
    for gpu in gpus:
        if gpu.index != evidence.failure.request.device:
            others.append(gpu)
    best = max(others, key=lambda gpu: gpu.free or 0, default=None)
    if not best or not best.free or best.free < max(evidence.least_need, 1.1 * evidence.capacity):
        return []
    text = messages.use_another_gpu(best.label, best.index, best.free, evidence.wording)
    return [Proposal(best.free - evidence.capacity, text)]


def _overhead(gpus: Sequence[DeviceAccount], device: int) -> int:
    for gpu in gpus:
        if gpu.index == device:
            return gpu.overhead or 0
    return 0


def _name_of(process: Resident) -> str:
    return messages.process(process.pid, process.notebook or process.name, process.kind == "orphan")


def _for_own_processes(neighbours: Sequence[Resident]) -> Iterator[Proposal]:
    for process in neighbours:
        saves = process.bytes or 0
        if process.mine and process.kind == "kernel":
            yield Proposal(saves, messages.park(_name_of(process)))
        elif process.mine and process.kind == "orphan":
            steps = Fix((Command("kill", (process.pid,)),))
            yield Proposal(saves, messages.end(_name_of(process)), steps=steps, steps_suffice=True)


def _compacting(evidence: Evidence, holders: Holders) -> list[Proposal]:
    names = []
    saves = 0
    for holder in holders.holders:
        is_replaced = holder._root in evidence.stack.on_a_rerun.replaced
        if holder._compactable and not is_replaced and holder.pins >= evidence.requested / 20:
            names.append(holder._root)
            saves += holder.pins
    if not names or saves + evidence.facts.get("free", 0) < evidence.requested:
        return []
    steps = Fix((Command("compact", tuple(names)),))
    return [Proposal(saves, messages.COMPACT, steps=steps, steps_suffice=True)]


def _avoiding_gaps(evidence: Evidence, unused: int) -> Proposal:
    is_expandable = any(segment.page for segment in evidence.snapshot.blocks.segments)
    if is_expandable or os.name == "nt":  # Windows has no expandable segments.
        return Proposal(unused, messages.PAD_BATCHES)
    setting = allocator_settings.setting_to_expand_segments()
    call = allocator_settings.code_to_expand_segments()
    if not call:
        return Proposal(unused, messages.restart_with(setting))
    steps = Fix((), (f"{evidence.snapshot.code_for_torch}.{call}",))
    return Proposal(unused, messages.expand_segments(setting), steps=steps, steps_suffice=True)
