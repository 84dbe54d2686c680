"""Why `empty_cache()` gave little or nothing back."""

from collections.abc import Sequence
from typing import NamedTuple

from ..pytorch.cache_calls import CacheCalls
from ..pytorch.memory_map import Cache
from ..results.accounts import DeviceAccount
from ..results.diagnoses import Alert
from ..results.fixes import ENDS_THE_KERNEL, Wording
from ..results.holders import Holder, Holders, Unexplained
from ..units import MIB, listed, size

WORTH_A_WARNING = 64 * MIB
_DELETED = 4 * MIB  # less than this of a deleted value is a loop's last item, or the like
_MOST_HOLDERS = 4


class Evidence(NamedTuple):
    """The state of the cards at the end of a span that called it."""

    calls: CacheCalls
    cards: Sequence[DeviceAccount]
    cache: Cache
    why_no_map: str | None = None

    @property
    def needs_holders(self) -> bool:
        """After a call that freed much, only hidden references are worth a warning."""
        allocated = sum(card.allocated or 0 for card in self.cards)
        is_suspect = self.calls.did_little or allocated > WORTH_A_WARNING
        return self.calls.left > WORTH_A_WARNING and is_suspect


def still_held(evidence: Evidence, found: Holders, wording: Wording) -> Alert | None:
    calls = evidence.calls
    deleted = [each for each in found.holders if each._just_deleted and each.bytes >= _DELETED]
    if not calls.did_little or calls.left <= WORTH_A_WARNING:
        hidden = [each for each in found.holders if each.hidden and each not in deleted]
        unwanted = deleted + hidden if sum(h.bytes for h in hidden) > WORTH_A_WARNING else deleted
        if not unwanted:
            return None
        found = Holders(tuple(unwanted), complete=found.complete)
        evidence = evidence._replace(cache=Cache())
    reserved = {card.label: (card.allocated or 0) + (card.cached or 0) for card in evidence.cards}
    least = max(MIB, sum(reserved.values()) // 100)
    parts = [part for part in found.unexplained_parts if part.reason != "not_searched"]
    everyone: list[Holder | Unexplained] = [*found.holders, *parts]
    large = [each for each in everyone if each.bytes >= least or each in deleted]
    large.sort(key=lambda each: (each not in deleted, not _is_unwanted(each), -each.bytes))
    shown = tuple(large[:_MOST_HOLDERS])
    notes = _notes_on_the_cache(evidence.cache, found, least, wording)
    cause = (*sorted(h.path if isinstance(h, Holder) else h.reason for h in shown), *notes)
    if evidence.why_no_map:
        notes["no map"] = f"Live tensors hold it; they cannot be named, as {evidence.why_no_map}."
    elif len(large) > len(shown) or not found.complete or not (shown or notes):
        notes["more"] = f"{wording.mention('why')} lists all that holds memory."
    where = listed([f"{size(n)} on {label}" for label, n in reserved.items() if n], 4)
    headline = f"{_outcome(calls)}: {where or size(calls.left)} is still held."
    if deleted and not calls.did_little:
        names = listed([f"`{name}`" for name in dict.fromkeys(each.deleted for each in deleted)])
        headline = f"{_outcome(calls)}, but not the deleted {names}: something still holds it."
    return Alert("empty_cache", headline, cause, shown, tuple(notes.values()))


def only_the_context(calls: CacheCalls, in_use: list[DeviceAccount], wording: Wording) -> Alert:
    overheads = [card.overhead for card in in_use if card.overhead is not None]
    amount = f" ({size(sum(overheads))})" if len(overheads) == len(in_use) else ""
    release = wording.mention("release", "--keep")
    return Alert(
        "empty_cache",
        f"{_outcome(calls)}: no tensors are left, only the CUDA context{amount}.",
        cause=("context",),
        notes=(f"It goes only with the process: {release}, {ENDS_THE_KERNEL}.",),
    )


def _is_unwanted(each: Holder | Unexplained) -> bool:
    """What the user has just tried to get rid of comes before what they are rightly using."""
    return isinstance(each, Holder) and bool(each.deleted or each.hidden)


def _outcome(calls: CacheCalls) -> str:
    subject = "empty_cache()" if calls.count == 1 else f"{calls.count:,} calls to empty_cache()"
    if not calls.freed:
        return f"{subject} freed nothing"
    return f"{subject} freed {'only ' if calls.did_little else ''}{size(calls.freed)}"


def _notes_on_the_cache(
    cache: Cache, found: Holders, least: int, wording: Wording
) -> dict[str, str]:
    notes: dict[str, str] = {}
    for each in found.unreleasable:
        if each.bytes >= least * (10 if each.reason == "fragmentation" else 1):
            step = each.advice
            if each._fix:
                step = f"To free it: {wording.in_a_sentence(each._fix)}."
            notes.setdefault(each.reason, f"{size(each.bytes)} is {each.description}. {step}")
    if cache.releasable >= least * 10:
        notes["freed since"] = (
            f"{size(cache.releasable)} was in use at the time and is only cache now: "
            f"{wording.mention('clean')} gives it back."
        )
    return notes
