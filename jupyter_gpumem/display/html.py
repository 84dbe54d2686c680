"""A document as HTML that takes its text colour from the page, so that any theme suits it.

Only inline styles on plain elements are used: they survive the sanitising of untrusted notebooks.
"""

import re
from html import escape

from ..units import size
from . import html_chart
from .document import Bar, Block, Code, Document, Table, Text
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
_CELL = "padding:1px 14px 1px 0;border:none;vertical-align:baseline;max-width:none;"
_LONGEST_UNBROKEN = 36
_IN_BACKTICKS = re.compile(r"`([^`]+)`")


def render(document: Document) -> str:
    edge = "border-left:3px solid #e8913a;padding-left:10px;" if document.is_warning else ""
    body = "".join(_block(block) for block in document.blocks)
    # The classes keep MathJax from reading two dollar signs in someone's names as a formula.
    style = f"{edge}font-size:13px;line-height:1.55"
    return f'<div class="gpumem tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'


def _safe(text: str) -> str:
    return escape(printable(text))


def _code(html: str) -> str:
    wrapping = ";white-space:nowrap" if len(html) <= _LONGEST_UNBROKEN else ""
    return f'<code style="{_CODE}{wrapping}">{html}</code>' if html else ""


def _block(block: Block) -> str:
    if isinstance(block, Text):
        words = _IN_BACKTICKS.sub(lambda found: _code(found[1]), _safe(block.text))
        margin = "margin-left:12px;" if block.indented else ""
        margin += "margin-top:8px" if block.spaced else ""
        return f'<div style="white-space:pre-wrap;{_TONES[block.tone]}{margin}">{words}</div>'
    if isinstance(block, Code):
        lines = "\n".join(_safe(line) for line in block.text.split("\n"))
        style = f"{_CODE};padding:4px 8px;margin:2px 0 4px 28px;width:fit-content;max-width:90%"
        return f'<pre style="{style};white-space:pre-wrap">{lines}</pre>'
    if isinstance(block, Table):
        rows = []
        for row in block.rows:
            cells = zip(row, block.styles, strict=True)
            rows.append([_code(_safe(c)) if style == "code" else _safe(c) for c, style in cells])
        return _table(Table(block.styles, rows, [_safe(title) for title in block.titles]))
    return _bar(block) if isinstance(block, Bar) else html_chart.render(block)


def _table(table: Table) -> str:
    """Its cells are HTML already."""
    styles = [
        _CELL + ("text-align:right;white-space:nowrap" if style == "number" else "text-align:left")
        for style in table.styles
    ]
    rows = [("th", table.titles)] if table.titles else []
    rows += [("td", row) for row in table.rows]
    body = "".join(
        '<tr style="background:none">'
        + "".join(f'<{tag} style="{s}">{c}</{tag}>' for c, s in zip(row, styles, strict=True))
        + "</tr>"
        for tag, row in rows
    )
    margin = f"margin:{8 if table.titles else 2}px 0 4px 12px"
    style = f"{margin};font-size:inherit;color:inherit;table-layout:auto;width:auto"
    return f'<table style="{style};border-collapse:collapse">{body}</table>'


def _box(style: str, inside: str = "", title: str = "") -> str:
    tip = f' title="{_safe(title)}"' if title else ""
    return f'<div style="display:inline-block;{style}"{tip}>{inside}</div>'


def _bar(bar: Bar) -> str:
    total = sum(part.bytes or 0 for part in bar.parts)
    pieces = "".join(
        _box(
            f"height:14px;width:{int(10000 * p.bytes / total) / 100}%;background:{_COLOURS[p.key]}",
            title=f"{p.label}: {size(p.bytes)}",
        )
        for p in bar.parts
        if p.bytes
    )
    legend = [
        (
            _box(f"width:10px;height:10px;background:{_COLOURS[p.key]}"),
            size(p.bytes),
            _safe(p.label),
            _safe(p.note),
        )
        for p in bar.parts
    ]
    drawn = f'<div style="max-width:640px;line-height:0;margin:4px 0">{pieces}</div>'
    return drawn + _table(Table(("text", "number", "text", "text"), legend))
