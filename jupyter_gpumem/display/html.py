"""Render a document as HTML. The text takes its colour from the page, so that any theme suits it.

Jupyter sanitises the outputs of an untrusted notebook, which removes style sheets and SVG. So
everything is a plain element with an inline style, and a chart is made of positioned boxes.
"""

import re
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from ..units import round_size, size
from .document import Bar, Block, Chart, Code, Document, Entry, Series, Style, Table, Text, thinned
from .text import printable

_COLOURS = {
    "allocated": "#2f7ed8",
    "cached": "#8fbfee",
    "overhead": "#43a047",
    "other_processes": "#e8913a",
    "driver": "#7f7f7f",
    "unattributed": "#c9b458",
    "free": "rgba(128,128,128,0.2)",
    "parameters": "#2f7ed8",
    "gradients": "#8fbfee",
    "optimizer_state": "#8e6cc9",
    "activations": "#e8913a",
    "backward": "#d9534f",
    "optimizer_step": "#c7b0e8",
    "workspaces": "#7f7f7f",
    "earlier": "#43a047",
    "other": "#c9b458",
    "unknown": "rgba(128,128,128,0.2)",
}
_TONES = {"plain": "", "strong": "font-weight:600;", "muted": "opacity:0.75;"}
_CODE = "font-family:monospace;color:inherit;background:rgba(128,128,128,0.15);padding:0 3px"
_CELL = "padding:1px 12px 1px 0;border:none;vertical-align:baseline;max-width:none;"
_ALIGNMENTS = {
    "text": "text-align:left",
    "code": "text-align:left",
    "excerpt": "text-align:left;width:100%;max-width:0;overflow:hidden;text-overflow:ellipsis",
    "number": "text-align:right;white-space:nowrap",
}
_LONGEST_UNBROKEN = 36  # Inline code with more characters than this may wrap.
_WIDEST_TABLE = 860  # This is in pixels.
_IN_BACKTICKS = re.compile(r"`([^`]+)`")
_SIZE = re.compile(r"[-+]?\d[\d.,]* (?:[KMGT]i)?B\b")
_DIFF_COLOURS = {"-": "rgba(229,57,53,0.18)", "+": "rgba(67,160,71,0.2)"}

_CHART_HEIGHT = 130  # This is in pixels.
_MOST_COLUMNS = 300
_MOST_COLUMNS_WITH_GAPS = 100
_GAP = 0.2  # This is a fraction of a column's width.
_FRONT_COLOUR = "#2f7ed8"
_BACK_COLOUR = "rgba(47,126,216,0.3)"
_ALARM_COLOUR = "#e8603a"
_GRID_COLOUR = "rgba(128,128,128,0.25)"
_AXIS_COLOUR = "#888"
_LABEL = "white-space:nowrap;line-height:16px"


class _ChartBox(NamedTuple):
    """Neighbouring columns of a chart that are drawn as one box."""

    height: int
    first_column: int
    values: list[int]


def render(document: Document) -> str:
    style = "font-size:13px;line-height:1.55"
    # These classes keep MathJax from reading two dollar signs in someone's names as a formula.
    classes = "gpumem tex2jax_ignore mathjax_ignore"
    if document.is_warning:
        classes += " gpumem-alert"
        style = f"border-left:3px solid #e8913a;padding-left:10px;{style}"
    body = "".join(_block(block) for block in document.blocks)
    return f'<div class="{classes}" style="{style}">{body}</div>'


def _block(block: Block) -> str:
    if isinstance(block, Text):
        return _paragraph(block)
    if isinstance(block, Code):
        return _code_block(block)
    if isinstance(block, Entry):
        return _entry(block)
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Bar):
        return _bar(block)
    return _chart(block)


def _safe(text: str) -> str:
    return escape(printable(text))


def _prose(text: str) -> str:
    """Escape the text, and keep each size in it on one line."""
    return _SIZE.sub(r'<span style="white-space:nowrap">\g<0></span>', _safe(text))


def _div(style: str, html: str = "", tooltip: str = "") -> str:
    if tooltip:
        return f'<div style="{style}" title="{_safe(tooltip)}">{html}</div>'
    return f'<div style="{style}">{html}</div>'


def _inline_code(html: str) -> str:
    if not html:
        return ""
    style = _CODE
    if len(html) <= _LONGEST_UNBROKEN:
        style += ";white-space:nowrap"
    return f'<code style="{style}">{html}</code>'


