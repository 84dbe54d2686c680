"""Holders: in full for `why`, a line each for warnings, and what an action did to them."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..diagnosis.alert import Alert
from ..holders.answer import Holder, Holders, Unexplained
from ..units import MIB, counted, listed, size
from .document import Block, Document, Table, Text, cell_name

if TYPE_CHECKING:
    from ..actions.reclaim import Reclaimed

_MOST_HOLDERS = 12
_VERBS = {
    "clean": ("Dropped", "Would drop"),
    "free": ("Deleted", "Would delete"),
    "detach": ("Detached", "Would detach"),
    "offload": ("Moved to the CPU:", "Would move to the CPU:"),
    "compact": ("Compacted", "Would compact"),
}


def _what(holder: Holder) -> str:
    deleted = f", from the deleted `{holder.deleted}`" if holder.deleted else ""
    shared = f"; shared with {listed(holder.shared_with)}" if holder.shared_with else ""
    return f"{holder.description}{deleted}{shared}"


def _row(each: Holder | Unexplained) -> Sequence[str]:
    origin = cell_name(each.origin, each.before_tracking)
    if isinstance(each, Unexplained):
        return size(each.bytes), each.description, origin, each.fix
    fix = each.fix if each.fix and "\n" not in each.fix else "%gpumem why"
    return size(each.bytes), f"{each.path}: {_what(each)}".replace("`", ""), origin, fix


def holder_table(holders: Sequence[Holder | Unexplained]) -> Table:
    return Table(("number", "text", "text", "code"), list(map(_row, holders)))


def alert(warning: Alert) -> Document:
    table = [holder_table(warning.holders)] if warning.holders else []
    notes = (Text(note, indented=True) for note in warning.notes)
    return Document([Text(warning.headline, "strong"), *table, *notes], is_warning=True)


def why(result: Holders) -> Document:
    if result._name and not result.holders:
        return Document([Text(f"`{result._name}` holds no GPU memory.")])
    parts = () if result._name else result.unexplained_parts
    everyone: list[Holder | Unexplained] = [*result.holders, *parts]
    if not everyone:
        return Document([Text("PyTorch has no GPU memory allocated. `%gpumem` shows the rest.")])
    blocks: list[Block] = []
    for device in sorted({each.device for each in everyone}):
        total = sum(each.bytes for each in everyone if each.device == device)
        here = [each for each in result.holders if each.device == device]
        large = [h for h in here[:_MOST_HOLDERS] if h.bytes >= min(MIB, total / 100)] or here[:1]
        blocks.append(Text(f"GPU {device}: {size(total)} allocated", "strong"))
        blocks += [block for holder in large for block in _in_full(holder)]
        if rest := here[len(large) :]:
            amount = size(sum(each.bytes for each in rest))
            names = listed([each.path for each in rest])
            blocks.append(
                Text(f"{amount} in {counted(len(rest), 'smaller holder')}: {names}", "muted")
            )
        for part in (each for each in parts if each.device == device):
            heading = f"{size(part.bytes)}  no Python object: {part.description}"
            origin = cell_name(part.origin, part.before_tracking)
            blocks += [Text(f"{heading}  {origin}"), Text(f"`{part.fix}`", indented=True)]
    return Document(blocks)


def _in_full(holder: Holder) -> Iterator[Block]:
    origin = cell_name(holder.origin, holder.before_tracking)
    yield Text(f"{size(holder.bytes)}  `{holder.path}`: {_what(holder)}  {origin}")
    if holder.fix:
        frees = "frees an unknown amount" if holder.frees is None else f"frees {size(holder.frees)}"
        *first, last = holder.fix.splitlines()
        yield Table(("code", "text"), [*((line, "") for line in first), (last, frees)])
    yield Text(holder.advice, "muted", indented=True)


def reclaimed(result: "Reclaimed") -> Document:
    verb = _VERBS[result.command][result.dry_run]
    did = [Text(f"{verb} {listed(result.dropped, 8)}.")] if result.dropped else []
    card = f"the card {'would get' if result.dry_run else 'got'} back {size(result.freed)}."
    if result.freed is None:
        outcome = "How much that frees cannot be told here."
    elif result.allocated_freed:
        freed = "Would free" if result.dry_run else "Freed"
        outcome = f"{freed} {size(result.allocated_freed)} of tensors; {card}"
    else:
        outcome = f"From PyTorch's cache, {card}" if result.freed else "That frees no GPU memory."
    blocks: list[Block] = [*did, Text(outcome, "strong")]
    if result.still_held_by:
        names = listed([f"`{each.path}` ({size(each.bytes)})" for each in result.still_held_by])
        blocks.append(Text(f"Still held by {names}: `%gpumem why` has the fix."))
    if (result.allocated_freed or 0) - (result.freed or 0) > 32 * MIB:
        blocks.append(Text("The rest stays as cache, in segments that live tensors pin.", "muted"))
    if result.ends_debug:
        blocks.append(Text("Without the traceback, `%debug` has nothing to open.", "muted"))
    return Document(blocks)
