"""Decide which warnings a span gets, and search the heap only for one that will be shown."""

from collections.abc import Sequence
from dataclasses import replace

from ..holders.finder import HolderFinder
from ..holders.roots import RootProvider
from ..pytorch import memory_map
from ..pytorch.allocator import Counters
from ..pytorch.cache_calls import CacheCalls
from ..pytorch.memory_map import Cache
from ..results.accounts import DeviceAccount
from ..results.cells import CellDevice
from ..results.diagnoses import Alert
from ..results.fixes import Wording
from ..results.holders import Holders
from ..units import MIB
from . import empty_cache, messages
from .deletions import Deletion, Deletions, marked_holders
from .empty_cache import WORTH_A_WARNING, Evidence
from .growth import Reruns

_QUICK_SEARCH_SECONDS = 0.3
_MOST_GROWN_HOLDERS = 3


class Warner:
    """Remembers the session's warnings, so that none is shown again for the same cause."""

    def __init__(self, roots: RootProvider, finder: HolderFinder, wording: Wording) -> None:
        self._finder = finder
        self._wording = wording
        self._reruns = Reruns()
        self._shown_causes: dict[str, tuple[object, ...]] = {}  # Each kind has its last cause here.
        self._last_quick_result: tuple[object, ...] | None = None
        self.deletions = Deletions(roots)
        self.current: Alert | None = None  # This is the last warning, while it still applies.

    def is_news(self, alert: Alert) -> bool:
        return not alert.cause or self._shown_causes.get(alert.kind) != alert.cause

    def note_given(self, alert: Alert, shown: bool) -> None:
        self.current = alert
        if shown:
            self._shown_causes[alert.kind] = alert.cause

    def note_change(self, before: Sequence[Counters], after: Sequence[Counters]) -> None:
        """Once memory has come back, the last warning is out of date, and may be given again."""
        for old, new in zip(before, after, strict=False):
            came_back = max(old.allocated - new.allocated, old.reserved - new.reserved)
            if came_back >= WORTH_A_WARNING:
                self._shown_causes.pop("empty_cache", None)
                self._last_quick_result = None
                self.current = None

    def after_empty_cache(
        self, calls: CacheCalls, accounts: Sequence[DeviceAccount], may_show: bool
    ) -> Alert | None:
        why_no_map = memory_map.why_no_map()
        if why_no_map:
            return self._without_a_map(Evidence(calls, accounts, Cache(), why_no_map))
        blocks = memory_map.read()
        evidence = Evidence(calls, accounts, blocks.cache())

        survivors = self.deletions.take_survivors()
        if survivors and may_show:
            alert = self._about_deletions(evidence, survivors)
            if alert or evidence.needs_holders:
                return alert
        if evidence.needs_holders:
            return self._about_holders(evidence, may_show)
        if empty_cache.has_no_tensors(blocks):
            return empty_cache.only_the_context(evidence, self._wording)
        return None

    def _without_a_map(self, evidence: Evidence) -> Alert | None:
        if evidence.needs_holders:
            return empty_cache.still_held(evidence, Holders(), self._wording)
        if any(account.allocated for account in evidence.accounts):
            return None
        return empty_cache.only_the_context(evidence, self._wording)

    def _about_deletions(self, evidence: Evidence, survivors: list[Deletion]) -> Alert | None:
        with self._finder.automatic_search() as search:
            found = marked_holders(search, survivors)
        if any(holder._just_deleted for holder in found.holders):
            self._shown_causes.pop("empty_cache", None)  # A new deletion is always news.
        return empty_cache.still_held(evidence, found, self._wording)

    def _about_holders(self, evidence: Evidence, may_show: bool) -> Alert | None:
        """Many notebooks empty the cache in every cell, so search in full only after a change."""
        found = self._finder.find_among(None, seconds=_QUICK_SEARCH_SECONDS)
        alert = empty_cache.still_held(evidence, found, self._wording)
        if found.complete or not may_show:
            return alert

        quick_result = (alert and alert.cause, found.unexplained // WORTH_A_WARNING)
        if quick_result != self._last_quick_result:
            self._last_quick_result = quick_result
            return empty_cache.still_held(evidence, self._finder.find_among(None), self._wording)
        if alert is None:
            return None
        # Nothing has changed, so the cause is still the one that the full search found.
        return replace(alert, cause=self._shown_causes.get(alert.kind, alert.cause))

    def after_run(
        self, source: str, count: int | None, devices: Sequence[CellDevice], may_show: bool
    ) -> Alert | None:
        """Record a run on every GPU, and warn if this cell adds memory each time."""
        leaks = []
        for device in devices:
            counts = self._reruns.add(source, count, device)
            if counts:
                leaks.append((device, counts))
        if not leaks:
            return None
        device, counts = leaks[0]
        headline = messages.growing_with_each_run(device, len(counts))
        alert = Alert("growth", headline, cause=("reruns", hash(source)))
        if may_show and self.is_news(alert):
            return self.with_holders(alert, counts)
        return alert

    def with_holders(self, alert: Alert, counts: Sequence[int | None]) -> Alert:
        """Add the largest holders of what these cells allocated."""
        see_why = (messages.see_why(self._wording),)
        if memory_map.why_no_map():
            return replace(alert, notes=see_why)
        found = self._finder.find_among(lambda _, cell: cell in counts)
        least_size = max(MIB, sum(holder.bytes for holder in found.holders) / 10)
        largest = found.holders[:_MOST_GROWN_HOLDERS]
        large = tuple(holder for holder in largest if holder.bytes >= least_size)
        if found.complete and (large or found.unexplained < WORTH_A_WARNING):
            return replace(alert, holders=large, notes=())
        return replace(alert, holders=large, notes=see_why)
