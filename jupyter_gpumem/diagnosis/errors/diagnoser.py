"""Explain an error in the process where it happened, where much more than its text is known."""

import os
from dataclasses import replace

from ...heap.holders import HolderFinder
from ...heap.roots import RootProvider
from ...interpreter.objects import class_name, is_a
from ...pytorch import allocator, memory_map, runtime
from ...results.diagnoses import Explanation
from ...results.fixes import Wording
from ...system import nvml_thread
from ...system.mask import MASK
from ...system.nvml import Reading
from ...tracking import gpu_processes, own_account
from ...tracking.span import Failure
from ...units import GIB, counted, listed, size
from .. import frameworks
from . import failure_context
from .explain import explain_text
from .out_of_memory import OutOfMemory

_HIDES_A_FULL_CARD = ("cublas_init", "cudnn_init", "driver_oom", "device_busy", "nvml_assert")
_LONGEST_MESSAGE = 20_000


class Diagnoser:
    """Remembers the last explanation, since the evidence for it does not last."""

    def __init__(self, roots: RootProvider, finder: HolderFinder, wording: Wording) -> None:
        self._roots, self._finder, self._wording = roots, finder, wording
        self.last: Explanation | None = None

    def diagnose(self, error: BaseException, failure: Failure | None = None) -> Explanation | None:
        """None for an error that has nothing to do with GPUs or memory."""
        if not is_a(error, Exception):
            return None
        found = self._from_message(error)
        if found.family is None and error.__cause__ is not None:
            error = error.__cause__
            found = self._from_message(error)
        if found.family is None:
            return None
        if found.family == "nonscalar_loss" and not self._uses_data_parallel():
            return None
        if failure and found.cause and not memory_map.why_no_map():
            self.last = self._out_of_memory(found, error, failure)
        else:
            self.last = replace(found, advice=(*_present_state(found.family), *found.advice))
        return self.last

    def _from_message(self, error: BaseException) -> Explanation:
        message = f"{class_name(type(error))}: {error}"
        return explain_text(message[:_LONGEST_MESSAGE], self._wording)

    def _uses_data_parallel(self) -> bool:
        if sum(level.turnover > 0 for level in allocator.counters()) > 1:
            return True
        torch, namespace = runtime.loaded(), self._roots.namespace
        values = [namespace.get(name) for name in self._roots.variable_names()]
        return bool(torch) and any(is_a(value, torch.nn.DataParallel) for value in values)

    def _out_of_memory(
        self, found: Explanation, error: BaseException, failure: Failure
    ) -> Explanation:
        holders, earlier_holders = self._finder.find_among(
            lambda address, _: address in failure.sizes,
            lambda address, _: address in failure.earlier,
        )
        reading = nvml_thread.read(nvml_thread.BRIEF)
        if found.cause == "outside_pytorch":
            outsiders = self._outsiders(found, failure.device, reading)
            found = replace(found, advice=tuple(outsiders) or found.advice)
        context, cards = failure_context.read(error), own_account.devices(reading)
        case = OutOfMemory(found, context, failure, holders, earlier_holders, cards)
        return case.explanation(self._wording)

    def _outsiders(self, found: Explanation, device: int, reading: Reading) -> list[str]:
        uuid, aliases = allocator.devices()[device].uuid, own_account.aliases(reading)
        named = []
        for each in gpu_processes.identify(reading, aliases).processes:
            if each.uuid == uuid and each.pid not in aliases:
                name = "orphan" if each.kind == "orphan" else each.notebook or each.name
                named.append(f"{name or 'process'} (pid {each.pid}, {size(each.bytes)})")
        advice = []
        if named:
            advice.append(
                f"Also on the card: {listed(named)}. See {self._wording.mention('processes')}."
            )
        own_share = found.facts.get("process", 0) - found.facts.get("reserved", 0)
        if own_share > GIB:
            suspects = listed(frameworks.imported()) or "a library with its own allocator"
            advice.append(f"{size(own_share)} of it is in this same process: {suspects}.")
        if own_share > GIB or not named:
            advice += frameworks.greedy()[:1]
        return advice


def _present_state(family: str) -> list[str]:
    """What this process can add to the message."""
    if family == "invalid_device" and allocator.devices():
        mask = f"{MASK} is {os.environ[MASK]!r}" if MASK in os.environ else f"{MASK} is not set"
        return [f"This process sees {counted(len(allocator.devices()), 'card')}, and {mask}."]
    if family in _HIDES_A_FULL_CARD:
        cards = own_account.devices(nvml_thread.read(nvml_thread.BRIEF))
        free = [f"{size(card.free)} on {card.label}" for card in cards if card.free is not None]
        return [f"Free now: {listed(free, 4)}."] if free else []
    return []
