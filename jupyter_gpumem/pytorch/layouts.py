"""Which bytes of a block each tensor shows, and which tensors show the same ones."""

import math
from typing import Any, NamedTuple


class Layout(NamedTuple):
    """Where a dense tensor's elements are in its storage. Everything is in bytes."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    @property
    def visible(self) -> int:
        return math.prod(self.shape) * self.item_size

    @property
    def is_dense(self) -> bool:
        return self.strides == _dense_strides(self)

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.start
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.start + reach + self.item_size


def layout_of(tensor: Any) -> Layout:
    size = tensor.element_size()
    start = tensor.storage_offset() * size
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


def copy_groups(layouts: dict[int, Layout], block_size: int) -> list[tuple[list[int], int]]:
    """The groups in which to copy one block's tensors, each with the bytes that it takes.

    They keep sharing one storage, as cuDNN's flat weights must, unless most of it is unused.
    """
    apart = [(keys, _window([layouts[k] for k in keys]).visible) for keys in overlapping(layouts)]
    if sum(size for _, size in apart) < block_size / 2:
        return apart
    return [(list(layouts), _window(list(layouts.values())).visible)]


def cut_out(group: list[Layout]) -> tuple[Layout, list[Layout]]:
    """The window to copy so that these tensors still share their elements, and their layouts in
    a dense copy of it."""
    window = _window(group)
    if window == group[0] and not window.is_dense:
        gathered = window._replace(start=0, strides=_dense_strides(window))
        return window, [gathered] * len(group)
    return window, [layout._replace(start=layout.start - window.start) for layout in group]


def _window(group: list[Layout]) -> Layout:
    """One stretch of bytes. If all have the same layout, with gaps in it, the window is that."""
    start = min(layout.start for layout in group)
    start -= start % max(layout.item_size for layout in group)  # Every dtype keeps its alignment.
    span = max(layout.end for layout in group) - start
    first = group[0]
    is_expanded = any(
        n > 1 and not step for n, step in zip(first.shape, first.strides, strict=True)
    )
    if first.visible < span and len(set(group)) == 1 and not is_expanded:
        return first
    return Layout(start, (span,), (1,), 1)


def _dense_strides(layout: Layout) -> tuple[int, ...]:
    shape = layout.shape
    return tuple(math.prod(shape[axis + 1 :]) * layout.item_size for axis in range(len(shape)))
