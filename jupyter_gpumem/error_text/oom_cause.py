"""The cause of an out-of-memory error: what would leave room for the request, were it gone."""

from typing import Literal, NamedTuple

from ..units import GIB, MIB, listed, size
from .family import Facts

Cause = Literal[
    "request_exceeds_card", "limit", "outside_pytorch", "fragmentation", "tensors", "card_had_room"
]
NEEDED = ("requested", "total", "free", "allocated", "reserved")

_CONTEXT = 300 * MIB  # about the least that a process keeps outside PyTorch's allocator
_LARGEST_CONTEXT = 1.25 * GIB
# Shares of the card. With less room to spare than this, the next request would fail instead.
_TO_SPARE, _WORTH_A_MENTION = 0.05, 0.02


class Verdict(NamedTuple):
    """A cause, the arithmetic behind it in words, and the other causes that contributed."""

    cause: Cause | None
    summary: str
    also: tuple[Cause, ...] = ()


def judge(facts: Facts) -> Verdict:
    requested, total, free, allocated, reserved = (facts.get(name) for name in NEEDED)
    if requested is not None and total is not None and requested > total:
        return Verdict(
            "request_exceeds_card",
            f"One request, of {size(requested)}, is larger than the whole card ({size(total)}).",
        )
    if requested is not None and free is not None and (verdict := _despite_room(facts)):
        return verdict
    if requested is None or total is None or free is None or allocated is None:
        return _undecided(facts)
    if reserved is None:
        is_full = allocated + requested > total - min(_CONTEXT, total * _TO_SPARE)
        return Verdict("tensors", _summary("tensors", facts)) if is_full else _undecided(facts)
    removable: dict[Cause, float] = {
        "outside_pytorch": total - free - reserved - min(_LARGEST_CONTEXT, 0.3 * total),
        "fragmentation": reserved - allocated,
    }
    ranked = sorted(removable, key=lambda each: -removable[each])
    mending = [each for each in ranked if _would_mend(removable[each], facts)]
    cause: Cause = mending[0] if mending else "tensors"
    also: list[Cause] = [each for each in ranked if removable[each] >= total * _WORTH_A_MENTION]
    if allocated >= total / 4:
        also.append("tensors")
    return Verdict(cause, _summary(cause, facts), tuple(each for each in also if each != cause))


def _would_mend(removed: float, facts: Facts) -> bool:
    """The request would fit, and either with room to spare, or thanks to a large gain."""
    left, to_spare = facts["free"] + removed - facts["requested"], facts["total"] * _TO_SPARE
    is_large = removed >= max(2 * to_spare, 1)
    return left >= 0 and (is_large or (left >= to_spare and removed >= to_spare))


def _summary(cause: Cause, facts: Facts) -> str:
    requested, total, free, allocated = (facts[name] for name in NEEDED[:4])
    if cause == "outside_pytorch":
        reserved = facts["reserved"]
        return (
            f"{size(total - free - reserved)} is held outside PyTorch: {size(total)} total - "
            f"{size(free)} free - {size(reserved)} reserved. That left no room for "
            f"{size(requested)}."
        )
    if cause == "fragmentation":
        reserved = facts["reserved"]
        return (
            f"Fragmentation: {size(reserved)} reserved - {size(allocated)} in use = "
            f"{size(reserved - allocated)} unused, but in pieces, none of which fits "
            f"{size(requested)}."
        )
    what = "Live tensors fill the card" if allocated > requested else "The request is too large"
    return (
        f"{what}: {size(requested)} was asked for, with {size(free)} free of {size(total)} and "
        f"{size(allocated)} in tensors."
    )


def _despite_room(facts: Facts) -> Verdict | None:
    requested, free, allowed = facts["requested"], facts["free"], facts.get("allowed")
    held = facts.get("reserved", facts.get("allocated"))
    if (
        allowed is not None
        and held is not None
        and allowed < 0.99 * facts.get("total", 2 * allowed)
    ):
        in_the_way = held if free >= requested else facts.get("allocated", 0)
        if in_the_way + requested > allowed:
            return Verdict(
                "limit",
                f"This process is limited to {size(allowed)}: {size(held)} held + "
                f"{size(requested)} asked for is over that. The card had {size(free)} free.",
            )
    # A message cut short before its allocator figures may have lost the mention of a limit.
    if free >= 1.05 * requested + 20 * MIB and held is not None:
        return Verdict(
            "card_had_room", f"The card had room: {size(free)} was free for {size(requested)}."
        )
    return None


def _undecided(facts: Facts) -> Verdict:
    missing = [name for name in NEEDED if name not in facts]
    asked = f" asking for {size(facts['requested'])}" if "requested" in facts else ""
    return Verdict(
        None,
        f"The GPU ran out of memory{asked}, but the cause needs numbers that are missing from "
        f"the message: {listed(missing, len(missing))}.",
    )


def advice_for(
    cause: Cause | None, facts: Facts, others: dict[int, int], loading: bool
) -> list[str]:
    """The remedies that the message alone justifies. See `vendors` for `$name`."""
    if cause is None:
        return ["Paste the whole message, or run the cell again with the extension loaded."]
    if cause == "outside_pytorch":
        advice = _outside(facts, others)
    elif loading and cause in ("tensors", "request_exceeds_card"):
        advice = [
            "Load it in half precision (`model.half()` before the move) or quantised, or spread it "
            "over several cards.",
            "In a notebook, an earlier copy may still be on the card: $why.",
        ]
    else:
        advice = list(_ADVICE[cause])
    return [WHILE_LOADING, *advice] if loading else advice


WHILE_LOADING = "It failed while putting the weights on the card, so no batch size will help."
_ADVICE: dict[Cause, tuple[str, ...]] = {
    "request_exceeds_card": (
        "Freeing memory cannot help. Check the shapes in the failing line for an unintended "
        "broadcast, or a length that is squared, as in attention; then do that step in chunks.",
    ),
    "limit": (
        "Raise or remove the limit: `$module.set_per_process_memory_fraction(1.0)`, or the "
        "setting of the library that made it.",
    ),
    "fragmentation": (
        "Set `$allocator=expandable_segments:True` before $runtime starts. Where that is "
        "not supported, as on Windows, try `max_split_size_mb:128`.",
        "Pad batches to a few fixed sizes, or run the largest first.",
    ),
    "tensors": (
        "Use a smaller batch, with gradient accumulation. Find its size with $fit_batch.",
        "For inference, use `torch.no_grad()`. For training, use autocast or checkpointing.",
        "If it ran well for a while first, something is piling up: see $why.",
    ),
    "card_had_room": (
        "Look at the host: Windows' page file or free RAM, a container's GPU quota, or another "
        "process that came and went.",
    ),
}


def _outside(facts: Facts, others: dict[int, int]) -> list[str]:
    advice = []
    if others:
        ranked = sorted(others.items(), key=lambda item: -item[1])
        # In a container, PyTorch does not recognise its own pid in the list.
        caveat = "" if "process" in facts else " One of them may be this process."
        named = listed([f"{pid} ({size(amount)})" for pid, amount in ranked])
        advice.append(f"Processes on the card: {named}.{caveat}")
    own_share = facts.get("process", 0) - facts["reserved"]
    if own_share > _LARGEST_CONTEXT:
        advice.append(
            f"{size(own_share)} of it is in this same process: look for TensorFlow, JAX or CuPy."
        )
    if own_share < (facts["total"] - facts["free"] - facts["reserved"]) * 0.8:
        advice.append("See who has it with $processes, or take a freer card: $pick.")
    return advice
