"""A chart as text."""

from collections.abc import Iterator, Sequence

from ..units import round_size
from .document import Chart, thinned

_WIDTH, _ROWS_PER_TICK = 64, 2
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_BEHIND, _LIMIT = "░", "-"


def lines(chart: Chart) -> Iterator[str]:
    repeats = max(1, _WIDTH // len(chart.front.values))
    back, front = (_columns(s.values, repeats, chart.has_gaps) for s in (chart.back, chart.front))
    ticks = chart.size_ticks()
    row_size, margin = ticks[1] / _ROWS_PER_TICK, max(len(round_size(n)) for n in ticks) + 2
    legend = [chart.title, f"█ {chart.front.label}", f"{_BEHIND} {chart.back.label}"]
    if chart.limit:
        legend.append(f"{_LIMIT * 2} limit, {round_size(chart.limit)}")
    yield "  " + "   ".join(legend)
    yield " " * (margin + 2) + _mark(*chart.mark, len(front))
    for row in reversed(range((len(ticks) - 1) * _ROWS_PER_TICK)):
        floor = row * row_size
        blank = _LIMIT if floor < (chart.limit or 0) <= floor + row_size else " "
        heights = [
            ((a - floor) / row_size, (b - floor) / row_size)
            for a, b in zip(front, back, strict=True)
        ]
        drawn = "".join(_cell(*pair, blank) for pair in heights)
        tick, rest = divmod(row + 1, _ROWS_PER_TICK)
        yield f"{'' if rest else round_size(ticks[tick]):>{margin}} {'│' if rest else '┤'}{drawn}"
    yield f"{'0':>{margin}} └{'─' * len(front)}"
    yield " " * (margin + 2) + _labels(chart.ticks, len(front))


def _columns(values: Sequence[int], repeats: int, has_gaps: bool) -> list[int]:
    columns = []
    for value in thinned(values, _WIDTH):
        columns += [value] * (repeats - 1) + [0 if has_gaps and repeats > 1 else value]
    return columns


def _cell(front: float, back: float, blank: str) -> str:
    """The heights are in rows, from the bottom of this one."""
    if front > 0:
        return _EIGHTHS[max(1, min(8, round(front * 8)))]
    return _BEHIND if back > 0.25 else blank


def _mark(position: float, label: str, width: int) -> str:
    column = min(width - 1, int(position * width))
    if column > len(label) + 1:
        return f"{label} ▼".rjust(column + 1)
    return " " * column + f"▼ {label}"


def _labels(ticks: Sequence[tuple[float, str]], width: int) -> str:
    """One that would touch the last is left out."""
    line = ""
    for position, label in ticks:
        start = max(0, round(position * width - len(label) / 2))
        if not line or start > len(line):
            line = line.ljust(start) + label
    return line
