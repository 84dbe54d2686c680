"""The allocator's map: its segments, the live blocks in each, and what could be released."""

import contextlib
import ctypes
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import GpumemError
from ..interpreter import collector
from ..units import MIB
from . import allocator, runtime
from .patches import Patch

SMALL_BLOCK = MIB  # blocks up to this size have segments of their own kind
_SMALL_SEGMENT, _MEDIUM_SEGMENT = 2 * MIB, 20 * MIB  # also the pages of expandable segments
_MEDIUM_BLOCK = 10 * MIB  # from here on, a block gets a segment to itself
_GRAIN = 512
_MOST_THREADS = 32  # that have multiplied matrices at once; Python's thread pools stop there

PoolId = tuple[int, int]


@dataclass
class Segment:
    """One allocation from the driver, which PyTorch divides into blocks."""

    device: int
    address: int
    size: int
    blocks: dict[int, int]  # the live ones' sizes by address, in order
    page: int | None = None  # an expandable segment is released in pages of this size
    pool: PoolId | None = None  # a private one, as of a CUDA graph

    @property
    def unused(self) -> int:
        return self.size - sum(self.blocks.values())

    def releasable(self, dying: Collection[int] = ()) -> int:
        """What `empty_cache()` would give back, with the `dying` blocks gone."""
        live = [address for address in self.blocks if address not in dying]
        if self.pool:
            return 0
        if self.page is None:
            return 0 if live else self.size
        pages, gap_start = 0, 0
        for address in [*live, self.address + self.size]:
            offset = address - self.address
            pages += max(0, offset // self.page - _round_up(gap_start, self.page) // self.page)
            gap_start = offset + self.blocks.get(address, 0)
        return pages * self.page


class Cache(NamedTuple):
    """The bytes that are reserved and unused, outside private pools."""

    releasable: int = 0
    unreleasable: int = 0  # in a segment that also has a live block


class Packed(NamedTuple):
    """Bytes in each kind of segment."""

    small: int
    large: int


class MemoryMap:
    """All segments at one moment. A block is known by its address."""

    def __init__(
        self, segments: list[Segment], workspace_sized: dict[int, int] | None = None
    ) -> None:
        self.segments = segments
        self._workspace_sized = workspace_sized or {}  # each one's stream, by its address
        self.sizes: dict[int, int] = {}
        for segment in segments:
            self.sizes.update(segment.blocks)

    @cached_property
    def device_of(self) -> dict[int, int]:
        return {address: each.device for each in self.segments for address in each.blocks}

    @cached_property
    def pools(self) -> set[PoolId]:
        return {segment.pool for segment in self.segments if segment.pool}

    def bytes_of(self, blocks: Iterable[int]) -> int:
        return sum(self.sizes[address] for address in blocks)

    def cache(self, dying: Collection[int] = (), device: int | None = None) -> Cache:
        """The unused bytes on one card or on all, as they would be with the `dying` blocks gone."""
        releasable = unreleasable = 0
        for segment in self.segments:
            if device in (None, segment.device) and not segment.pool:
                used = sum(n for address, n in segment.blocks.items() if address not in dying)
                released = segment.releasable(dying)
                releasable += released
                unreleasable += segment.size - used - released
        return Cache(releasable, unreleasable)

    def new_segments(self, copies: dict[int, list[int]], dying: Collection[int]) -> dict[int, int]:
        """About how much each card must give the allocator, for blocks to be replaced by copies
        of these sizes."""
        homeless: dict[int, list[int]] = {}
        for segment in self.segments:
            stays = segment.page is None and not segment.releasable(dying)
            for address in segment.blocks.keys() & copies.keys():
                was_small = segment.blocks[address] <= SMALL_BLOCK
                for copy in copies[address]:
                    # It fits where it was, unless it now belongs among the small blocks.
                    if not stays or was_small != (copy <= SMALL_BLOCK):
                        homeless.setdefault(segment.device, []).append(copy)
        return {device: reserved_for(sizes) for device, sizes in homeless.items()}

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
        """Those of these blocks that seem to be cuBLAS's: one for each thread and stream."""
        kinds = {
            address: (self.device_of[address], stream, self.sizes[address])
            for address, stream in self._workspace_sized.items()
            if address in unfound
        }
        copies = Counter(kinds.values())
        # Tensors have round sizes too. Beside others of C++, allow only for forward and backward.
        most = _MOST_THREADS if len(kinds) == len(unfound) else 2
        return {a for a, kind in kinds.items() if self.sizes[a] % MIB or copies[kind] <= most}

    def rule_out_tensors(self, addresses: Collection[int]) -> None:
        """Tensors are known to be here, so no workspace is."""
        for address in self._workspace_sized.keys() & addresses:
            del self._workspace_sized[address]


def why_no_map() -> str | None:
    if runtime.started() and allocator.backend() != "native":
        return f"PyTorch's {allocator.backend()} allocator gives no map of its blocks"
    return allocator.why_no_counters()


def read() -> MemoryMap:
    """An empty map before CUDA starts. Raises GpumemError under an allocator that has none."""
    if not runtime.started():
        return MemoryMap([])
    if reason := why_no_map():
        raise GpumemError(f"Cannot tell what holds the memory: {reason}.")
    with collector.paused():
        return _parse(raw_segments())


def raw_segments() -> list[dict[str, Any]]:
    snapshot = runtime.loaded().cuda.memory_snapshot
    # PyTorch 2.14 releases a reference to its `include_traces` argument that it never took. Before
    # Python 3.12 made False immortal, some 18,000 snapshots would abort the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(False))
    try:
        with without_importing_the_compiler():
            return list(snapshot(include_traces=False))
    except TypeError:  # older PyTorch always adds the recorded history
        with without_importing_the_compiler():
            return list(snapshot())


@contextlib.contextmanager
def without_importing_the_compiler() -> Iterator[None]:
    """To read a recorded stack, PyTorch asks for `torch._inductor`. That import takes seconds."""
    torch, ours = runtime.loaded(), threading.get_ident()
    if "_inductor" in vars(torch) or "__getattr__" not in vars(torch):
        yield
        return

    def unless_it_is_the_compiler(get_attribute: Callable[[str], Any], name: str) -> Any:
        if name == "_inductor" and threading.get_ident() == ours:
            raise AttributeError(name)
        return get_attribute(name)

    patch = Patch(torch, "__getattr__", unless_it_is_the_compiler)
    try:
        yield
    finally:
        patch.remove()


def _parse(snapshot: list[dict[str, Any]]) -> MemoryMap:
    segments, workspace_sized = [], {}
    of_workspaces = workspace_sizes()
    for raw in snapshot:
        live = [block for block in raw["blocks"] if block["state"] == "active_allocated"]
        sizes = {block["address"]: block["size"] for block in live}
        segment = Segment(raw["device"], raw["address"], raw["total_size"], sizes)
        if any(raw.get("segment_pool_id", ())):
            segment.pool = raw["segment_pool_id"]
        if raw.get("is_expandable"):
            segment.page = _SMALL_SEGMENT if raw["segment_type"] == "small" else _MEDIUM_SEGMENT
        if sizes and max(sizes.values()) >= min(of_workspaces):
            sized = (block["address"] for block in live if block["requested_size"] in of_workspaces)
            workspace_sized.update(dict.fromkeys(sized, raw["stream"]))
        segments.append(segment)
    return MemoryMap(segments, workspace_sized)


def workspace_sizes() -> set[int]:
    """The sizes of the blocks that cuBLAS and cuBLASLt keep for each thread and stream."""
    native = runtime.loaded()._C
    getters = ("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize")
    if all(hasattr(native, name) for name in getters):
        return {getattr(native, name)() for name in getters}
    chunks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    chosen = sum(int(kib) * 1024 * int(count) for kib, count in chunks)
    if runtime.loaded().version.hip:
        return {chosen, 76 * MIB} if chunks else {32 * MIB, 128 * MIB, 76 * MIB}
    return {chosen, MIB} if chunks else {8_519_680, 32 * MIB, MIB}  # before and since Hopper


def block_size(requested: int) -> int:
    return _round_up(requested, _GRAIN)


def has_own_segment(size: int) -> bool:
    """Whether a new segment of this size is for one block, and so tells the size of that."""
    return size >= _MEDIUM_BLOCK and size != _MEDIUM_SEGMENT


def reserved_for(sizes: Collection[int]) -> int:
    """About how much the allocator reserves to place these blocks in new segments."""
    small = sum(n for n in sizes if n <= SMALL_BLOCK)
    medium = sum(n for n in sizes if SMALL_BLOCK < n < _MEDIUM_BLOCK)
    large = sum(_round_up(n, _SMALL_SEGMENT) for n in sizes if n >= _MEDIUM_BLOCK)
    return _round_up(small, _SMALL_SEGMENT) + _round_up(medium, _MEDIUM_SEGMENT) + large


def packed_size(requests: Collection[int]) -> Packed:
    """The least that the allocator could reserve for these."""
    small = sum(block_size(n) for n in requests if n <= SMALL_BLOCK)
    large = sum(block_size(n) for n in requests if n > SMALL_BLOCK)
    return Packed(_round_up(small, _SMALL_SEGMENT), _round_up(large, _SMALL_SEGMENT))


def _round_up(n: int, unit: int) -> int:
    return (n + unit - 1) // unit * unit
