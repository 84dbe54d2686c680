"""What `empty_cache()` can give back, and why the rest of the cache stays."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..probes.allocator import Segment
from ..units import MIB

_PAGE = {"small": 2 * MIB, "large": 20 * MIB}  # expandable segments unmap whole pages


class Cache(NamedTuple):
    releasable: int = 0
    pinned: int = 0  # unused, in a segment that also has a live block
    graph_pools: int = 0  # unused, in the private pool of a CUDA graph


def split(segments: Iterable[Segment], dying: Collection[int] = ()) -> Cache:
    """Divide the unused bytes of `segments`, as they would be with the `dying` blocks gone."""
    releasable = pinned = pools = 0
    for segment in segments:
        unused = segment["total_size"] - segment["allocated_size"]
        if dying:
            unused = sum(end - start for start, end in _gaps(segment, dying))
        if tuple(segment.get("segment_pool_id", (0, 0))) != (0, 0):
            pools += unused
            continue
        if segment.get("is_expandable"):
            page, gaps = _PAGE[segment["segment_type"]], _gaps(segment, dying) if unused else []
            free = sum(max(0, end - end % page - _round_up(start, page)) for start, end in gaps)
        else:
            free = unused if unused == segment["total_size"] else 0
        releasable += free
        pinned += unused - free
    return Cache(releasable, pinned, pools)


def pinning_blocks(segments: Iterable[Segment]) -> dict[int, int]:
    """The live blocks of mostly empty segments, each with its share of the bytes pinned."""
    shares = {}
    for segment in segments:
        least = max(segment["allocated_size"], 2 * MIB)
        is_sparse = segment["total_size"] - segment["allocated_size"] > least
        if is_sparse and (pinned := split([segment]).pinned) > least:
            live = [b["address"] for b in segment["blocks"] if b["state"] == "active_allocated"]
            shares.update(dict.fromkeys(live, pinned // max(1, len(live))))
    return shares


def segments_for(sizes: Collection[int]) -> int:
    """About how much the allocator reserves to place these new blocks."""
    small = sum(n for n in sizes if n <= MIB)
    medium = sum(n for n in sizes if MIB < n < 10 * MIB)
    large = sum(_round_up(n, 2 * MIB) for n in sizes if n >= 10 * MIB)
    return _round_up(small, _PAGE["small"]) + _round_up(medium, _PAGE["large"]) + large


def _round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def _gaps(segment: Segment, dying: Collection[int]) -> list[tuple[int, int]]:
    """The unused stretches of a segment, as offsets from its start."""
    gaps: list[tuple[int, int]] = []
    start = 0
    for block in segment["blocks"]:
        end = start + block["size"]
        if block["state"] != "active_allocated" or block["address"] in dying:
            gaps.append((gaps.pop()[0] if gaps and gaps[-1][1] == start else start, end))
        start = end
    return gaps
