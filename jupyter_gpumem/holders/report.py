"""Put every allocated byte under its holder, or mark it as unexplained."""

import difflib
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from ..errors import GpumemError
from ..ledger import cache
from ..ledger.origins import BEFORE_TRACKING, Origins
from ..probes import allocator, autograd, pytorch
from ..probes.shell import Shell, variable_names
from .answer import Holder, Holders, Reason, Unexplained
from .blocks import mapped
from .claims import Claim, Claims
from .fixes import RELEASE, Fix, Fixer
from .kinds import Kind
from .marks import Marks
from .portrait import Portrait
from .roots import Root, Source
from .survey import Survey, surveyed

_REASONS: dict[Reason, str] = {
    "cublas": "cuBLAS workspaces, which PyTorch keeps for each thread that multiplies matrices",
    "autograd_cycle": "a cycle inside autograd, as backward(create_graph=True) leaves; "
    "torch.autograd.grad() does not",
    "native": "held by C++ code, such as an extension or a compiled graph",
    "not_searched": "not found in the time allowed",
}
_BEFORE_GRAPHS_SHOW = (
    "C++ code, or autograd graphs, which PyTorch shows only from 2.10 on: "
    "try %gpumem detach on stored outputs"
)
_MOST_SHARERS = 20
_SECONDS_PER_BLOCK = 3e-6  # reading the allocator's map cannot be cut short

Selection = Callable[[int, int | None], bool]  # of blocks, by address and cell


def find_holders(
    shell: Shell, origins: Origins, name: str | None = None, seconds: float = math.inf
) -> Holders:
    """All holders, or those of one variable, alive or deleted, as far as `seconds` allow."""
    names = variable_names(shell)
    if name is not None and name not in names and name not in origins.former_names().values():
        raise unknown_name(name, names)
    return _find(shell, origins, seconds, name, [None])[0]


def find_holders_of(
    shell: Shell, origins: Origins, seconds: float, *selections: Selection
) -> list[Holders]:
    """The holders of each selection of blocks, from one search."""
    return _find(shell, origins, seconds, None, selections)


def _find(
    shell: Shell,
    origins: Origins,
    seconds: float,
    name: str | None,
    selections: Sequence[Selection | None],
) -> list[Holders]:
    started, total = time.monotonic(), allocator.total(allocator.counters())
    if not pytorch.started():
        return [Holders(_name=name) for _ in selections]
    if total.blocks * _SECONDS_PER_BLOCK > seconds:
        return [Holders(unexplained=total.allocated, complete=False) for _ in selections]
    with mapped() as blocks:
        marks = Marks(blocks, origins, shell)
        # Making sense of what was walked takes about as long as walking it.
        deadline = max(started + seconds / 2, time.monotonic() + seconds / 4)
        with surveyed(shell, blocks, deadline, marks.likeness) as survey:
            report = _Report(survey, marks, name, started + seconds)
            return list(map(report.build, selections))


