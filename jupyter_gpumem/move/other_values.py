"""Find the values that are not on a GPU, but that `free` deletes with the object that has them."""

from itertools import islice

from ..holders.members import members
from ..holders.snapshot import HeapSnapshot
from ..holders.targets import Target

_MOST_LEVELS = 2
_MOST_MEMBERS = 1000
_MOST_LOOKED_INTO = 8


def other_values(snapshot: HeapSnapshot, targets: list[Target]) -> list[str]:
    """Return the paths of such values. In a large or deep object, only the first are found."""
    paths = []
    for target in targets:
        for node in target.nodes[:_MOST_LOOKED_INTO]:
            paths += _values_in(snapshot, node, target.label, _MOST_LEVELS)
    return list(dict.fromkeys(paths))


def _values_in(snapshot: HeapSnapshot, node: int, path: str, levels: int) -> list[str]:
    # Nobody is surprised that the settings of a model or an optimizer go with it.
    if not levels or snapshot.is_module(node) or snapshot.is_optimizer(node):
        return []
    paths = []
    looked_into = 0
    for member in islice(members(snapshot.object(node)), _MOST_MEMBERS):
        is_private = member.slot.is_attribute and member.slot.key.startswith("_")
        if member.value is None or is_private:
            continue
        leads_to_a_gpu = id(member.value) in snapshot.graph.parents
        if not leads_to_a_gpu:
            paths.append(path + member.word)
        elif looked_into < _MOST_LOOKED_INTO:
            looked_into += 1
            paths += _values_in(snapshot, id(member.value), path + member.word, levels - 1)
    return paths
