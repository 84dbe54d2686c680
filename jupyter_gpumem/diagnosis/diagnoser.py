"""Explain an error in the process where it happened, where much more than its text is known."""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from ..error_text.explain import PYTORCH_OOM, explain_text
from ..holders.finder import HolderFinder
from ..holders.roots import RootProvider
from ..interpreter import frames
from ..interpreter.objects import class_name, is_a
from ..machine import nvml_thread
from ..machine.mask import MASK
from ..pytorch import allocator, memory_map, runtime
from ..results.diagnoses import Explanation
from ..results.fixes import Wording
from ..results.watched import AtPeak
from ..tracking import own_account
from ..tracking.failure import Failure
from ..tracking.span import Span
from ..units import counted, listed, size
from . import offloaded
from .code.liveness import names_assigned
from .code.notebook import Notebook
from .oom import commands, plans as course
from .oom.plans import Course
from .oom.evidence import Scene
from .oom.stack import Stack
from .oom.verdict import Verdict

_HIDES_A_FULL_CARD = ("cublas_init", "cudnn_init", "driver_oom", "device_busy", "nvml_assert")
_LONGEST_MESSAGE = 20_000
_MOST_CAUSES = 8
_TRIED_AGAIN = "This try failed sooner, because the first one's traceback was still holding memory."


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
        self.courses: list[Course] = []  # There is one for each of its remedies.
        self.device = 0
        self.was_caught = False  # The code went on after that error.
        self.has_run_since = False  # The cell that failed has since run to its end.
        self._message = self._source = ""
        self._failed: dict[int | None, str] = {}  # These cells ran out of memory.

    def is_about(self, error: BaseException) -> bool:
        return any(each.args == (self._message,) for each in causes_of(error))

    def assigned_since(self) -> set[str]:
        """The variables that cells after the failed one have assigned."""
        failed = self.last.cell if self.last else None
        cells = Notebook(self._cells(), None, "", ()).earlier_cells() if failed else ()
        later = takewhile(lambda cell: (cell.count or 0) > (failed or 0), cells)
        return {name for cell in later for name in names_assigned(cell.tree)}

    def note_success(self, span: Span) -> None:
        self.has_run_since |= bool(span.source) and span.source == self._source

    def diagnose(
        self, error: BaseException, span: Span | None = None, record: AtPeak | None = None
    ) -> Explanation | None:
        """None for an error that has nothing to do with GPUs or memory.

        `record` is what a watched span had on the GPU at its last failed allocation.
        """
        if not is_a(error, Exception):
            return None
        found = self._from_message(f"{class_name(type(error))}: {error}")
        if span and span.failure and (errors := _leading_to(span.failure, error, found)):
            return self._measure(span, span.failure, errors, record)
        if found.family in (None, "gpu_oom") and (cause := error.__cause__) is not None:
            inner = self._from_message(f"{class_name(type(cause))}: {cause}")
            found = inner if inner.family else found
        if found.family is None:
            return None
        if found.family == "nonscalar_loss" and not self._uses_data_parallel():
            return None
        is_a_mismatch = found.family in ("device_mismatch", "dataparallel_device")
        if is_a_mismatch and (undoing := offloaded.undoing(error, self._roots, self._wording)):
            summary, steps = undoing
            cell = self._notebook(span).running
            resuming = course.of_commands(0, "Bring them back.", steps, cell, self._wording)
            text = f"Run {self._wording.in_a_sentence(steps)}, and then the cell again."
            found = replace(found, summary=summary, advice=(text,), remedies=(resuming.remedy,))
            return self._remember(span, found, [resuming])
        advice = (*_present_state(found.family), *found.advice)
        return self._remember(span, replace(found, advice=advice), [])

    def diagnose_a_caught_error(self, span: Span, failure: Failure) -> None:
        self._measure(span, failure, [], None)
        self.was_caught = True

    def diagnose_a_command(self, span: Span) -> Explanation | None:
        """From what the cell's shell commands have printed."""
        if not span.printed or span.failure:
            return None
        found = commands.explain("".join(span.printed), self._notebook(span).running, self._wording)
        return found and self._remember(span, *found)

    def _measure(
        self, span: Span, failure: Failure, errors: list[BaseException], record: AtPeak | None
    ) -> Explanation:
        found = self._from_message(failure.message)
        if found.cause is None or memory_map.why_no_map():
            return self._remember(span, found, [])
        handled = errors[-1].__context__ if errors else None
        passing = {id(each) for error in errors[:1] for each in causes_of(error)}
        with self._finder.automatic_search(passing=passing) as search:
            stack = Stack(errors, failure, search.snapshot, self._notebook(span))
            scene = Scene(failure, found.facts, search, stack, self._wording, span.lengths)
            verdict = Verdict(scene, found, handled)
            explained, courses = verdict.explain()
            if verdict.blames_the_last_error and (first := self._of_the_first_try(span)):
                explained = replace(first, _findings=(*first._findings[:2], _TRIED_AGAIN))
                courses = [course.for_another_try(each, scene) for each in self.courses]
                explained = replace(explained, remedies=tuple(each.remedy for each in courses))
        self._message, self.device = failure.message, failure.request.device
        if errors:
            self._failed[span.count] = span.source
        return self._remember(span, replace(explained, at_failure=record), courses)

    def _of_the_first_try(self, span: Span) -> Explanation | None:
        """The last diagnosis, if it is of this same cell."""
        is_the_same = self.last and self._failed.get(self.last.cell) == span.source
        return self.last if is_the_same else None

    def _remember(
        self, span: Span | None, found: Explanation, courses: list[Course]
    ) -> Explanation:
        self.last, self.courses = replace(found, cell=span.count if span else None), courses
        self._source, self.has_run_since = span.source if span else "", False
        self.was_caught = False
        return self.last

    def _notebook(self, span: Span | None) -> Notebook:
        cells, count = self._cells(), span.count if span else None
        source = span.source if span else ""
        if not source and count is not None:  # A watched block is a part of its cell.
            source = "".join(cells[count : count + 1])
        return Notebook(cells, count, source, self._failed)

    def _from_message(self, message: str) -> Explanation:
        return explain_text(message[:_LONGEST_MESSAGE], self._wording)

    def _uses_data_parallel(self) -> bool:
        if sum(level.turnover > 0 for level in allocator.counters()) > 1:
            return True
        torch, namespace = runtime.loaded(), self._roots.namespace
        values = [namespace.get(name) for name in self._roots.variable_names()]
        return bool(torch) and any(is_a(value, torch.nn.DataParallel) for value in values)


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and then those that it was raised from or during."""
    for _ in range(_MOST_CAUSES):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _leading_to(failure: Failure, error: BaseException, found: Explanation) -> list[BaseException]:
    """The errors from this one down to the failure's own. None of them if they are unrelated."""
    chain = list(causes_of(error))
    ends = [n for n, each in enumerate(chain) if each.args == (failure.message,)]
    innermost = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    was_running = {position.code for position in failure.positions}
    is_a_librarys = any(f.f_code in was_running and not frames.is_users(f) for f in innermost)
    is_about_memory = found.family in (*PYTORCH_OOM, "gpu_oom")
    if is_about_memory or is_a_librarys or (ends and error.__cause__ is not None):
        return chain[: ends[0] + 1] if ends else [error]
    return []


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