def unknown_name(name: str, names: list[str]) -> GpumemError:
    close = difflib.get_close_matches(name, names, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return GpumemError(f"There is no variable named {name!r}.{hint}")


class _Report:
    def __init__(self, survey: Survey, marks: Marks, name: str | None, deadline: float) -> None:
        self._survey, self._graph, self._blocks = survey, survey.graph, survey.blocks
        self._marks, self._name, self._deadline = marks, name, deadline
        variables = self._graph.roots_from(Source.VARIABLE)
        self._named = next((root for root in variables if root.label == name), None)
        self._claims = Claims(self._graph, first=self._named)
        self._fixer = Fixer(survey)

    def build(self, only: Selection | None) -> Holders:
        sizes, cells = self._blocks.sizes, self._marks.cells
        wanted = {a for a in sizes if only(a, cells[a])} if only else None
        unexplained = self._unexplained()
        holders: list[Holder] = []
        complete = self._survey.complete
        for claim, device, blocks in self._shares(wanted):
            if holders and time.monotonic() > self._deadline:
                unexplained["not_searched"] |= blocks.keys()
                complete = False
            else:
                holders.append(self._holder(claim, device, blocks))
        parts = [
            part
            for reason, found in unexplained.items()
            for part in self._parts(reason, found if wanted is None else found & wanted)
        ]
        parts.sort(key=lambda part: -part.bytes)
        total, unused = sum(part.bytes for part in parts), cache.split(self._blocks.segments)
        return Holders(tuple(holders), total, tuple(parts), complete, self._name, unused)

    def _shares(self, wanted: set[int] | None) -> list[tuple[Claim, int, dict[int, int]]]:
        """Each named claim's blocks on each card, largest first."""
        shares, is_only_card = [], len(self._blocks.on_card) == 1
        for claim in filter(self._is_asked_for, self._claims.all):
            blocks = claim.blocks
            if wanted is not None:
                blocks = {address: node for address, node in blocks.items() if address in wanted}
            for device, on_card in self._blocks.on_card.items():
                here = blocks if is_only_card else {a: n for a, n in blocks.items() if a in on_card}
                shares += [(claim, device, here)] if here else []
        return sorted(shares, key=lambda share: -self._blocks.bytes_of(share[2]))

    def _unexplained(self) -> dict[Reason, set[int]]:
        found: dict[Reason, set[int]] = {reason: set() for reason in _REASONS}
        for claim in self._claims.all:
            if reason := self._nameless(claim.root):
                found[reason] |= claim.blocks.keys()
        found["cublas"] |= self._survey.workspaces
        found["native" if self._survey.complete else "not_searched"] |= self._survey.unfound
        return found

    def _is_asked_for(self, claim: Claim) -> bool:
        if self._named is not None:
            return claim.root is self._named
        return not self._nameless(claim.root) and (
            self._name is None
            or any(
                was == self._name and a in claim.blocks for a, was in self._marks.deleted.items()
            )
        )

    def _nameless(self, root: Root) -> Reason | None:
        if root.source is Source.AUTOGRAD_CYCLE:
            return "autograd_cycle"
        if root.source is not Source.NATIVE:
            return None
        if not self._survey.complete:
            return "not_searched"
        is_bare = self._graph.kind(self._graph.children[id(root)][0]) in (Kind.TENSOR, Kind.STORAGE)
        return "native" if is_bare else None

    def _holder(self, claim: Claim, device: int, blocks: dict[int, int]) -> Holder:
        portrait = Portrait(self._survey, self._claims, claim, blocks)
        above = self._graph.roots_sharing(blocks)
        sharers = sorted(
            (root for root in above if root is not claim.root and root.source <= Source.NATIVE),
            key=lambda root: (root.source, root.label),
        )
        fix: Fix = self._fixer.fix(portrait, sharers, self._claims.role)
        labels = dict.fromkeys(root.label for root in sharers if root.label)
        labels.pop(claim.root.label, None)
        origin = self._marks.origin(blocks)
        return Holder(
            path=portrait.path,
            device=device,
            bytes=portrait.bytes,
            shared_with=tuple(labels)[:_MOST_SHARERS],
            origin=None if origin == BEFORE_TRACKING else origin,
            hidden=claim.root.source in (Source.HIDDEN, Source.GARBAGE),
            fix=fix.code,
            frees=fix.frees,
            advice=fix.advice,
            description=portrait.description,
            before_tracking=origin == BEFORE_TRACKING,
            deleted=self._marks.deleted_name(blocks),
            parts=portrait.roles,
            pins=self._marks.pins(blocks),
        )

    def _parts(self, reason: Reason, blocks: Collection[int]) -> Iterable[Unexplained]:
        for device, on_device in self._blocks.on_card.items():
            if here := {address for address in blocks if address in on_device}:
                origin = self._marks.origin(here)
                yield Unexplained(
                    reason=reason,
                    device=device,
                    bytes=self._blocks.bytes_of(here),
                    origin=None if origin == BEFORE_TRACKING else origin,
                    before_tracking=origin == BEFORE_TRACKING,
                    description=self._describe(reason),
                    fix="%gpumem why" if reason == "not_searched" else RELEASE,
                )

    def _describe(self, reason: Reason) -> str:
        if reason == "native" and not autograd.reader().shows_saved_tensors:
            return _BEFORE_GRAPHS_SHOW
        return _REASONS[reason]