def _paragraph(paragraph: Text) -> str:
    style = f"white-space:pre-wrap;{_TONES[paragraph.tone]}"
    if paragraph.indented:
        style += "margin-left:12px;"
    if paragraph.spaced:
        style += "margin-top:8px"
    return _div(style, _with_inline_code(paragraph.text))


def _entry(entry: Entry) -> str:
    pieces = [f"<b>{_prose(entry.size)}</b>"]
    if entry.name:
        pieces.append(f"<b>{_inline_code(_safe(entry.name))}</b>")
    pieces.append(_with_inline_code(entry.description))
    pieces.append(f'<span style="{_TONES["muted"]}">{_safe(entry.origin)}</span>')
    rule = f"margin-top:6px;padding-top:4px;border-top:1px solid {_GRID_COLOUR}"
    return _div(rule, "&ensp;".join(pieces))


def _with_inline_code(text: str) -> str:
    return _IN_BACKTICKS.sub(lambda match: _inline_code(match[1]), _prose(text))


def _code_block(code: Code) -> str:
    show = _diff_line if code.is_a_diff else _safe
    lines = "\n".join(show(line) for line in code.text.split("\n"))
    style = f"{_CODE};padding:4px 8px;margin:2px 0 4px 24px;width:fit-content"
    return f'<pre style="{style};white-space:pre-wrap;word-break:normal">{lines}</pre>'


def _diff_line(line: str) -> str:
    colour = _DIFF_COLOURS.get(line[:1], "none")
    return f'<span style="display:inline-block;width:100%;background:{colour}">{_safe(line)}</span>'


def _table(table: Table) -> str:
    rows = []
    if table.titles:
        rows.append(_row("th", [_safe(title) for title in table.titles], table.styles))
    for row in table.rows:
        cells = []
        for text, style in zip(row, table.styles, strict=True):
            if style in ("code", "excerpt"):
                cells.append(_inline_code(_safe(text)))
            else:
                cells.append(_prose(text))
        rows.append(_row("td", cells, table.styles))
    markup = _table_of_rows(rows, top_margin=8 if table.titles else 2)
    if "excerpt" in table.styles:  # That column takes all the width that there is.
        return _div(f"max-width:{_WIDEST_TABLE}px", markup)
    return markup


def _row(tag: str, html_cells: Sequence[str], styles: Sequence[Style]) -> str:
    cells = ""
    for html, style in zip(html_cells, styles, strict=True):
        cells += f'<{tag} style="{_CELL}{_ALIGNMENTS[style]}">{html}</{tag}>'
    return f'<tr style="background:none">{cells}</tr>'


def _table_of_rows(html_rows: list[str], top_margin: int) -> str:
    margin = f"margin:{top_margin}px 0 4px 12px"
    style = f"{margin};font-size:inherit;color:inherit;table-layout:auto;width:auto"
    return f'<table style="{style};border-collapse:collapse">{"".join(html_rows)}</table>'


def _swatch_style(colour: str) -> str:
    return f"display:inline-block;width:10px;height:10px;background:{colour}"


def _bar(bar: Bar) -> str:
    total = bar.total()
    sections = ""
    legend = []
    for part in bar.parts:
        colour = _COLOURS[part.key]
        if part.bytes:
            # The widths are rounded down, since a sum above 100% would wrap.
            percent = int(10000 * part.bytes / total) / 100
            style = f"display:inline-block;height:14px;width:{percent}%;background:{colour}"
            sections += _div(style, tooltip=f"{part.label}: {size(part.bytes)}")
        cells = (_div(_swatch_style(colour)), size(part.bytes), _safe(part.label), _safe(part.note))
        legend.append(_row("td", cells, ("text", "number", "text", "text")))
    drawn = _div("max-width:640px;line-height:0;margin:4px 0", sections)
    return drawn + _table_of_rows(legend, top_margin=2)


