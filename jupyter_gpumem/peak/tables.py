"""What was alive at one moment: by role, by line and by layer."""

import os
from collections.abc import Callable, Iterator, Sequence

from ..display.document import Bar, Block, Part, Table, Text, cell_name
from ..pytorch.card_names import card_name
from ..results.watched import BACKWARD, AtPeak, PeakLayer, PeakLine, Place, WatchedDevice
from ..units import counted, duration, size

_MOST_LINES, _MOST_LAYERS = 8, 10
_SMALLEST_SHARE = 0.005
_LONGEST_SOURCE = 60
_ROLES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "backward": "temporaries of the backward pass",
    "optimizer_step": "temporaries of the optimizer's step",
    "workspaces": "workspaces of cuBLAS and cuDNN",
    "earlier": "other tensors from before",
    "other": "other new tensors",
    "unknown": "unknown",
}


def shortened(source: str) -> str:
    return source if len(source) <= _LONGEST_SOURCE else source[: _LONGEST_SOURCE - 1] + "…"


def where(place: Place, count: int | None) -> str:
    """The watched cell, which has this count, goes without saying."""
    is_another_cell = place.cell not in (None, count)
    name = cell_name(place.cell) if is_another_cell else os.path.basename(place.file or "")
    function = f" in {place.function}()" if place.function else ""
    return f"{name} line {place.line}{function}".strip()


def _quoted(place: Place, count: int | None) -> str:
    source = shortened(place.source).replace("`", "'")
    return where(place, count) + (f", `{source}`" if source else "")


def headline(found: AtPeak, device: WatchedDevice, count: int | None) -> str:
    start = f"{card_name(device.index)} peaked at {size(device.peak)}"
    if found._is_the_start:
        return f"{start}, which it had at the start."
    parts = [f"{start} after {duration(found.seconds)}"]
    if found._in_backward:
        parts.append("in the backward pass")
    if found.line:
        parts.append(f"on {_quoted(found, count)}")
    if found.called_from:
        parts.append(f"called from {_quoted(found.called_from, count)}")
    return ", ".join(parts) + "."


def contents(found: AtPeak, moment: str, count: int | None) -> Iterator[Block]:
    total = sum(found.roles.values())
    if not total:
        return
    roles = sorted(found.roles.items(), key=lambda role: -role[1])
    if found._cudnn_search:
        yield Text(
            f"{size(found._cudnn_search)} of that was a workspace for one call. `cudnn.benchmark` "
            "takes spare memory once for each new shape, to try its algorithms. Run the same "
            "shapes again to see what your code needs."
        )
    yield Text(f"Alive at {moment}", "strong")
    yield Bar([Part(role, _ROLES[role], n, _share(n, total)) for role, n in roles if n])
    yield _line_table(found.lines, total, count)
    if found.layers:
        yield from _layers(found.layers, total)
    elif found.layers is not None:
        yield Text("No layer of a model had any of it.", "muted", indented=True)


def in_a_sentence(found: AtPeak, count: int | None) -> str:
    """The lines that had most."""
    total = sum(found.roles.values())
    largest = [each for each in found.lines[:3] if each.bytes >= total / 10] or found.lines[:1]
    parts = [f"{size(each.bytes)} from {_origin(each, count, _quoted)}" for each in largest]
    return f"Of the {size(total)} that was alive: {'; '.join(parts)}."


def _share(part: int, total: int) -> str:
    return f"{part / total:.0%}" if part >= total * _SMALLEST_SHARE else "<1%"


def _origin(line: PeakLine, count: int | None, word: Callable[[Place, int | None], str]) -> str:
    if line.line:
        return word(line, count)
    if line._is_earlier:
        return "earlier code" if line.cell in (None, count) else f"{cell_name(line.cell)}, earlier"
    return "a backward pass" if line.role in (BACKWARD, "gradients") else "no line of yours"


def _line_table(lines: Sequence[PeakLine], total: int, count: int | None) -> Table:
    shown = [each for each in lines[:_MOST_LINES] if each.bytes >= total * _SMALLEST_SHARE]
    rows = [
        (
            size(each.bytes),
            _origin(each, count, where),
            shortened(each.source),
            where(each.called_from, count) if each.called_from else "",
        )
        for each in shown
    ]
    if rest := lines[len(shown) :]:
        rows.append((size(sum(each.bytes for each in rest)), f"{len(rest):,} more", "", ""))
    titles = ("", "Allocated by", "", "Called from" if any(row[3] for row in rows) else "")
    return Table(("number", "text", "code", "text"), rows, titles)


def _layers(layers: Sequence[PeakLayer], total: int) -> Iterator[Block]:
    shown = [each for each in layers[:_MOST_LAYERS] if each.bytes >= total * _SMALLEST_SHARE]
    has_several_models = len({each.model for each in shown}) > 1
    rows = [
        (
            size(each.bytes),
            _share(each.bytes, total),
            each.name,
            _description(each, has_several_models),
            size(each.weights) if each.weights else "",
        )
        for each in shown
    ]
    rests = {
        counted(len(layers) - len(shown), "more layer"): sum(n.bytes for n in layers[len(shown) :]),
        "in no layer: backward, loss, data": total - sum(each.bytes for each in layers),
    }
    rows += [(size(n), _share(n, total), "", label, "") for label, n in rests.items() if n > 0]
    titles = ("", "", "Layer", "", "Weights, gradients, state")
    yield Table(("number", "number", "code", "text", "number"), rows, titles)
    for each in shown:
        if each._like_its_output >= total / 20:
            what = "the logits" if each._gives_logits else "its output"
            note = (
                f"`{each.name or each.model}` includes {size(each._like_its_output)} of tensors "
                f"with the size of {what}, which later code or the backward pass made."
            )
            yield Text(note, "muted", indented=True)


def _description(layer: PeakLayer, with_model: bool) -> str:
    text = layer.kind if layer.count == 1 else f"{layer.count} × {layer.kind}"
    if not layer.name:
        text += " itself"
    elif with_model:
        text += f" in {layer.model}"
    if layer.output:
        text += f" → {'logits ' if layer._gives_logits else ''}{list(layer.output)}"
    return text
