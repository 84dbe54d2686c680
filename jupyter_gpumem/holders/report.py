"""Put every allocated byte under its holder, or mark it as unexplained."""

import difflib
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from ..errors import GpumemError
from ..ledger import cache
from ..ledger.origins import BEFORE_TRACKING, Origins
from ..probes import pytorch
from ..probes.shell import Shell, running_count, variable_names
from .answer import Holder, Holders, Reason, Unexplained
from .claims import Claim, Claims
from .fixes import RELEASE, Fix, Fixer
from .kinds import Kind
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


def find_holders(
    shell: Shell,
    origins: Origins,
    name: str | None = None,
    seconds: float = math.inf,
    only: Callable[[int, int | None], bool] | None = None,
) -> Holders:
    """All holders; or those of one variable, alive or deleted; or of the blocks that `only`
    accepts, given their address and cell. With `seconds`, as much as can be done in that time."""
    names = variable_names(shell)
    if name is not None and name not in names and name not in origins.former_names().values():
        raise unknown_name(name, names)
    if not pytorch.started():
        return Holders(_name=name)
    deadline = time.monotonic() + seconds
    # Making sense of what was walked takes about as long as walking it.
    with surveyed(shell, seconds / 2) as survey:
        return _Report(survey, origins, shell, deadline).build(name, only)


def unknown_name(name: str, names: list[str]) -> GpumemError:
    close = difflib.get_close_matches(name, names, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return GpumemError(f"There is no variable named {name!r}.{hint}")


class _Report:
    def __init__(self, survey: Survey, origins: Origins, shell: Shell, deadline: float) -> None:
        self._survey, self._graph, self._deadline = survey, survey.graph, deadline
        self._cells = origins.of(survey.sizes, running_count(shell))
        self._deleted = {
            a: n for a, n in origins.former_names().items() if shell.user_ns.get(n) is None
        }
        self._pinning = cache.pinning_blocks(survey.segments)
        self._fixer = Fixer(survey)
        self._complete = survey.complete

    def build(self, name: str | None, only: Callable[[int, int | None], bool] | None) -> Holders:
        survey = self._survey
        named = next((r for r in self._graph.roots_from(Source.VARIABLE) if r.label == name), None)
        claims = Claims(self._graph, first=named)
        wanted = (
            {a for a in survey.sizes if only(a, self._cells[a])} if only else survey.sizes.keys()
        )
        shares: list[tuple[Claim, int, dict[int, int]]] = []
        unexplained: dict[Reason, set[int]] = {reason: set() for reason in _REASONS}
        for claim in claims.all:
            if reason := self._nameless(claim.root):
                unexplained[reason] |= claim.blocks.keys()
                continue
            for device, on_device in survey.blocks_on.items():
                blocks = claim.blocks
                if only or len(survey.blocks_on) > 1:
                    blocks = {a: n for a, n in blocks.items() if a in on_device and a in wanted}
                if blocks and self._is_asked_for(claim, name, named):
                    shares.append((claim, device, blocks))
        unexplained["cublas"] = survey.workspaces
        unexplained["native" if survey.complete else "not_searched"] |= survey.unfound
        if len(shares) > 1:
            shares.sort(key=lambda share: -survey.bytes_of(share[2]))
        holders: list[Holder] = []
        for claim, device, blocks in shares:
            if holders and time.monotonic() > self._deadline:
                unexplained["not_searched"] |= blocks.keys()
                self._complete = False
            else:
                holders.append(self._holder(claims, claim, device, blocks))
        parts = [
            part
            for r, found in unexplained.items()
            for part in self._parts(r, {a for a in found if a in wanted})
        ]
        parts.sort(key=lambda part: -part.bytes)
        total = sum(part.bytes for part in parts)
        return Holders(tuple(holders), total, tuple(parts), self._complete, name)

    def _is_asked_for(self, claim: Claim, name: str | None, named: Root | None) -> bool:
        if name is None or named is not None:
            return name is None or claim.root is named
        return any(was == name and a in claim.blocks for a, was in self._deleted.items())

    def _nameless(self, root: Root) -> Reason | None:
        if root.source is Source.AUTOGRAD_CYCLE:
            return "autograd_cycle"
        if root.source is not Source.NATIVE:
            return None
        if not self._survey.complete:
            return "not_searched"
        is_bare = self._graph.kind(self._graph.children[id(root)][0]) in (Kind.TENSOR, Kind.STORAGE)
        return "native" if is_bare else None

    def _holder(self, claims: Claims, claim: Claim, device: int, blocks: dict[int, int]) -> Holder:
        portrait = Portrait(self._survey, claims, claim, blocks)
        above = self._graph.roots_sharing(blocks)
        sharers = sorted(
            (root for root in above if root is not claim.root and root.source <= Source.NATIVE),
            key=lambda root: (root.source, root.label),
        )
        fix: Fix = self._fixer.fix(portrait, sharers, claims.role)
        labels = dict.fromkeys(root.label for root in sharers if root.label)
        labels.pop(claim.root.label, None)
        origin = self._origin(blocks)
        deleted: Counter[str] = Counter()
        for address in self._deleted.keys() & blocks.keys():
            deleted[self._deleted[address]] += self._survey.sizes[address]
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
            deleted=deleted.most_common(1)[0][0] if deleted else None,
            parts=portrait.roles,
            pins=sum(self._pinning[address] for address in self._pinning.keys() & blocks.keys()),
        )

    def _parts(self, reason: Reason, blocks: Collection[int]) -> Iterable[Unexplained]:
        for device, on_device in self._survey.blocks_on.items():
            if here := {address for address in blocks if address in on_device}:
                origin = self._origin(here)
                yield Unexplained(
                    reason=reason,
                    device=device,
                    bytes=self._survey.bytes_of(here),
                    origin=None if origin == BEFORE_TRACKING else origin,
                    before_tracking=origin == BEFORE_TRACKING,
                    description=self._describe(reason),
                    fix="%gpumem why" if reason == "not_searched" else RELEASE,
                )

    def _describe(self, reason: Reason) -> str:
        if reason == "native" and not self._graph.reader.shows_saved_tensors:
            return _BEFORE_GRAPHS_SHOW
        return _REASONS[reason]

    def _origin(self, blocks: Collection[int]) -> int | None:
        """The first cell by the end of which over half of these bytes were there."""
        cells = list(map(self._cells.__getitem__, blocks))
        if len(set(cells)) == 1:
            return cells[0]
        by_cell: Counter[int | None] = Counter()
        for cell, address in zip(cells, blocks, strict=True):
            by_cell[cell] += self._survey.sizes[address]
        missing = sum(by_cell.values()) / 2
        for cell in sorted(each for each in by_cell if each is not None):
            missing -= by_cell[cell]
            if missing < 0:
                return cell
        return None
