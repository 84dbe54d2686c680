"""Give the warnings of one span, both while it runs and at its end."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from ..machine import nvml_thread
from ..pytorch import allocator
from ..pytorch.allocator import Counters
from ..results.accounts import DeviceAccount
from ..results.cells import CellDevice, CellWarning
from ..results.diagnoses import Alert
from ..results.fixes import Wording
from ..results.holders import Holder
from ..tracking import own_account
from ..tracking.span import Span
from . import imbalance, messages
from .growth import GrowthDetector
from .warner import Warner


class Screen(Protocol):
    """The parts of a front end that warnings need."""

    @property
    def wording(self) -> Wording: ...

    def show(self, result: object) -> None: ...

    def as_text(self, result: object) -> str: ...

    def note_change(self) -> None: ...


class SpanWarnings:
    """Every warning is recorded in the span, whether or not it is shown."""

    def __init__(
        self, span: Span, frontend: Screen, warner: Warner, is_wanted: Callable[[], bool]
    ) -> None:
        self._span = span
        self._frontend = frontend
        self._warner = warner
        self._may_show = is_wanted
        self._detector = GrowthDetector(span.thread, frontend.wording.unit)
        self._growth: Alert | None = None  # This warning was given while the span ran.
        self._lock = threading.Lock()  # This keeps the sampler from warning after the span's end.
        self._is_open = True

    def close(self) -> None:
        with self._lock:
            self._is_open = False

    def add_sample(self, at: float, levels: Sequence[Counters]) -> None:
        """This runs on the sampler's thread."""
        if self._growth:
            return
        alert = self._detector.add(at, levels, self._span.cache_calls.count)
        if alert is None:
            return
        with self._lock:
            if self._is_open:
                self._growth = alert
                self._span.context.run(self._give, alert)
                self._frontend.note_change()

    def warn_at_the_end(self, devices: Sequence[CellDevice]) -> None:
        span = self._span
        emptied_the_cache = span.cache_calls.count > 0 and not allocator.why_no_counters()
        accounts: Sequence[DeviceAccount] = ()
        if emptied_the_cache or span.replication.devices:
            accounts = own_account.devices(nvml_thread.read(nvml_thread.BRIEF))

        shown_about_the_cache = None
        if emptied_the_cache:
            alert = self._warner.after_empty_cache(span.cache_calls, accounts, self._may_show())
            if self._give(alert):
                shown_about_the_cache = alert
        if span.replication.devices:
            wording = self._frontend.wording
            self._give(imbalance.diagnose(span.replication, devices, accounts, wording))

        may_show = self._may_show() and not self._growth
        about_reruns = self._warner.after_run(span.source, span.count, devices, may_show)
        if self._growth:
            self._follow_up(self._growth, shown_about_the_cache)
        else:
            self._give(about_reruns)

    def _give(self, alert: Alert | None) -> bool:
        """Record a warning, and return whether it was also shown."""
        if alert is None:
            return False
        shown = self._may_show() and self._warner.is_news(alert)
        self._warner.note_given(alert, shown)
        self._span.warnings.append(CellWarning(alert.kind, self._frontend.as_text(alert), shown))
        if shown:
            self._frontend.show(alert)
        return shown

    def _follow_up(self, growth: Alert, shown_about_the_cache: Alert | None) -> None:
        """Name what grew, now that the span has ended and the heap can be searched."""
        span = self._span
        if self._warner.current is growth:  # Its forecast and its advice are out of date.
            self._warner.current = Alert("growth", messages.kept_growing(span.count))
        record = span.warnings[0]
        if not record.shown:
            return

        follow_up = replace(growth, headline=messages.WHAT_GREW, notes=())
        already_named = self._first_holder_if_new(shown_about_the_cache)
        if already_named:
            follow_up = replace(follow_up, holders=(already_named,))
        else:
            follow_up = self._warner.with_holders(follow_up, [span.count])
        if not follow_up.holders and not follow_up.notes:
            follow_up = replace(follow_up, headline=messages.growth_was_freed(span.subject))
            self._warner.current = None

        is_worth_showing = already_named is None
        if span.subject == "script":
            # The script is over, so it is too late for a fix or for any other command.
            is_worth_showing = bool(follow_up.holders) or not follow_up.notes
            follow_up = _without_next_steps(follow_up)
        message = f"{record.message}\n{self._frontend.as_text(follow_up)}"
        span.warnings[0] = replace(record, message=message)
        if is_worth_showing and self._may_show():
            self._frontend.show(follow_up)

    def _first_holder_if_new(self, alert: Alert | None) -> Holder | None:
        """Return a warning's first holder, if this span allocated its memory."""
        if alert is None or not alert.holders:
            return None
        first = alert.holders[0]
        if isinstance(first, Holder) and first.origin == self._span.count:
            return first
        return None


def _without_next_steps(alert: Alert) -> Alert:
    holders = []
    for holder in alert.holders:
        if isinstance(holder, Holder):
            holders.append(replace(holder, fix=None, _fix=None, advice=""))
    return replace(alert, holders=tuple(holders), notes=())
