"""A chart as positioned boxes. An untrusted notebook would drop an SVG."""

from collections.abc import Iterator
from html import escape
from itertools import groupby

from ..units import round_size, size
from .document import Chart, Series, thinned

_HEIGHT, _MOST_COLUMNS = 130, 300
_FRONT, _BACK, _ALARM = "#2f7ed8", "rgba(47,126,216,0.3)", "#e8603a"
_GRID, _AXIS = "rgba(128,128,128,0.25)", "#888"
_LABEL = "white-space:nowrap;line-height:16px"


def render(chart: Chart) -> str:
    ticks = chart.size_ticks()
    boxes = [
        *_size_axis(ticks),
        *_columns(chart.back, _BACK, ticks[-1], chart.has_gaps),
        *_columns(chart.front, _FRONT, ticks[-1], chart.has_gaps),
        *(_label(text, position, f"top:{_HEIGHT + 3}px") for position, text in chart.ticks),
        *_mark(chart, ticks[-1]),
    ]
    legend = [f"<b>{escape(chart.title)}</b>", _key(chart.front, _FRONT), _key(chart.back, _BACK)]
    if chart.limit:
        boxes.append(_rule(chart.limit / ticks[-1], f"2px dashed {_ALARM}"))
        legend.append(f'<span style="color:{_ALARM}">╍╍</span> limit, {size(chart.limit)}')
    frame = f"position:relative;height:{_HEIGHT}px;max-width:600px;margin:24px 36px 26px 72px"
    return (
        f'<div style="font-size:12px;margin-top:6px">{"&emsp;".join(legend)}'
        f'<div style="{frame}">{"".join(boxes)}</div></div>'
    )


def _box(style: str, inside: str = "", title: str = "") -> str:
    tip = f' title="{escape(title)}"' if title else ""
    return f'<div style="position:absolute;{style}"{tip}>{inside}</div>'


def _key(series: Series, colour: str) -> str:
    swatch = f"display:inline-block;width:10px;height:10px;background:{colour}"
    return f'<span style="{swatch}"></span> {escape(series.label)}'


def _rule(height: float, line: str) -> str:
    return _box(f"left:0;width:100%;bottom:{height * _HEIGHT:.0f}px;border-top:{line}")


def _size_axis(ticks: list[int]) -> Iterator[str]:
    for tick in ticks:
        height = tick / ticks[-1]
        yield _rule(height, f"1px solid {_GRID if tick else _AXIS}")
        place = f"right:100%;padding-right:6px;bottom:{height * _HEIGHT - 8:.0f}px"
        yield _box(f"{place};{_LABEL}", round_size(tick))


def _columns(series: Series, colour: str, top: int, has_gaps: bool) -> Iterator[str]:
    """Neighbours of one height are one box."""
    values = thinned(series.values, _MOST_COLUMNS)
    heights = [max(1, round(value / top * _HEIGHT)) if value else 0 for value in values]
    width, gap = 100 / len(values), 0.2 if has_gaps and len(values) <= 100 else 0
    for _, group in groupby(range(len(values)), lambda n: n if gap else heights[n]):
        run = list(group)
        if heights[run[0]]:
            place = f"left:{(run[0] + gap / 2) * width:.3f}%;width:{(len(run) - gap) * width:.3f}%"
            shape = f"bottom:1px;height:{heights[run[0]]}px;min-width:1px;background:{colour}"
            title = f"{series.label}: {size(max(values[n] for n in run))}"
            yield _box(f"{place};{shape}", title=title)


def _label(text: str, position: float, style: str) -> str:
    centred = f"left:{position * 100:.2f}%;width:80px;margin-left:-40px;text-align:center"
    return _box(f"{centred};{style};{_LABEL}", escape(text))


def _mark(chart: Chart, top: int) -> Iterator[str]:
    """Its words are above the chart, on the side that has room."""
    position, text = chart.mark
    values = chart.back.values if chart.has_gaps else chart.front.values
    gap = _HEIGHT - round(max(values) / top * _HEIGHT)
    line = f"top:-6px;height:{gap + 6}px;border-left:1px dotted {_AXIS}"
    yield _box(f"left:{position * 100:.2f}%;{line}")
    yield _label("▼", position, f"top:-20px;color:{_ALARM}")
    side = f"left:{position * 100:.2f}%" if position < 0.5 else f"right:{100 - position * 100:.2f}%"
    yield _box(f"{side};padding:0 10px;top:-20px;{_LABEL}", escape(text))
