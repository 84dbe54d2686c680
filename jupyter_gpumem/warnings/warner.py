"""Decide which warnings a span gets, and search the heap only for one that will be shown."""

from collections.abc import Sequence
from dataclasses import replace

from ..holders.finder import HolderFinder
from ..holders.roots import RootProvider
from ..pytorch import allocator, memory_map, tensors
from ..pytorch.allocator import Counters
from ..pytorch.cache_calls import CacheCalls
from ..pytorch.card_names import card_name
from ..pytorch.memory_map import Cache
from ..results.accounts import DeviceAccount
from ..results.cells import CellDevice
from ..results.diagnoses import Alert
from ..results.fixes import Wording
from ..results.holders import Holders
from ..units import MIB, size
from . import empty_cache
from .deletions import Deletions
from .empty_cache import WORTH_A_WARNING, Evidence
from .floors import Reruns

_FIRST_LOOK = 0.3  # seconds


class Warner:
    """A warning is not shown again while its cause stays the same."""

    def __init__(self, roots: RootProvider, finder: HolderFinder, wording: Wording) -> None:
        self._finder, self._wording = finder, wording
        self.deletions = Deletions(roots)
        self._reruns = Reruns()
        self._last_shown: dict[str, tuple[object, ...]] = {}
        self._last_first_look: tuple[object, ...] | None = None
        self.current: Alert | None = None  # the last warning, while it still holds

    def is_news(self, alert: Alert) -> bool:
        return not alert.cause or self._last_shown.get(alert.kind) != alert.cause

    def note_given(self, alert: Alert, shown: bool) -> None:
        self.current = alert
        if shown:
            self._last_shown[alert.kind] = alert.cause

    def note_change(self, before: Sequence[Counters], after: Sequence[Counters]) -> None:
        """Once memory has come back, the last warning is out of date, and may be given anew."""
        for old, new in zip(before, after, strict=False):
            if max(old.allocated - new.allocated, old.reserved - new.reserved) >= WORTH_A_WARNING:
                self._last_shown.pop("empty_cache", None)
                self._last_first_look = self.current = None

    def after_empty_cache(
        self, calls: CacheCalls, cards: Sequence[DeviceAccount], may_show: bool
    ) -> Alert | None:
        if reason := memory_map.why_no_map():
            evidence = Evidence(calls, cards, Cache(), reason)
            if evidence.needs_holders:
                return empty_cache.still_held(evidence, Holders(), self._wording)
            return self._only_the_context(calls, cards, not any(c.allocated for c in cards))
        blocks = memory_map.read()
        evidence = Evidence(calls, cards, blocks.cache())
        if (survivors := self.deletions.take()) and may_show:
            with self._finder.automatic_search() as search:
                found = survivors.marked_in(search)
            if any(each._just_deleted for each in found.holders):
                self._last_shown.pop("empty_cache", None)  # a new deletion is news
            alert = empty_cache.still_held(evidence, found, self._wording)
            if alert or evidence.needs_holders:
                return alert
        if not evidence.needs_holders:
            is_empty = blocks.workspaces(blocks.sizes) == blocks.sizes.keys()
            if is_empty and blocks.sizes:
                is_empty = tensors.addresses_in_the_heap().isdisjoint(blocks.sizes)
            return self._only_the_context(calls, cards, is_empty)
        # Many notebooks end every cell with this call. A full search at each would be felt.
        found = self._finder.find_among(None, seconds=_FIRST_LOOK)
        alert = empty_cache.still_held(evidence, found, self._wording)
        if found.complete or not may_show:
            return alert
        first_look = (alert and alert.cause, found.unexplained // WORTH_A_WARNING)
        if first_look == self._last_first_look:
            return alert and replace(alert, cause=self._last_shown.get(alert.kind, alert.cause))
        self._last_first_look = first_look
        found = self._finder.find_among(None)
        return empty_cache.still_held(evidence, found, self._wording)

    def _only_the_context(
        self, calls: CacheCalls, cards: Sequence[DeviceAccount], has_no_tensors: bool
    ) -> Alert | None:
        in_use = [c for c in cards if c.index is not None and allocator.has_context(c.index)]
        if in_use and has_no_tensors and not calls.freed and calls.left <= WORTH_A_WARNING:
            return empty_cache.only_the_context(calls, in_use, self._wording)
        return None

    def after_run(
        self, source: str, count: int | None, devices: Sequence[CellDevice], may_show: bool
    ) -> Alert | None:
        """A warning for a cell that adds memory every time it is run."""
        streaks = [(device, self._reruns.add(source, count, device)) for device in devices]
        for device, counts in streaks:
            if not counts:
                continue
            headline = (
                f"Memory on {card_name(device.index)} is growing with each run of this cell: "
                f"+{size(device.allocated_delta)} again, {len(counts)} runs in a row."
            )
            alert = Alert("growth", headline, cause=("reruns", hash(source)))
            return self.with_holders(alert, counts) if may_show and self.is_news(alert) else alert
        return None

    def with_holders(self, alert: Alert, counts: Sequence[int | None]) -> Alert:
        """Add the largest holders of what these cells allocated."""
        why = self._wording.mention("why")
        if not memory_map.why_no_map():
            found = self._finder.find_among(lambda _, cell: cell in counts)
            least = max(MIB, sum(each.bytes for each in found.holders) / 10)
            large = tuple(each for each in found.holders[:3] if each.bytes >= least)
            if found.complete and (large or found.unexplained < WORTH_A_WARNING):
                return replace(alert, holders=large, notes=())
            if large:
                return replace(alert, holders=large, notes=(f"{why} has the rest.",))
        return replace(alert, notes=(f"{why} lists what holds it.",))
