"""The warnings of one span: while it runs, and at its end."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from ..machine import nvml_thread
from ..pytorch import allocator
from ..pytorch.allocator import Counters
from ..results.cells import CellDevice, CellWarning
from ..results.diagnoses import Alert
from ..results.fixes import Wording
from ..results.holders import Holder
from ..tracking import own_account
from ..tracking.span import Span
from . import imbalance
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
        self._span, self._frontend, self._warner = span, frontend, warner
        self._is_wanted = is_wanted
        self._detector = GrowthDetector(span.thread, frontend.wording.unit)
        self._growth: Alert | None = None  # given while the span ran
        self._lock = threading.Lock()  # so that the sampler does not warn after the end
        self._is_open = True

    @property
    def _may_warn(self) -> bool:
        return self._is_wanted()

    def close(self) -> None:
        with self._lock:
            self._is_open = False

    def add_sample(self, at: float, levels: Sequence[Counters]) -> None:
        """On the sampler's thread."""
        span = self._span
        if self._growth:
            return
        if alert := self._detector.add(at, levels, span.cache_calls.count):
            with self._lock:
                if self._is_open:
                    self._growth = alert
                    span.context.run(self._give, alert)
                    self._frontend.note_change()

    def warn_at_the_end(self, devices: Sequence[CellDevice]) -> None:
        span, warner = self._span, self._warner
        has_calls = span.cache_calls.count and not allocator.why_no_counters()
        about_the_cache = None
        if has_calls or span.replication.devices:
            cards = own_account.devices(nvml_thread.read(nvml_thread.BRIEF))
            if has_calls:
                about_the_cache = warner.after_empty_cache(span.cache_calls, cards, self._may_warn)
                if not self._give(about_the_cache):
                    about_the_cache = None
            if span.replication.devices:
                self._give(
                    imbalance.diagnose(span.replication, devices, cards, self._frontend.wording)
                )
        may_show = self._may_warn and not self._growth
        about_reruns = warner.after_run(span.source, span.count, devices, may_show)
        if self._growth:
            self._name_what_grew(self._growth, about_the_cache)
        else:
            self._give(about_reruns)

    def _give(self, alert: Alert | None) -> bool:
        """True if it was shown."""
        if alert is None:
            return False
        shown = self._may_warn and self._warner.is_news(alert)
        self._warner.note_given(alert, shown)
        self._span.warnings.append(CellWarning(alert.kind, self._frontend.as_text(alert), shown))
        if shown:
            self._frontend.show(alert)
        return shown

    def _name_what_grew(self, growth: Alert, shown_above: Alert | None) -> None:
        span, recorded = self._span, self._span.warnings[0]
        if self._warner.current is growth:  # its forecast and its advice are out of date
            where = f" in In[{span.count}]" if span.count else ""
            past = f"Memory kept growing{where}. The holders show what is left of it."
            self._warner.current = Alert("growth", past)
        if not recorded.shown:
            return
        sequel = replace(growth, headline="What grew:", notes=())
        # The warning about empty_cache() may have done the search, and said it all.
        first = shown_above.holders[:1] if shown_above else ()
        is_said = any(isinstance(each, Holder) and each.origin == span.count for each in first)
        if is_said:
            sequel = replace(sequel, holders=first)
        else:
            sequel = self._warner.with_holders(sequel, [span.count])
        if not sequel.holders and not sequel.notes:
            sequel = replace(
                sequel, headline=f"What grew was freed by the end of the {span.subject}."
            )
            self._warner.current = None
        if span.subject == "script":  # it is over, so there is nothing left to fix
            named = [each for each in sequel.holders if isinstance(each, Holder)]
            holders = tuple(replace(each, fix=None, _fix=None, advice="") for each in named)
            is_said = bool(sequel.notes and not named)
            sequel = replace(sequel, holders=holders, notes=())
        message = f"{recorded.message}\n{self._frontend.as_text(sequel)}"
        span.warnings[0] = replace(recorded, message=message)
        if self._may_warn and not is_said:
            self._frontend.show(sequel)
