"""Why `empty_cache()` gave little or nothing back."""

import time
from collections.abc import Sequence

from ..holders import blocks
from ..holders.answer import Holder, Holders, Unexplained
from ..holders.report import find_holders
from ..ledger.account import DeviceAccount
from ..ledger.origins import Origins
from ..probes import allocator
from ..probes.cache_calls import CacheCalls
from ..probes.shell import Shell
from ..units import MIB, listed, size
from .alert import Alert

WORTH_A_WARNING = 64 * MIB
_MOST_HOLDERS = 4


def diagnose(
    calls: CacheCalls,
    cards: Sequence[DeviceAccount],
    shell: Shell,
    origins: Origins,
    deadline: float,
) -> Alert | None:
    allocated = sum(card.allocated or 0 for card in cards)
    did_little = calls.freed * 10 < calls.most_reserved or not calls.freed
    if calls.left <= WORTH_A_WARNING:
        return _only_the_context(calls, cards, allocated) if did_little else None
    if not did_little and allocated <= WORTH_A_WARNING:
        return None
    found = Holders(complete=False)
    if not blocks.obstacle():
        found = find_holders(shell, origins, seconds=deadline - time.monotonic())
    if not did_little:
        hidden = tuple(each for each in found.holders if each.hidden)
        if sum(each.bytes for each in hidden) <= WORTH_A_WARNING:
            return None
        found = Holders(hidden)
    return _alert(calls, cards, found)


def _freed(calls: CacheCalls, little: bool = True) -> str:
    subject = "empty_cache()" if calls.count == 1 else f"{calls.count:,} calls to empty_cache()"
    amount = f"{'only ' * little}{size(calls.freed)}" if calls.freed else "nothing"
    return f"{subject} freed {amount}"


def _alert(calls: CacheCalls, cards: Sequence[DeviceAccount], found: Holders) -> Alert:
    reserved = {c.label: n for c in cards if (n := (c.allocated or 0) + (c.cached or 0))}
    least = max(MIB, sum(reserved.values()) // 100)
    everyone: list[Holder | Unexplained] = [*found.holders, *found.unexplained_parts]
    large = [each for each in everyone if each.bytes >= least]
    # What the user has just tried to get rid of comes before what they are rightly using.
    large.sort(key=lambda h: (not (isinstance(h, Holder) and (h.deleted or h.hidden)), -h.bytes))
    shown = tuple(large[:_MOST_HOLDERS])
    notes: dict[str, str] = {}
    unused = found._unused
    if unused.pinned >= max(least * 10, WORTH_A_WARNING / 2):
        names = [h.path for h in found.holders if h.pins and h.path.isidentifier()][:4]
        step = f"`%gpumem compact {' '.join(names)}` moves them out; " if names else ""
        notes["fragmentation"] = (
            f"{size(unused.pinned)} is fragmentation: small live tensors pin larger segments. "
            f"{step}`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` prevents it."
        )
    if unused.graph_pools >= least:
        notes["graph pools"] = (
            f"{size(unused.graph_pools)} is in the private pools of CUDA graphs. Delete the graphs "
            "and their outputs (`torch.compiler.reset()` for compiled models), and call it again."
        )
    if unused.releasable >= least * 10:
        notes["freed since"] = (
            f"{size(unused.releasable)} was in use at the time and is only cache now: "
            "`%gpumem clean` gives it back."
        )
    if obstacle := blocks.obstacle():
        notes["unknown"] = f"Live tensors hold it; they cannot be named, as {obstacle}."
    elif len(large) > len(shown) or not found.complete or not (shown or notes):
        notes[""] = "`%gpumem why` lists all that holds memory."
    little = calls.freed * 10 < calls.most_reserved
    where = listed([f"{size(n)} on {label}" for label, n in reserved.items()], 4) or size(
        calls.left
    )
    headline = f"{_freed(calls, little)}: {where} is still held."
    paths = sorted(h.path if isinstance(h, Holder) else h.reason for h in shown)
    return Alert(
        "empty_cache", headline, (*paths, *filter(None, notes)), shown, tuple(notes.values())
    )


def _only_the_context(
    calls: CacheCalls, cards: Sequence[DeviceAccount], allocated: int
) -> Alert | None:
    in_use = [c for c in cards if c.index is not None and allocator.has_context(c.index)]
    if not in_use or calls.freed or not _is_only_workspaces(allocated):
        return None
    overheads = [card.overhead for card in in_use]
    amount = "" if None in overheads else f" ({size(sum(filter(None, overheads)))})"
    return Alert(
        "empty_cache",
        f"{_freed(calls)}: no tensors are left, only the CUDA context{amount}.",
        ("context",),
        notes=("It goes only with the process: `%gpumem release`, which loses your variables.",),
    )


def _is_only_workspaces(allocated: int) -> bool:
    if not allocated or allocated > WORTH_A_WARNING:
        return not allocated
    with allocator.collector_paused():
        sizes = set(allocator.block_sizes(allocator.segments() or []).values())
    return bool(sizes) and sizes <= allocator.workspace_sizes()