def _chart(chart: Chart) -> str:
    sizes = chart.size_ticks()
    top = sizes[-1]
    boxes = [
        *_size_axis(sizes),
        *_columns(chart.back, _BACK_COLOUR, top, chart.has_gaps),
        *_columns(chart.front, _FRONT_COLOUR, top, chart.has_gaps),
    ]
    for position, label in chart.ticks:
        boxes.append(_centred_label(label, position, f"top:{_CHART_HEIGHT + 3}px"))
    boxes += _peak_mark(chart, top)
    legend = [
        f"<b>{escape(chart.title)}</b>",
        _legend_entry(chart.front, _FRONT_COLOUR),
        _legend_entry(chart.back, _BACK_COLOUR),
    ]
    if chart.limit:
        boxes.append(_horizontal_line(chart.limit / top, f"2px dashed {_ALARM_COLOUR}"))
        legend.append(f'<span style="color:{_ALARM_COLOUR}">╍╍</span> limit, {size(chart.limit)}')
    frame = f"position:relative;height:{_CHART_HEIGHT}px;max-width:600px;margin:24px 36px 26px 72px"
    plot = _div(frame, "".join(boxes))
    return _div("font-size:12px;margin-top:6px", "&emsp;".join(legend) + plot)


def _positioned(style: str, html: str = "", tooltip: str = "") -> str:
    return _div(f"position:absolute;{style}", html, tooltip)


def _legend_entry(series: Series, colour: str) -> str:
    return f'<span style="{_swatch_style(colour)}"></span> {escape(series.label)}'


def _horizontal_line(fraction: float, border: str) -> str:
    bottom = fraction * _CHART_HEIGHT
    return _positioned(f"left:0;width:100%;bottom:{bottom:.0f}px;border-top:{border}")


def _size_axis(sizes: list[int]) -> Iterator[str]:
    for tick in sizes:
        fraction = tick / sizes[-1]
        colour = _GRID_COLOUR if tick else _AXIS_COLOUR
        yield _horizontal_line(fraction, f"1px solid {colour}")
        place = f"right:100%;padding-right:6px;bottom:{fraction * _CHART_HEIGHT - 8:.0f}px"
        yield _positioned(f"{place};{_LABEL}", round_size(tick))


def _columns(series: Series, colour: str, top: int, has_gaps: bool) -> Iterator[str]:
    values = thinned(series.values, _MOST_COLUMNS)
    column_width = 100 / len(values)
    gap = 0.0
    if has_gaps and len(values) <= _MOST_COLUMNS_WITH_GAPS:
        gap = _GAP
    for box in _boxes(values, top, join_neighbours=not gap):
        if box.height:
            left = (box.first_column + gap / 2) * column_width
            width = (len(box.values) - gap) * column_width
            place = f"left:{left:.3f}%;width:{width:.3f}%"
            shape = f"bottom:1px;height:{box.height}px;min-width:1px;background:{colour}"
            tooltip = f"{series.label}: {size(max(box.values))}"
            yield _positioned(f"{place};{shape}", tooltip=tooltip)


def _boxes(values: list[int], top: int, join_neighbours: bool) -> list[_ChartBox]:
    """Joining neighbours of equal height keeps the saved notebook small."""
    boxes: list[_ChartBox] = []
    for column, value in enumerate(values):
        height = 0
        if value:
            height = max(1, round(value / top * _CHART_HEIGHT))
        if join_neighbours and boxes and boxes[-1].height == height:
            boxes[-1].values.append(value)
        else:
            boxes.append(_ChartBox(height, column, [value]))
    return boxes


def _centred_label(text: str, position: float, style: str) -> str:
    centred = f"left:{position * 100:.2f}%;width:80px;margin-left:-40px;text-align:center"
    return _positioned(f"{centred};{style};{_LABEL}", escape(text))


def _peak_mark(chart: Chart, top: int) -> Iterator[str]:
    """Draw an arrow above the chart, with a line down to the peak and a label on the wider side."""
    position, label = chart.mark
    # A chart of cells has gaps, and its peaks are the series at the back.
    peaks = chart.back if chart.has_gaps else chart.front
    space_above = _CHART_HEIGHT - round(max(peaks.values) / top * _CHART_HEIGHT)
    from_the_left = f"left:{position * 100:.2f}%"
    from_the_right = f"right:{100 - position * 100:.2f}%"
    line = f"top:-6px;height:{space_above + 6}px;border-left:1px dotted {_AXIS_COLOUR}"
    yield _positioned(f"{from_the_left};{line}")
    yield _centred_label("▼", position, f"top:-20px;color:{_ALARM_COLOUR}")
    side = from_the_left if position < 0.5 else from_the_right
    yield _positioned(f"{side};padding:0 10px;top:-20px;{_LABEL}", escape(label))
