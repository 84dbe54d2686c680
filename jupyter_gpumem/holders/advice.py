"""What a fix costs, and what to do where there is none, in words."""

from itertools import islice

from ..results.fixes import ENDS_THE_KERNEL, Wording
from ..units import MIB, listed
from .members import members
from .plans import Plan
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .targets import Target

DETACH = (
    "Keeps the values and drops their autograd graphs, so backward() no longer reaches through "
    "them. To prevent this, store .item() or .detach(), and evaluate under torch.no_grad()."
)
COMPACT = "Keeps the values, in copies of their own and without autograd graphs."
OFFLOAD = "Keeps the values, on the CPU and without autograd graphs."
_MOST_MEMBERS, _MOST_LOOKED_INTO = 1000, 8
WORTH_A_RELEASE = 64 * MIB


def for_free(snapshot: HeapSnapshot, targets: list[Target]) -> str:
    names = [target.label for target in targets]
    return f"Deletes {listed(names, len(names))}{what_goes_too(snapshot, targets)}."


def what_goes_too(snapshot: HeapSnapshot, targets: list[Target]) -> str:
    """The values inside these that are not on a GPU, as the end of a sentence."""
    others = []
    for target in targets:
        for node in target.nodes[:_MOST_LOOKED_INTO]:
            others += _other_values(snapshot, node, target.label, depth=2)
    return f"; with that goes {listed(list(dict.fromkeys(others)), 4)}" if others else ""


def _other_values(snapshot: HeapSnapshot, node: int, path: str, depth: int) -> list[str]:
    if not depth or snapshot.is_module(node) or snapshot.is_optimizer(node):
        return []
    found, looked_into = [], 0
    for member in islice(members(snapshot.object(node)), _MOST_MEMBERS):
        if member.value is None or (member.slot.is_attribute and member.slot.key.startswith("_")):
            continue
        if id(member.value) not in snapshot.graph.parents:
            found.append(path + member.word)
        elif (looked_into := looked_into + 1) <= _MOST_LOOKED_INTO:
            found += _other_values(snapshot, id(member.value), path + member.word, depth - 1)
    return found


def side_effects(plan: Plan) -> str:
    if not plan.hidden:
        return ""
    labels = listed(sorted({root.label for root in plan.hidden}))
    if any(root.is_traceback for root in plan.hidden):
        return f" Drops {labels}, which ends post-mortem debugging (%debug)."
    return f" Drops {labels}."


def for_a_graphs_input(root: Root, wording: Wording) -> str:
    return (
        "A live CUDA graph may read this, so it cannot be moved. Delete the graph first "
        "(`torch.compiler.reset()` for a compiled model); or, if no graph reads it: "
        + wording.mention("free", root.label)
    )


def without_a_fix(holding: list[Root], size: int, wording: Wording) -> str:
    advice = next(filter(None, map(_by_its_keeper, holding)), None)
    advice = advice or "No one step frees this: drop each reference to it."
    if size < WORTH_A_RELEASE:
        return advice
    return f"{advice} Failing that: {wording.mention('release', '--keep')}, {ENDS_THE_KERNEL}."


def _by_its_keeper(root: Root) -> str | None:
    if root.source is Source.THREAD:
        return f"It is in use ({root.label}): let that function return."
    if root.source is Source.LIBRARY:
        return f"{root.module} keeps it: use its own call to clear or reset it."
    if root.source is Source.NATIVE:
        return "C code keeps it, as for a registered callback: unregister it."
    return None
