"""Describe what was on a GPU at one moment: by role, by line and by layer."""

import os
from collections.abc import Iterator, Sequence

from ..display.document import Bar, Block, Part, Table, Text, cell_name
from ..results.holders import GRADIENTS
from ..results.watched import BACKWARD, AtPeak, PeakLayer, PeakLine, Place
from ..units import counted, size

_MOST_LINES = 8
_MOST_LAYERS = 10
_SMALLEST_SHARE = 0.005  # A line or a layer with less than this gets no row.
_MOST_LINES_IN_A_SENTENCE = 3
_SMALLEST_SHARE_IN_A_SENTENCE = 0.1
_LONGEST_SOURCE = 60
_ROLE_LABELS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "backward": "temporaries of the backward pass",
    "optimizer_step": "temporaries of the optimizer's step",
    "workspaces": "workspaces of cuBLAS and cuDNN",
    "earlier": "other tensors from earlier code",
    "other": "other new tensors",
    "unknown": "unknown",
}


def shortened(source: str) -> str:
    if len(source) <= _LONGEST_SOURCE:
        return source
    return source[: _LONGEST_SOURCE - 1] + "…"


def where(place: Place, watched_cell: int | None) -> str:
    """Name a place, as in `In[3] line 2 in train()`. The watched cell's name is left out."""
    text = f"line {place.line}"
    if place.cell not in (None, watched_cell):
        text = f"{cell_name(place.cell)} {text}"
    elif place.file:
        text = f"{os.path.basename(place.file)} {text}"
    if place.function:
        text += f" in {place.function}()"
    return text


def where_with_code(place: Place, watched_cell: int | None) -> str:
    text = where(place, watched_cell)
    if place.source:
        code = shortened(place.source).replace("`", "'")
        text += f", `{code}`"
    return text


def contents(at_peak: AtPeak, watched_cell: int | None) -> Iterator[Block]:
    total = sum(at_peak.roles.values())
    if not total:
        return
    if at_peak._cudnn_search:
        yield Text(
            f"{size(at_peak._cudnn_search)} of that was a workspace for one call. "
            "`cudnn.benchmark` takes spare memory once for each new shape, to try its algorithms. "
            "Run the same shapes again to see what your code needs."
        )
    yield Text("On the GPU at the peak", "strong")
    yield _role_bar(at_peak.roles, total)
    yield _line_table(at_peak.lines, total, watched_cell)
    if at_peak.layers:
        yield _layer_table(at_peak.layers, total)
    elif at_peak.layers is not None:
        yield Text("None of this memory belonged to a layer of a model.", "muted", indented=True)


def in_a_sentence(at_failure: AtPeak, watched_cell: int | None) -> str:
    """Name the lines that had allocated the most when an allocation failed."""
    total = sum(at_failure.roles.values())
    clauses: list[str] = []
    for line in at_failure.lines[:_MOST_LINES_IN_A_SENTENCE]:
        if clauses and line.bytes < total * _SMALLEST_SHARE_IN_A_SENTENCE:
            break
        if line.line:
            origin = where_with_code(line, watched_cell)
        else:
            origin = _origin_without_a_line(line, watched_cell)
        clauses.append(f"{size(line.bytes)} from {origin}")
    return f"The {size(total)} of tensors on the GPU included {'; '.join(clauses)}."


def _share(part: int, total: int) -> str:
    if part < total * _SMALLEST_SHARE:
        return "<1%"
    return f"{part / total:.0%}"


def _role_bar(roles: dict[str, int], total: int) -> Bar:
    parts = []
    for role in sorted(roles, key=lambda role: -roles[role]):
        if roles[role]:
            parts.append(Part(role, _ROLE_LABELS[role], roles[role], _share(roles[role], total)))
    return Bar(parts)


def _origin_without_a_line(line: PeakLine, watched_cell: int | None) -> str:
    if line._is_earlier and line.cell in (None, watched_cell):
        return "earlier code"
    if line._is_earlier:
        return f"{cell_name(line.cell)}, an earlier cell"
    if line.role in (BACKWARD, GRADIENTS):
        return "a backward pass"
    return "an unknown line"


def _line_table(lines: Sequence[PeakLine], total: int, watched_cell: int | None) -> Table:
    shown = [line for line in lines[:_MOST_LINES] if line.bytes >= total * _SMALLEST_SHARE]
    rows = []
    caller_title = ""
    for line in shown:
        if line.line:
            origin = where(line, watched_cell)
        else:
            origin = _origin_without_a_line(line, watched_cell)
        caller = ""
        if line.called_from:
            caller = where(line.called_from, watched_cell)
            caller_title = "Called from"
        rows.append((size(line.bytes), origin, shortened(line.source), caller))
    hidden = lines[len(shown) :]
    if hidden:
        hidden_bytes = sum(line.bytes for line in hidden)
        rows.append((size(hidden_bytes), counted(len(hidden), "other place"), "", ""))
    return Table(("number", "text", "code", "text"), rows, ("", "Allocated by", "", caller_title))


def _layer_table(layers: Sequence[PeakLayer], total: int) -> Table:
    shown = [layer for layer in layers[:_MOST_LAYERS] if layer.bytes >= total * _SMALLEST_SHARE]
    has_several_models = len({layer.model for layer in shown}) > 1
    rows = []
    for layer in shown:
        name = layer.name or layer.model  # The model itself has no name among its modules.
        description = _describe_layer(layer, has_several_models)
        weights = size(layer.weights) if layer.weights else ""
        rows.append((size(layer.bytes), _share(layer.bytes, total), name, description, weights))

    hidden = layers[len(shown) :]
    if hidden:
        hidden_bytes = sum(layer.bytes for layer in hidden)
        label = counted(sum(layer.count for layer in hidden), "more layer")
        rows.append((size(hidden_bytes), _share(hidden_bytes, total), "", label, ""))
    in_no_layer = total - sum(layer.bytes for layer in layers)
    if in_no_layer > 0:
        label = "In no layer, such as data, the loss and temporaries"
        rows.append((size(in_no_layer), _share(in_no_layer, total), "", label, ""))
    titles = ("", "", "Layer", "", "Weights, gradients, state")
    return Table(("number", "number", "code", "text", "number"), rows, titles)


def _describe_layer(layer: PeakLayer, with_model: bool) -> str:
    if layer.name:
        text = layer.kind
        if layer.count > 1:
            text = f"{layer.count} × {text}"
        if with_model:
            text += f" in {layer.model}"
    else:
        text = "The model"
    if layer._has_children:
        text += f": {_own_memory(layer)}"
    if layer.output:
        text += f" → {list(layer.output)}"
    return text


def _own_memory(layer: PeakLayer) -> str:
    """Say what memory a module has apart from the layers in it, which have their own rows."""
    if not layer.weights:
        return "tensors made in its own forward()"
    if layer.weights == layer.bytes:
        return "its own parameters"
    return "its own parameters and forward()"
