"""Add up the blocks of one moment."""

from collections import Counter, defaultdict

from ..pytorch.stacks import Phase
from ..results.watched import ROLES, UNKNOWN, AtPeak, PeakLine, Place
from ..tracking.origins import BEFORE_TRACKING
from . import layers, roles
from .places import Places, Site
from .record import Capture
from .roles import Part, Roles
from .watch import Watch


def summarise(
    capture: Capture, card: int, watch: Watch, places: Places, at_the_end: Roles
) -> AtPeak:
    moment, parts = capture.moment, roles.parts_of(capture, watch, at_the_end)
    by_role = dict.fromkeys(ROLES, 0)
    by_site: defaultdict[Site, Counter[str]] = defaultdict(Counter)
    for part in parts:
        by_role[part.role] += part.bytes
        by_site[_site(part, watch, places)][part.role] += part.bytes
    if (rest := (capture.level or 0) - sum(by_role.values())) > 0:
        by_role[UNKNOWN] += rest
        by_site[Site()][UNKNOWN] += rest
    lines = [
        PeakLine(
            **vars(site.place),
            called_from=site.called_from,
            bytes=sizes.total(),
            role=sizes.most_common(1)[0][0],
            _is_earlier=site.is_earlier,
        )
        for site, sizes in by_site.items()
    ]
    site = places.of_block(moment.newest) if moment.newest else Site()
    is_backward = bool(moment.newest and moment.newest.phase is Phase.BACKWARD)
    return AtPeak(
        **vars(site.place),
        called_from=site.called_from,
        seconds=round(max(0, moment.time - watch.record.began), 6) if moment.time else 0,
        lines=tuple(sorted(lines, key=lambda each: -each.bytes)),
        roles=by_role,
        layers=layers.by_layer(parts, watch.layers.names.layers, card) if watch.layers else None,
        _in_backward=is_backward and not watch.record.lacks_stacks,
        _cudnn_search=sum(part.bytes for part in parts if roles.is_cudnns_search(part.block)),
        _is_the_start=moment.time is None,
    )


def _site(part: Part, watch: Watch, places: Places) -> Site:
    if not part.is_earlier:
        return places.of_block(part.block)
    cell = watch.cells_before.get(part.block.address)
    return Site(Place(None if cell == BEFORE_TRACKING else cell), is_earlier=True)
