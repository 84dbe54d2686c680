"""Explain why `empty_cache()` gave back little or nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from ..pytorch import allocator, tensors
from ..pytorch.cache_calls import CacheCalls
from ..pytorch.memory_map import Cache, MemoryMap
from ..results.accounts import DeviceAccount
from ..results.diagnoses import Alert
from ..results.fixes import Wording
from ..results.holders import Holder, Holders, Unexplained
from ..units import MIB
from . import messages

WORTH_A_WARNING = 64 * MIB
_LEAST_DELETED = 4 * MIB  # A smaller remnant of a deleted value is often just a loop's last item.
_MOST_HOLDERS = 4


class Evidence(NamedTuple):
    """The state of the GPUs at the end of a span that called `empty_cache()`."""

    calls: CacheCalls
    accounts: Sequence[DeviceAccount]
    cache: Cache
    why_no_map: str | None = None

    @property
    def needs_holders(self) -> bool:
        """Enough is left that a search for its holders could lead to a warning."""
        if self.calls.left <= WORTH_A_WARNING:
            return False
        allocated = sum(account.allocated or 0 for account in self.accounts)
        return self.calls.did_little or allocated > WORTH_A_WARNING


def still_held(evidence: Evidence, found: Holders, wording: Wording) -> Alert | None:
    """Name what holds the memory that the calls did not free."""
    calls = evidence.calls
    cache = evidence.cache
    deleted = [holder for holder in found.holders if _was_just_deleted(holder)]
    if not calls.did_little or calls.left <= WORTH_A_WARNING:
        # The calls worked, so we mention only memory that the user cannot have meant to keep.
        unwanted = deleted + _large_hidden_holders(found, deleted)
        if not unwanted:
            return None
        found = Holders(tuple(unwanted), complete=found.complete)
        cache = Cache()

    reserved = {}
    for account in evidence.accounts:
        reserved[account.label] = (account.allocated or 0) + (account.cached or 0)
    least_size = max(MIB, sum(reserved.values()) // 100)
    ranked = _ranked_holders(found, deleted, least_size)
    shown = tuple(ranked[:_MOST_HOLDERS])
    cache_notes = _notes_on_the_cache(cache, found, least_size, wording)

    notes = list(cache_notes.values())
    if evidence.why_no_map:
        notes.append(messages.holders_unknown(evidence.why_no_map))
    elif len(ranked) > len(shown) or not found.complete or not (shown or notes):
        notes.append(messages.see_why(wording))
    cause = (*sorted(map(_identity, shown)), *cache_notes)
    headline = messages.still_held(calls, reserved, deleted)
    return Alert("empty_cache", headline, cause, shown, tuple(notes))


def _was_just_deleted(holder: Holder) -> bool:
    return holder._just_deleted and holder.bytes >= _LEAST_DELETED


def _large_hidden_holders(found: Holders, deleted: list[Holder]) -> list[Holder]:
    hidden = [holder for holder in found.holders if holder.hidden and holder not in deleted]
    if sum(holder.bytes for holder in hidden) > WORTH_A_WARNING:
        return hidden
    return []


def _ranked_holders(
    found: Holders, deleted: list[Holder], least_size: int
) -> list[Holder | Unexplained]:
    """Put what the user has tried to get rid of before what they are still using."""
    holders: list[Holder | Unexplained] = []
    for holder in found.holders:
        if holder.bytes >= least_size or holder in deleted:
            holders.append(holder)
    for part in found.unexplained_parts:
        if part.bytes >= least_size and part.reason != "not_searched":
            holders.append(part)

    def rank(holder: Holder | Unexplained) -> tuple[bool, bool, int]:
        is_unwanted = isinstance(holder, Holder) and bool(holder.deleted or holder.hidden)
        return holder not in deleted, not is_unwanted, -holder.bytes

    return sorted(holders, key=rank)


def _identity(holder: Holder | Unexplained) -> str:
    if isinstance(holder, Holder):
        return holder.path
    return holder.reason


def _notes_on_the_cache(
    cache: Cache, found: Holders, least_size: int, wording: Wording
) -> dict[str, str]:
    """Write one note for each reason why unused memory is still reserved."""
    least_of_ordinary_cache = 10 * least_size  # A little of this is normal.
    notes: dict[str, str] = {}
    for part in found.unreleasable:
        if part.reason == "fragmentation" and part.bytes < least_of_ordinary_cache:
            continue
        if part.bytes >= least_size:
            notes.setdefault(part.reason, messages.unreleasable(part, wording))
    if cache.releasable >= least_of_ordinary_cache:
        notes["freed since"] = messages.freed_after_the_call(cache.releasable, wording)
    return notes


def has_no_tensors(blocks: MemoryMap) -> bool:
    """Every block that is left is a workspace of cuBLAS, which is no tensor of the user's."""
    if blocks.workspaces(blocks.sizes) != blocks.sizes.keys():
        return False
    # A tensor can have the size of a workspace.
    return not blocks.sizes or tensors.addresses_in_the_heap().isdisjoint(blocks.sizes)


def only_the_context(evidence: Evidence, wording: Wording) -> Alert | None:
    """Explain a call that freed nothing, when no tensors are left."""
    calls = evidence.calls
    if calls.freed or calls.left > WORTH_A_WARNING:
        return None
    context_sizes = []
    for account in evidence.accounts:
        if account.index is not None and allocator.has_context(account.index):
            context_sizes.append(account.overhead)
    if not context_sizes:
        return None
    total = None
    if None not in context_sizes:
        total = sum(filter(None, context_sizes))
    return Alert(
        "empty_cache",
        messages.only_the_context(calls, total),
        cause=("context",),
        notes=(messages.how_to_free_the_context(wording),),
    )
