"""Explain an error in the process where it happened, where much more than its text is known."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..error_text import oom_cause
from ..error_text.explain import PYTORCH_OOM, explain_text
from ..holders.finder import HolderFinder
from ..holders.roots import RootProvider
from ..interpreter import frames
from ..interpreter.objects import class_name, is_a
from ..pytorch import memory_map, spilled
from ..results.diagnoses import Explanation
from ..results.fixes import Wording
from ..results.watched import AtPeak
from ..tracking.failure import Failure
from ..tracking.span import Span
from . import messages, other_errors
from .code.liveness import names_assigned
from .code.notebook import Notebook
from .oom import plans
from .oom.evidence import Evidence
from .oom.plans import Plan
from .oom.stack import Stack
from .oom.verdict import Verdict

_LONGEST_MESSAGE = 20_000
_MOST_CAUSES = 8


class Diagnoser:
    """Diagnoses errors, and remembers the last diagnosis, since its evidence does not last."""

    def __init__(
        self,
        roots: RootProvider,
        cells: Callable[[], Sequence[str]],
        finder: HolderFinder,
        wording: Wording,
    ) -> None:
        self._roots = roots
        self._cells = cells
        self._finder = finder
        self._wording = wording
        self._failed_cells: dict[int | None, str] = {}  # These cells ran out of memory.
        # The rest describes the last error.
        self.last: Explanation | None = None
        self.plans: list[Plan] = []  # There is one for each remedy.
        self.device = 0
        self.was_caught = False  # The code went on after the error.
        self.has_run_since = False  # The cell that failed has since run to its end.
        self._message = ""
        self._source = ""

    def is_about(self, error: BaseException) -> bool:
        return any(cause.args == (self._message,) for cause in causes_of(error))

    def assigned_since(self) -> set[str]:
        """Name the variables that the cells after the failed one have assigned."""
        names: set[str] = set()
        if self.last is None or not self.last.cell:
            return names
        for cell in Notebook(self._cells(), None, "", ()).earlier_cells():
            if (cell.count or 0) <= self.last.cell:
                break
            names |= names_assigned(cell.tree)
        return names

    def note_success(self, span: Span) -> None:
        if span.source and span.source == self._source:
            self.has_run_since = True

    def diagnose(
        self, error: BaseException, span: Span | None = None, record: AtPeak | None = None
    ) -> Explanation | None:
        """Return None for an error that has nothing to do with GPUs or memory.

        `record` is what a watched span had on the GPU at its last failed allocation.
        """
        if not is_a(error, Exception):
            return None
        stated = self._from_error(error)
        if span and span.failure:
            errors = _errors_down_to(span.failure, error, stated)
            if errors:
                return self._measure(span, span.failure, errors, record)
        if stated.family in (None, "gpu_oom") and error.__cause__ is not None:
            of_the_cause = self._from_error(error.__cause__)
            if of_the_cause.family:
                stated = of_the_cause
        if stated.family is None:
            return None
        if stated.family == "nonscalar_loss" and not other_errors.uses_data_parallel(self._roots):
            return None
        if stated.family in ("device_mismatch", "dataparallel_device"):
            cell = self._notebook(span).running
            diagnosis = other_errors.after_our_move(error, stated, self._roots, cell, self._wording)
            if diagnosis:
                return self._remember(span, *diagnosis)
        advice = (*other_errors.present_state(stated.family), *stated.advice)
        return self._remember(span, replace(stated, advice=advice), [])

    def diagnose_a_caught_error(self, span: Span, failure: Failure) -> None:
        self._measure(span, failure, [], None)
        self.was_caught = True

    def diagnose_a_command(self, span: Span) -> Explanation | None:
        """Look for an error in what the cell's shell commands have printed."""
        if not span.printed or span.failure:
            return None
        cell = self._notebook(span).running
        diagnosis = other_errors.of_a_shell_command("".join(span.printed), cell, self._wording)
        if diagnosis is None:
            return None
        return self._remember(span, *diagnosis)

    def _measure(
        self, span: Span, failure: Failure, errors: list[BaseException], record: AtPeak | None
    ) -> Explanation:
        """Diagnose a failed allocation from the heap. A caught error has no `errors` left."""
        stated = self._from_message(failure.message)
        if stated.cause is None or memory_map.why_no_map():
            return self._remember(span, stated, [])
        stated = _without_spilled(stated, failure.request.device)
        handled = None
        passing: set[int] = set()
        if errors:
            handled = errors[-1].__context__
            passing.update(map(id, causes_of(errors[0])))
        with self._finder.automatic_search(passing=passing) as search:
            stack = Stack(errors, failure, search.snapshot, self._notebook(span))
            evidence = Evidence(failure, stated.facts, search, stack, self._wording, span.lengths)
            verdict = Verdict(evidence, stated, handled)
            explanation, new_plans = verdict.explain()
            if self.last and self._is_another_try(span) and verdict.blames_the_last_error:
                explanation, new_plans = self._repeated(self.last, stack.namespace)
        self._message = failure.message
        self.device = failure.request.device
        if errors:
            self._failed_cells[span.count] = span.source
        return self._remember(span, replace(explanation, at_failure=record), new_plans)

    def _is_another_try(self, span: Span) -> bool:
        return self.last is not None and self._failed_cells.get(self.last.cell) == span.source

    def _repeated(self, first: Explanation, namespace: dict[str, Any]) -> other_errors.Diagnosis:
        """The first try's diagnosis still holds, but the cell has assigned its variables anew."""
        renewed = []
        for plan in self.plans:
            fingerprints = plans.fingerprints(plan.fingerprints, namespace)
            renewed.append(replace(plan, fingerprints=fingerprints))
        return replace(first, _findings=(*first._findings[:2], messages.TRIED_AGAIN)), renewed

    def _remember(
        self, span: Span | None, explanation: Explanation, its_plans: list[Plan]
    ) -> Explanation:
        count = None
        self._source = ""
        if span:
            count = span.count
            self._source = span.source
        self.last = replace(explanation, cell=count)
        self.plans = its_plans
        self.has_run_since = False
        self.was_caught = False
        return self.last

    def _notebook(self, span: Span | None) -> Notebook:
        cells = self._cells()
        if span is None:
            return Notebook(cells, None, "", self._failed_cells)
        source = span.source
        if not source and span.count is not None and span.count < len(cells):
            source = cells[span.count]  # A watched block is a part of its cell.
        return Notebook(cells, span.count, source, self._failed_cells)

    def _from_error(self, error: BaseException) -> Explanation:
        return self._from_message(f"{class_name(type(error))}: {error}")

    def _from_message(self, message: str) -> Explanation:
        return explain_text(message[:_LONGEST_MESSAGE], self._wording)


