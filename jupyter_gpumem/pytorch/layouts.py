"""Which bytes of a block each tensor shows, and which tensors show the same ones."""

import math
from typing import Any, NamedTuple


class Layout(NamedTuple):
    """Where a dense tensor's elements are. Everything is in bytes."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    @property
    def visible(self) -> int:
        return math.prod(self.shape) * self.item_size

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.start
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.start + reach + self.item_size


def layout_of(tensor: Any) -> Layout:
    size = tensor.element_size()
    start = tensor.untyped_storage().data_ptr() + tensor.storage_offset() * size
    return Layout(start, tuple(tensor.shape), tuple(n * size for n in tensor.stride()), size)


def overlapping(layouts: dict[int, Layout]) -> list[list[int]]:
    """Group the keys, so that layouts in different groups have no byte in common."""
    groups = []
    for group in _by_interval({key: (each.start, each.end) for key, each in layouts.items()}):
        windows = _column_windows({key: layouts[key] for key in group})
        groups += _by_interval(windows) if windows else [group]
    return groups


def _column_windows(layouts: dict[int, Layout]) -> dict[int, tuple[int, int]]:
    """Columns of one matrix interleave without overlapping. This gives each one's place within a
    row, or nothing if they are not such columns."""
    row = max(stride for each in layouts.values() for stride in (0, *each.strides))
    if len(layouts) == 1 or not row:
        return {}
    origin = min(each.start for each in layouts.values())
    windows = {}
    for key, each in layouts.items():
        strides = tuple(stride % row for stride in each.strides)
        in_row = each._replace(start=(each.start - origin) % row, strides=strides)
        if in_row.end > row:
            return {}
        windows[key] = (in_row.start, in_row.end)
    return windows


def _by_interval(intervals: dict[int, tuple[int, int]]) -> list[list[int]]:
    groups: list[list[int]] = []
    reached = 0
    for key, (start, end) in sorted(intervals.items(), key=lambda item: item[1]):
        if not groups or start >= reached:
            groups.append([])
        groups[-1].append(key)
        reached = max(reached, end)
    return groups


class Extent(NamedTuple):
    """What must be copied so that a group of overlapping tensors still share their elements."""

    start: int
    bytes: int
    is_gathered: bool  # they all have one strided layout, and only its elements are copied


def copy_groups(layouts: dict[int, Layout], block_size: int) -> list[tuple[list[int], int]]:
    """The groups in which to copy one block's tensors, each with the bytes that it takes.

    They keep sharing one storage, as cuDNN's flat weights must, unless most of it is unused.
    """
    apart = [(keys, extent_of([layouts[k] for k in keys]).bytes) for keys in overlapping(layouts)]
    if sum(size for _, size in apart) < block_size / 2:
        return apart
    return [(list(layouts), extent_of(list(layouts.values())).bytes)]


def extent_of(group: list[Layout]) -> Extent:
    start = min(each.start for each in group)
    start -= start % max(each.item_size for each in group)  # every dtype keeps its alignment
    span = max(each.end for each in group) - start
    first = group[0]
    is_expanded = any(
        n > 1 and not step for n, step in zip(first.shape, first.strides, strict=True)
    )
    if first.visible < span and len(set(group)) == 1 and not is_expanded:
        return Extent(first.start, first.visible, is_gathered=True)
    return Extent(start, span, is_gathered=False)
