"""What holds the storages that are parked."""

from collections.abc import Iterator

from ..errors import GpumemError
from ..pytorch import moved
from ..results.holders import ParkedHolder
from . import snapshot as snapshots
from . import targets
from .attribution import Attribution
from .clock import Clock
from .roots import RootProvider
from .snapshot import HeapSnapshot
from .summary import HolderSummary


def parked_holders(roots: RootProvider, name: str | None, clock: Clock) -> tuple[ParkedHolder, ...]:
    """Largest first: all, or those of one variable or path."""
    if not (parked := moved.parked()):
        return ()
    with snapshots.take_moved(roots, parked, clock) as snapshot:
        target = _resolve(snapshot, roots, name) if name else None
        if name and not (target and target.root):
            return ()
        found = list(_holders(snapshot, target))
    return tuple(sorted(found, key=lambda each: -each.bytes))


def _holders(snapshot: HeapSnapshot, target: targets.Target | None) -> Iterator[ParkedHolder]:
    attribution = Attribution(snapshot, first=[target.root] if target and target.root else [])
    wanted = snapshot.graph.blocks_under(target.nodes) if target else snapshot.blocks.sizes.keys()
    device_of = snapshot.blocks.device_of
    for share in attribution.shares:
        blocks = [address for address in share.blocks if address in wanted]
        for device in {device_of[address] for address in blocks}:
            here = [address for address in blocks if device_of[address] == device]
            summary = HolderSummary(snapshot, attribution, share, here)
            path = target.label if target else summary.path
            yield ParkedHolder(path, device, summary.bytes, summary.description)


def _resolve(snapshot: HeapSnapshot, roots: RootProvider, name: str) -> targets.Target | None:
    try:
        return targets.resolve(snapshot, roots.variable_names(), name)
    except GpumemError:  # it may still name something on a card
        return None
