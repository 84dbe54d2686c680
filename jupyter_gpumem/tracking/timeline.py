"""Each card's level over time, in bounded memory."""

from itertools import zip_longest

_MOST_POINTS = 400

Point = tuple[float, list[int]]  # a time, and the bytes allocated on each card


class Timeline:
    """When it is full, each two points become the higher of them."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._samples_per_point = 1
        self._in_last_point = 0

    def add(self, at: float, levels: list[int]) -> None:
        if self._in_last_point:
            self.points[-1] = _higher(self.points[-1], (at, levels))
        else:
            self.points.append((at, levels))
        self._in_last_point = (self._in_last_point + 1) % self._samples_per_point
        if len(self.points) == _MOST_POINTS and not self._in_last_point:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [_higher(first, second) for first, second in pairs]
            self._samples_per_point *= 2


def _higher(first: Point, second: Point) -> Point:
    return first[0], [max(pair) for pair in zip_longest(first[1], second[1], fillvalue=0)]
