"""Add up the blocks of one moment by role, by line and by layer."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from ..pytorch.stacks import Phase
from ..results.holders import MODEL_ROLES
from ..results.watched import ACTIVATIONS, ROLES, UNKNOWN, AtPeak, PeakLayer, PeakLine, Place
from ..tracking.origins import BEFORE_TRACKING
from . import roles
from .layers import Layer, Shape
from .ownership import Ownership
from .places import Places, Site
from .record import Capture
from .roles import BlockUse, HeapRoles
from .watch import Watch

_NUMBER = re.compile(r"(\d+|\*)")


class _LayerGroup(NamedTuple):
    """Layers that share a row."""

    name: str
    layers: list[Layer]
    copies: int
    output: Shape | None


def summarise(capture: Capture, watch: Watch, places: Places, at_the_end: HeapRoles) -> AtPeak:
    moment = capture.moment
    uses = roles.assign(capture, watch.record, watch.roles_before, at_the_end)

    by_role = dict.fromkeys(ROLES, 0)
    by_site: defaultdict[Site, Counter[str]] = defaultdict(Counter)
    for use in uses:
        by_role[use.role] += use.bytes
        by_site[_site(use, watch, places)][use.role] += use.bytes
    unexplained = (capture.allocated or 0) - sum(by_role.values())
    if unexplained > 0:
        by_role[UNKNOWN] += unexplained
        by_site[Site()][UNKNOWN] += unexplained

    layers = None
    if watch.layers and capture.ownership:
        layers = _by_layer(uses, watch.layers.layers.all, capture.ownership, moment.time)
    seconds = 0.0
    if moment.time is not None:
        seconds = round(max(0, moment.time - watch.record.began), 6)
    site = Site()
    in_backward = False
    if moment.newest:
        site = places.of_block(moment.newest)
        # Without stacks, every allocation looks like one from autograd's thread.
        in_backward = moment.newest.phase is Phase.BACKWARD and not watch.record.lacks_stacks
    return AtPeak(
        **vars(site.place),
        called_from=site.called_from,
        seconds=seconds,
        lines=_by_line(by_site),
        roles=by_role,
        layers=layers,
        _in_backward=in_backward,
        _cudnn_search=sum(use.bytes for use in uses if roles.is_cudnns_search(use.block)),
        _is_the_start=moment.time is None,
    )


def _site(use: BlockUse, watch: Watch, places: Places) -> Site:
    if not use.is_earlier:
        return places.of_block(use.block)
    cell = watch.cells_before.get(use.block.address)
    if cell == BEFORE_TRACKING:
        cell = None
    return Site(Place(cell), is_earlier=True)


def _by_line(by_site: dict[Site, Counter[str]]) -> tuple[PeakLine, ...]:
    lines = []
    for site, by_role in by_site.items():
        main_role, _ = by_role.most_common(1)[0]
        line = PeakLine(
            **vars(site.place),
            called_from=site.called_from,
            bytes=by_role.total(),
            role=main_role,
            _is_earlier=site.is_earlier,
        )
        lines.append(line)
    return tuple(sorted(lines, key=lambda line: -line.bytes))


def _by_layer(
    uses: list[BlockUse], layers: list[Layer], ownership: Ownership, moment: float | None
) -> tuple[PeakLayer, ...]:
    """A block counts for a layer only if the layer was seen to allocate it or to own it."""
    layers_by_tag = {layer.tag: layer for layer in layers}
    activations: Counter[Layer] = Counter()
    weights: Counter[Layer] = Counter()
    for use in uses:
        if use.role == ACTIVATIONS and use.block.tag in layers_by_tag:
            activations[layers_by_tag[use.block.tag]] += use.bytes
        elif use.role in MODEL_ROLES:
            sighting = ownership.last_sighting(use.block)
            if sighting and sighting.layer and sighting.role == use.role:
                weights[sighting.layer] += use.bytes

    rows = []
    for group in _fold_like_groups(_group_by_name(layers, ownership.output_shapes(moment))):
        weight_bytes = 0
        activation_bytes = 0
        for layer in group.layers:
            weight_bytes += weights[layer]
            activation_bytes += activations[layer]
        if weight_bytes or activation_bytes:
            row = PeakLayer(
                name=group.name,
                bytes=weight_bytes + activation_bytes,
                model=group.layers[0].model,
                kind=group.layers[0].kind,
                count=group.copies,
                weights=weight_bytes,
                output=group.output,
                _has_children=group.layers[0].has_children,
            )
            rows.append(row)
    return tuple(sorted(rows, key=lambda row: -row.bytes))


def _group_by_name(layers: list[Layer], outputs: dict[Layer, Shape]) -> list[_LayerGroup]:
    """Layers share a name if they are in repeated blocks, or in two models of one class."""
    by_name = defaultdict(list)
    for layer in layers:
        by_name[layer.model, layer.name, layer.kind].append(layer)
    groups = []
    for members in by_name.values():
        name = members[0].name
        copies = len(members) if "*" in name else 1
        shapes = {outputs[layer] for layer in members if layer in outputs}
        output = None
        if len(shapes) == 1:
            output = shapes.pop()
        groups.append(_LayerGroup(name, members, copies, output))
    return groups


def _fold_like_groups(groups: list[_LayerGroup]) -> list[_LayerGroup]:
    """Join the groups that have one class and the same shapes, and whose names differ in numbers.

    The activations of a `Sequential`, named `1`, `3` and `5`, then become `*`.
    """
    by_likeness: defaultdict[Hashable, list[_LayerGroup]] = defaultdict(list)
    for group in groups:
        layer = group.layers[0]
        pattern = _NUMBER.sub("*", group.name)
        likeness = (layer.model, pattern, layer.kind, layer.weight_shapes, group.output)
        by_likeness[likeness].append(group)
    folded = []
    for alike in by_likeness.values():
        names = []
        layers = []
        copies = 0
        for group in alike:
            names.append(group.name)
            layers += group.layers
            copies += group.copies
        folded.append(_LayerGroup(_common_name(names), layers, copies, alike[0].output))
    return folded


def _common_name(names: list[str]) -> str:
    """Put `*` for each number in which the names differ."""
    common = ""
    for pieces in zip(*map(_NUMBER.split, names), strict=True):
        if len(set(pieces)) == 1:
            common += pieces[0]
        else:
            common += "*"
    return common