def causes_of(error: BaseException | None) -> list[BaseException]:
    """List an error, and then those that it was raised from or during."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < _MOST_CAUSES:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _errors_down_to(
    failure: Failure, error: BaseException, stated: Explanation
) -> list[BaseException]:
    """List the errors from this one down to the failure's own, or none if the two are unrelated."""
    is_about_memory = stated.family in (*PYTORCH_OOM, "gpu_oom")
    is_related = is_about_memory or _is_from_the_failed_library(error, failure)
    chain = causes_of(error)
    for count, cause in enumerate(chain, start=1):
        if cause.args == (failure.message,) and (is_related or error.__cause__ is not None):
            return chain[:count]
    if is_related:
        return [error]
    return []


def _is_from_the_failed_library(error: BaseException, failure: Failure) -> bool:
    """A library may catch the lack of memory, and then raise an error of its own."""
    entries = list(traceback.walk_tb(error.__traceback__))
    if not entries:
        return False
    innermost, _ = entries[-1]
    was_running = any(position.code == innermost.f_code for position in failure.positions)
    return was_running and not frames.is_users(innermost)


def _without_spilled(stated: Explanation, device: int) -> Explanation:
    """PyTorch's message counts the tensors that an earlier spill has left in CPU RAM."""
    in_ram = spilled.usage(device)
    if not in_ram.reserved or not {"allocated", "reserved"} <= stated.facts.keys():
        return stated
    facts = dict(stated.facts)
    facts.pop("private_pools", None)
    facts["allocated"] = max(0, facts["allocated"] - in_ram.allocated)
    facts["reserved"] = max(facts["allocated"], facts["reserved"] - in_ram.reserved)
    verdict = oom_cause.judge(facts)
    return replace(stated, facts=facts, cause=verdict.cause, also=verdict.also)
