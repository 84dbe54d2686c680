"""Work out which bytes of a block each tensor shows, and which tensors show the same bytes."""

import math
from typing import Any, NamedTuple

_Interval = tuple[int, int]


class Layout(NamedTuple):
    """Where a strided tensor's elements are in its storage. The start and strides are in bytes."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    @property
    def visible(self) -> int:
        """The number of bytes that a dense copy would take."""
        return math.prod(self.shape) * self.item_size

    @property
    def is_dense(self) -> bool:
        return self.strides == _dense_strides(self)

    @property
    def end(self) -> int:
        """The offset just past the last byte."""
        if 0 in self.shape:
            return self.start
        last_element = self.start
        for size, stride in zip(self.shape, self.strides, strict=True):
            last_element += (size - 1) * stride
        return last_element + self.item_size


def layout_of(tensor: Any) -> Layout:
    item_size = tensor.element_size()
    start = tensor.storage_offset() * item_size
    strides = tuple(stride * item_size for stride in tensor.stride())
    return Layout(start, tuple(tensor.shape), strides, item_size)


def overlapping(layouts: dict[int, Layout]) -> list[list[int]]:
    """Group the keys, so that layouts in different groups have no byte in common."""
    intervals = {key: (layout.start, layout.end) for key, layout in layouts.items()}
    groups = []
    for keys in _group_by_overlap(intervals):
        columns = _places_in_a_row(keys, layouts)
        if columns:
            groups += _group_by_overlap(columns)
        else:
            groups.append(keys)
    return groups


def _places_in_a_row(keys: list[int], layouts: dict[int, Layout]) -> dict[int, _Interval]:
    """Return each layout's place within a row, or nothing if they are not columns of one matrix.

    Such columns interleave, so their intervals overlap although their bytes do not.
    """
    if len(keys) == 1:
        return {}
    row_size = max(max(layouts[key].strides, default=0) for key in keys)
    if not row_size:
        return {}
    origin = min(layouts[key].start for key in keys)
    places = {}
    for key in keys:
        layout = layouts[key]
        strides = tuple(stride % row_size for stride in layout.strides)
        in_row = layout._replace(start=(layout.start - origin) % row_size, strides=strides)
        if in_row.end > row_size:
            return {}
        places[key] = (in_row.start, in_row.end)
    return places


def _group_by_overlap(intervals: dict[int, _Interval]) -> list[list[int]]:
    groups: list[list[int]] = []
    reached = 0
    for key in sorted(intervals, key=intervals.__getitem__):
        start, end = intervals[key]
        if not groups or start >= reached:
            groups.append([])
        groups[-1].append(key)
        reached = max(reached, end)
    return groups


def copy_groups(layouts: dict[int, Layout], block_size: int) -> list[tuple[list[int], int]]:
    """Return the groups in which to copy one block's tensors, each with the size of its copy.

    The tensors keep sharing one storage, as cuDNN's flat weights must, unless most of it is unused.
    """
    groups = []
    bytes_apart = 0
    for keys in overlapping(layouts):
        size = _window([layouts[key] for key in keys]).visible
        groups.append((keys, size))
        bytes_apart += size
    if bytes_apart < block_size / 2:
        return groups
    return [(list(layouts), _window(list(layouts.values())).visible)]


def cut_out(group: list[Layout]) -> tuple[Layout, list[Layout]]:
    """Return the window to copy, and the tensors' layouts in a dense copy of that window.

    Tensors that share elements now still share them in the copy.
    """
    window = _window(group)
    if window == group[0] and not window.is_dense:
        gathered = window._replace(start=0, strides=_dense_strides(window))
        return window, [gathered] * len(group)
    return window, [layout._replace(start=layout.start - window.start) for layout in group]


def _window(group: list[Layout]) -> Layout:
    """Return one stretch of bytes that covers the group, or their common layout if it has gaps."""
    first = group[0]
    start = first.start
    end = first.end
    alignment = first.item_size
    for layout in group[1:]:
        start = min(start, layout.start)
        end = max(end, layout.end)
        alignment = max(alignment, layout.item_size)
    start -= start % alignment
    span = end - start
    has_gaps = first.visible < span
    if has_gaps and len(set(group)) == 1 and not _is_expanded(first):
        return first
    return Layout(start, (span,), (1,), 1)


def _is_expanded(layout: Layout) -> bool:
    """Whether it shows some element more than once, as the result of `expand()` does."""
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if size > 1 and stride == 0:
            return True
    return False


def _dense_strides(layout: Layout) -> tuple[int, ...]:
    strides: list[int] = []
    stride = layout.item_size
    for size in reversed(layout.shape):
        strides.insert(0, stride)
        stride *= size
    return tuple(strides)
