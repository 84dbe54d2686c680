"""What one span shows: its warnings, its footer and a diagnosis."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..pytorch import moved, spilled
from ..pytorch.allocator import Counters
from ..results.cells import CellDevice, Footer
from ..results.diagnoses import Brief, Explanation
from ..tracking.span import Span
from ..warnings.span_warnings import SpanWarnings
from ..warnings.warner import Warner
from .frontend import Frontend

if TYPE_CHECKING:
    from ..peak.watch import Watch


class Reporter:
    """It lives as long as its span is open, and until the span's end has been reported."""

    def __init__(self, span: Span, frontend: Frontend, warner: Warner) -> None:
        self._span = span
        self._frontend = frontend
        self._warnings = SpanWarnings(span, frontend, warner, self._may_warn)
        self.watch: Watch | None = None
        self.caught_errors = 0  # The code went on after this many out-of-memory errors.

    def close(self, wants_a_report: bool) -> None:
        """Stop everything that records the span."""
        try:
            if self._span.failure:
                self._span.failure.close()
            self._warnings.close()
            self._span.at_the_end.close()
        finally:
            if self.watch:
                self.watch.stop(wants_a_report)

    def add_sample(self, at: float, levels: Sequence[Counters], may_warn: bool) -> None:
        """This runs on the sampler's thread."""
        if self.watch:
            self.watch.record.sample()
        if may_warn:
            self._warnings.add_sample(at, levels)

    def show_diagnosis(self, explanation: Explanation) -> None:
        if not self._may_warn():
            return
        if self._span.subject == "cell":
            self._frontend.show(Brief(explanation))
        else:
            # Outside a cell, there may be no later chance to ask for all of it.
            self._frontend.show(explanation)

    def show_footer(
        self, devices: Sequence[CellDevice], free: Callable[[], dict[int, int | None]]
    ) -> None:
        if not self._frontend.settings.footers or self._span.prints_json or self.watch:
            return
        changed = tuple(device for device in devices if device.is_worth_a_footer)
        if not changed and not self.caught_errors:
            return
        parked = moved.parked_by_card()
        in_ram = {device.index: spilled.usage(device.index).allocated for device in changed}
        self._frontend.show(Footer(changed, free(), parked, in_ram, self.caught_errors))

    def warn_at_the_end(self, devices: Sequence[CellDevice]) -> None:
        self._warnings.warn_at_the_end(devices)

    def _may_warn(self) -> bool:
        return self._frontend.settings.warnings and not self._span.prints_json
