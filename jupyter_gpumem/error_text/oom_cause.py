"""Find the cause of PyTorch's out-of-memory error from the numbers in its message.

The cause is whatever would leave room for the request if it were gone.
"""

from typing import Literal, NamedTuple

from ..units import GIB, MIB
from .facts import Facts

Cause = Literal[
    "request_exceeds_card", "limit", "outside_pytorch", "fragmentation", "tensors", "card_had_room"
]
NEEDED_FACTS = ("requested", "total", "free", "allocated", "reserved")

# A process keeps about this much outside PyTorch's allocator, for its CUDA context.
_SMALLEST_CONTEXT = 300 * MIB
LARGEST_CONTEXT = 1.25 * GIB

# These are shares of the GPU's memory.
_LARGEST_CONTEXT_SHARE = 0.3
_HEADROOM = 0.05  # With less than this to spare, the next request would fail instead.
_WORTH_A_MENTION = 0.02
_TENSORS_WORTH_A_MENTION = 0.25


class Verdict(NamedTuple):
    """The cause, which is None if numbers are missing, and the others that contributed."""

    cause: Cause | None
    also: tuple[Cause, ...] = ()


def judge(facts: Facts) -> Verdict:
    if _has(facts, "requested", "total") and facts["requested"] > facts["total"]:
        return Verdict("request_exceeds_card")
    if _has(facts, "requested", "free"):
        if _is_over_a_limit(facts):
            return Verdict("limit")
        if _gpu_had_room(facts):
            return Verdict("card_had_room")
    if _has(facts, *NEEDED_FACTS):
        return _judge_a_full_gpu(facts)
    if _has(facts, "requested", "total", "free", "allocated") and _tensors_fill_the_gpu(facts):
        return Verdict("tensors")
    return Verdict(None)


def missing_from(facts: Facts) -> tuple[str, ...]:
    return tuple(name for name in NEEDED_FACTS if name not in facts)


def held_by_pytorch(facts: Facts) -> int | None:
    return facts.get("reserved", facts.get("allocated"))


def held_outside_pytorch(facts: Facts) -> int:
    return facts["total"] - facts["free"] - facts["reserved"]


def _has(facts: Facts, *names: str) -> bool:
    return facts.keys() >= set(names)


def _is_over_a_limit(facts: Facts) -> bool:
    allowed = facts.get("allowed")
    held = held_by_pytorch(facts)
    if allowed is None or held is None:
        return False
    if "total" in facts and allowed >= 0.99 * facts["total"]:
        return False  # A limit of the whole GPU is no limit.
    if facts["free"] < facts["requested"]:
        # The GPU was full as well. The limit is to blame only if the tensors alone would break it.
        held = facts.get("allocated", 0)
    return held + facts["requested"] > allowed


def _gpu_had_room(facts: Facts) -> bool:
    if held_by_pytorch(facts) is None:
        return False  # The message was cut short, and may have lost its mention of a limit.
    return facts["free"] >= 1.05 * facts["requested"] + 20 * MIB


def _tensors_fill_the_gpu(facts: Facts) -> bool:
    context = min(_SMALLEST_CONTEXT, facts["total"] * _HEADROOM)
    return facts["allocated"] + facts["requested"] > facts["total"] - context


def _judge_a_full_gpu(facts: Facts) -> Verdict:
    """Blame the largest waste whose removal would help, or else the tensors."""
    total = facts["total"]
    context = min(LARGEST_CONTEXT, total * _LARGEST_CONTEXT_SHARE)
    waste: dict[Cause, float] = {
        "outside_pytorch": held_outside_pytorch(facts) - context,
        "fragmentation": facts["reserved"] - facts["allocated"],
    }
    largest_first = sorted(waste, key=lambda kind: -waste[kind])

    cause: Cause = "tensors"
    for kind in largest_first:
        if _would_help(waste[kind], facts):
            cause = kind
            break

    contributors = [kind for kind in largest_first if waste[kind] >= total * _WORTH_A_MENTION]
    if facts["allocated"] >= total * _TENSORS_WORTH_A_MENTION:
        contributors.append("tensors")
    if cause in contributors:
        contributors.remove(cause)
    return Verdict(cause, tuple(contributors))


def _would_help(gain: float, facts: Facts) -> bool:
    """The request must fit, and either the gain is large or there is headroom afterwards."""
    left_over = facts["free"] + gain - facts["requested"]
    if left_over < 0:
        return False
    headroom = facts["total"] * _HEADROOM
    if gain >= max(2 * headroom, 1):
        return True
    return left_over >= headroom and gain >= headroom
