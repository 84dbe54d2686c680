"""Explain an error in the process where it happened, where much more than its text is known."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..heap.holders import HolderFinder
from ..heap.roots import RootProvider
from ..interpreter.objects import class_name, is_a
from ..pytorch import allocator, memory_map, runtime
from ..results.diagnoses import Explanation
from ..results.fixes import Wording
from ..results.watched import AtPeak
from ..system import nvml_thread
from ..system.mask import MASK
from ..tracking import own_account
from ..tracking.failure import Failure
from ..tracking.span import Span
from ..units import counted, listed, size
from . import offloaded
from .code.source import Sources
from .errors.explain import explain_text
from .oom import dialects, verdict
from .oom import step as steps
from .oom.evidence import Evidence
from .oom.stack import Stack
from .oom.surplus import Sorter

_HIDES_A_FULL_CARD = ("cublas_init", "cudnn_init", "driver_oom", "device_busy", "nvml_assert")
_LONGEST_MESSAGE = 20_000
_MOST_CAUSES = 8


class Diagnoser:
    """Remembers the last explanation, since the evidence for it does not last."""

    def __init__(
        self,
        roots: RootProvider,
        cells: Callable[[], Sequence[str]],
        finder: HolderFinder,
        wording: Wording,
    ) -> None:
        self._roots, self._cells, self._finder, self._wording = roots, cells, finder, wording
        self.last: Explanation | None = None
        self._last_source: str | None = None  # of the span that it is about

    def diagnose(
        self, error: BaseException, span: Span | None = None, record: AtPeak | None = None
    ) -> Explanation | None:
        """None for an error that has nothing to do with GPUs or memory.

        `record` is what a watched span had on the card at its last failed allocation.
        """
        if not is_a(error, Exception):
            return None
        found = self._from_message(error)
        errors = [error]
        if found.family in (None, "gpu_oom") and error.__cause__ is not None:
            errors.append(error.__cause__)
            if (inner := self._from_message(error.__cause__)).family:
                found = inner
        if found.family is None:
            return None
        if found.family == "nonscalar_loss" and not self._uses_data_parallel():
            return None
        if span and span.failure and found.cause and not memory_map.why_no_map():
            is_repeat = span.source == self._last_source
            evidence = self._evidence(found, errors, span.failure, is_repeat)
            explained = replace(verdict.explanation(evidence, self._wording), at_failure=record)
        elif found.family in ("device_mismatch", "dataparallel_device"):
            explained = offloaded.explanation(found, error, self._roots, self._wording) or found
        else:
            explained = replace(found, advice=(*_present_state(found.family), *found.advice))
        self.last = replace(explained, cell=span.count if span else None)
        self._last_source = span.source if span else None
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

    def _evidence(
        self, found: Explanation, errors: list[BaseException], failure: Failure, is_repeat: bool
    ) -> Evidence:
        request, reading = failure.request, nvml_thread.read(nvml_thread.BRIEF)
        with self._finder.automatic_search(passing=set(_chained(errors[0]))) as search:
            stack = Stack(errors, search.snapshot, Sources(self._cells()))
            step = steps.read(stack, request)
            dialect = dialects.read(stack, step)
            surplus = Sorter(stack, step, search, failure, self._wording).sort(dialect.growing)
            holders = search.holders(lambda address, _: address in failure.sizes)
            is_expandable = any(segment.page for segment in search.snapshot.blocks.segments)
            torch = search.snapshot.code_for_torch
        is_crowded = "outside_pytorch" in (found.cause, *found.also)
        return Evidence(
            found,
            request.device,
            request.size,
            step,
            surplus,
            dialect,
            holders,
            cards=own_account.devices(reading),
            neighbours=own_account.neighbours(request.device, reading) if is_crowded else (),
            torch=torch,
            can_expand=not is_expandable and os.name != "nt",
            is_repeat=is_repeat,
        )


def _chained(error: BaseException | None) -> Iterator[int]:
    for _ in range(_MOST_CAUSES):
        if error is not None:
            yield id(error)
            error = error.__cause__ or error.__context__


def _present_state(family: str | None) -> list[str]:
    """What this process can add to the message."""
    if family == "invalid_device" and allocator.devices():
        mask = f"{MASK} is {os.environ[MASK]!r}" if MASK in os.environ else f"{MASK} is not set"
        return [f"This process sees {counted(len(allocator.devices()), 'card')}, and {mask}."]
    if family in _HIDES_A_FULL_CARD:
        cards = own_account.devices(nvml_thread.read(nvml_thread.BRIEF))
        free = [f"{size(card.free)} on {card.label}" for card in cards if card.free is not None]
        return [f"Free now: {listed(free, 4)}."] if free else []
    return []
