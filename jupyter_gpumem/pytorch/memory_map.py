"""Read the allocator's map: its segments, the live blocks in each, and what could be released."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import GpumemError
from ..interpreter import collector
from ..units import MIB
from . import allocator, private_api, runtime, spilled
from .raw_map import raw_segments

# These sizes are those of PyTorch's allocator.
SMALL_BLOCK = MIB  # Blocks up to this size share small segments.
_MEDIUM_BLOCK = 10 * MIB  # Smaller blocks share medium segments. Any other gets its own segment.
_SMALL_SEGMENT = 2 * MIB  # An expandable segment has pages of one of these two sizes.
_MEDIUM_SEGMENT = 20 * MIB
_GRAIN = 512

_WORKSPACE_BEFORE_HOPPER = 8_519_680
_MOST_THREADS = 32  # Python's thread pools stop at this size, and each thread may have a workspace.

PoolId = tuple[int, int]


@dataclass
class Segment:
    """One allocation from the driver, which PyTorch divides into blocks."""

    device: int
    address: int
    size: int
    blocks: dict[int, int]  # This has the size of each live block, in the order of their addresses.
    page: int | None = None  # An expandable segment is released in pages of this size.
    pool: PoolId | None = None  # This is set in a private pool, such as a CUDA graph's.

    @property
    def unused(self) -> int:
        return self.size - sum(self.blocks.values())

    def releasable(self, dying: Collection[int] = ()) -> int:
        """Return what `empty_cache()` would give back, with the `dying` blocks gone."""
        if self.pool:
            return 0
        live = [address for address in self.blocks if address not in dying]
        if self.page:
            return self._empty_pages(live, self.page) * self.page
        if live:
            return 0
        return self.size

    def _empty_pages(self, live: list[int], page: int) -> int:
        """Count the whole pages in the gaps around the live blocks."""
        pages = 0
        gap_start = 0
        for address in [*live, self.address + self.size]:
            gap_end = address - self.address
            first_page = _round_up(gap_start, page) // page
            pages += max(0, gap_end // page - first_page)
            gap_start = gap_end + self.blocks.get(address, 0)
        return pages


class Cache(NamedTuple):
    """The bytes that are reserved and unused, outside private pools."""

    releasable: int = 0
    unreleasable: int = 0  # These share a segment with a live block.


class Packed(NamedTuple):
    """The bytes in each kind of segment."""

    small: int
    large: int


class MemoryMap:
    """All segments at one moment. A block is known by its address."""

    def __init__(
        self, segments: list[Segment], workspace_sized: dict[int, int] | None = None
    ) -> None:
        """`workspace_sized` has the stream of each block that has a cuBLAS workspace's size."""
        self.segments = segments
        self._workspace_sized = workspace_sized or {}
        self.sizes: dict[int, int] = {}
        for segment in segments:
            self.sizes.update(segment.blocks)

    @cached_property
    def device_of(self) -> dict[int, int]:
        devices: dict[int, int] = {}
        for segment in self.segments:
            devices.update(dict.fromkeys(segment.blocks, segment.device))
        return devices

    @cached_property
    def pools(self) -> set[PoolId]:
        return {segment.pool for segment in self.segments if segment.pool}

    def bytes_of(self, blocks: Iterable[int]) -> int:
        return sum(self.sizes[address] for address in blocks)

    def cache(self, dying: Collection[int] = (), device: int | None = None) -> Cache:
        """Return the unused bytes on one GPU or on all, with the `dying` blocks gone."""
        releasable = unreleasable = 0
        for segment in self.segments:
            if segment.pool or device not in (None, segment.device):
                continue
            used = sum(size for address, size in segment.blocks.items() if address not in dying)
            released = segment.releasable(dying)
            releasable += released
            unreleasable += segment.size - used - released
        return Cache(releasable, unreleasable)

    def new_segments(self, copies: dict[int, list[int]], dying: Collection[int]) -> dict[int, int]:
        """Estimate how much more the allocator must reserve on each GPU, to replace some blocks.

        `copies` has the sizes of the copies that replace each block, by that block's address.
        """
        without_room: dict[int, list[int]] = {}
        for segment in self.segments:
            segment_stays = segment.page is None and not segment.releasable(dying)
            for address in segment.blocks.keys() & copies.keys():
                was_small = segment.blocks[address] <= SMALL_BLOCK
                for size in copies[address]:
                    # A copy fits where its block was, unless it needs another kind of segment.
                    is_small = size <= SMALL_BLOCK
                    if not segment_stays or is_small != was_small:
                        without_room.setdefault(segment.device, []).append(size)
        return {device: reserved_for(sizes) for device, sizes in without_room.items()}

    def including(self, segments: list[Segment]) -> "MemoryMap":
        return MemoryMap(self.segments + segments, self._workspace_sized)

    @cached_property
    def stragglers(self) -> dict[int, int]:
        """The live blocks of mostly empty segments, each with its share of what is unreleasable."""
        shares: dict[int, int] = {}
        for segment in self.segments:
            if segment.pool or segment.size <= _SMALL_SEGMENT or not segment.blocks:
                continue
            used = sum(segment.blocks.values())
            unreleasable = segment.size - used - segment.releasable()
            if unreleasable > max(used, _SMALL_SEGMENT):
                shares.update(dict.fromkeys(segment.blocks, unreleasable // len(segment.blocks)))
        return shares

    def workspaces(self, unfound: Collection[int]) -> set[int]:
        """Pick the blocks that seem to be cuBLAS workspaces from those that no tensor explains.

        cuBLAS has one for each thread and stream. Tensors that only C++ holds can have the same
        round size, so too many blocks of one such size are taken to be tensors.
        """
        groups: dict[tuple[int, int, int], list[int]] = {}
        for address, stream in self._workspace_sized.items():
            if address in unfound:
                key = (self.device_of[address], stream, self.sizes[address])
                groups.setdefault(key, []).append(address)

        most_threads = _MOST_THREADS
        if sum(map(len, groups.values())) != len(unfound):
            most_threads = 2  # C++ does hold tensors, so allow only for forward and backward.

        workspaces = set()
        for (_, _, size), addresses in groups.items():
            is_round = size % MIB == 0
            if not is_round or len(addresses) <= most_threads:
                workspaces.update(addresses)
        return workspaces

    def rule_out_tensors(self, addresses: Collection[int]) -> None:
        """Note that these blocks hold tensors, and so are not workspaces."""
        for address in self._workspace_sized.keys() & addresses:
            del self._workspace_sized[address]


def why_no_map() -> str | None:
    """Return a clause that says why blocks cannot be traced to tensors, or None if they can."""
    if runtime.started() and allocator.backend() != "native":
        return f"PyTorch's {allocator.backend()} allocator does not list its allocations"
    return allocator.why_no_counters() or private_api.problem()


def read() -> MemoryMap:
    """Read the map, which is empty before CUDA starts. Raise GpumemError if there is no map."""
    if not runtime.started():
        return MemoryMap([])
    reason = why_no_map()
    if reason:
        raise GpumemError(f"Cannot tell what holds the memory: {reason}.")
    with collector.paused():
        return _parse(spilled.left_out_of(raw_segments()))


def read_spilled() -> MemoryMap:
    """Read the map of the CPU RAM that holds spilled tensors."""
    segments = _parse(spilled.segments()).segments
    for segment in segments:
        segment.pool = None  # Unlike a graph's pool, this one lets its tensors go.
    return MemoryMap(segments)


def _parse(snapshot: list[dict[str, Any]]) -> MemoryMap:
    segments = []
    workspace_sized = {}
    sizes_of_workspaces = workspace_sizes()
    for raw in snapshot:
        segment = _empty_segment(raw)
        for block in raw["blocks"]:
            if block["state"] == "active_allocated":
                segment.blocks[block["address"]] = block["size"]
                if block["requested_size"] in sizes_of_workspaces:
                    workspace_sized[block["address"]] = raw["stream"]
        segments.append(segment)
    return MemoryMap(segments, workspace_sized)


def _empty_segment(raw: dict[str, Any]) -> Segment:
    segment = Segment(raw["device"], raw["address"], raw["total_size"], blocks={})
    if any(raw.get("segment_pool_id", ())):
        segment.pool = raw["segment_pool_id"]
    if raw.get("is_expandable"):
        segment.page = _SMALL_SEGMENT if raw["segment_type"] == "small" else _MEDIUM_SEGMENT
    return segment


def workspace_sizes() -> set[int]:
    """Return the sizes of the blocks that cuBLAS and cuBLASLt keep for each thread and stream."""
    torch = runtime.loaded()
    with contextlib.suppress(AttributeError):  # Older PyTorch cannot be asked.
        return {torch._C._cuda_getCublasWorkspaceSize(), torch._C._cuda_getCublasLtWorkspaceSize()}

    if torch.version.hip:
        for_cublas = {32 * MIB, 128 * MIB}
        for_cublas_lt = 76 * MIB
    else:
        for_cublas = {_WORKSPACE_BEFORE_HOPPER, 32 * MIB}
        for_cublas_lt = MIB
    chunks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    if chunks:
        for_cublas = {sum(int(kib) * 1024 * int(count) for kib, count in chunks)}
    return {*for_cublas, for_cublas_lt}


def block_size(requested: int) -> int:
    return _round_up(requested, _GRAIN)


def has_own_segment(size: int) -> bool:
    """Whether a new segment of this size is for a single block, and so tells that block's size."""
    return size >= _MEDIUM_BLOCK and size != _MEDIUM_SEGMENT


def reserved_for(sizes: Collection[int]) -> int:
    """Estimate how much the allocator reserves to place these blocks in new segments."""
    small = medium = large = 0
    for size in sizes:
        if size <= SMALL_BLOCK:
            small += size
        elif size < _MEDIUM_BLOCK:
            medium += size
        else:
            large += _round_up(size, _SMALL_SEGMENT)
    return _round_up(small, _SMALL_SEGMENT) + _round_up(medium, _MEDIUM_SEGMENT) + large


def packed_size(requests: Collection[int]) -> Packed:
    """Return the least that the allocator could reserve for requests of these sizes."""
    small = large = 0
    for size in requests:
        if size <= SMALL_BLOCK:
            small += block_size(size)
        else:
            large += block_size(size)
    return Packed(_round_up(small, _SMALL_SEGMENT), _round_up(large, _SMALL_SEGMENT))


def _round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit
