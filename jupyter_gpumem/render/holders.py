"""Holders: in full for `why`, and a line each for warnings."""

from collections.abc import Iterator, Sequence

from ..results.diagnoses import Alert
from ..results.fixes import Command, Fix, Wording
from ..results.holders import Holder, Holders, Unexplained
from ..units import MIB, counted, listed, size
from .document import Block, Document, Table, Text, cell_name

_MOST_HOLDERS = 12


def holder_table(holders: Sequence[Holder | Unexplained], wording: Wording) -> Table:
    rows = []
    for each in holders:
        origin = cell_name(each.origin, each.before_tracking)
        if isinstance(each, Unexplained):
            rows.append((size(each.bytes), each.description, origin, each.fix))
        else:
            fix = each._fix if each._fix and each._fix.is_one_line else Fix((Command("why"),))
            what = f"{each.path}: {_what(each, quote='')}"
            rows.append((_size(each), what, origin, wording.code(fix)))
    return Table(("number", "text", "text", "code"), rows)


def alert(warning: Alert, wording: Wording) -> Document:
    blocks: list[Block] = [Text(warning.headline, "strong")]
    if warning.holders:
        blocks.append(holder_table(warning.holders, wording))
    blocks += [Text(note, indented=True) for note in warning.notes]
    return Document(blocks, is_warning=True)


def why(result: Holders, wording: Wording) -> Document:
    if result._name and not result.holders:
        return Document([Text(f"`{result._name}` holds no GPU memory.")])
    parts = () if result._name else result.unexplained_parts
    devices = {each.device for each in result.holders} | {each.device for each in parts}
    if not devices:
        rest = f"{wording.mention('')} shows the rest."
        return Document([Text(f"PyTorch has no GPU memory allocated. {rest}")])
    blocks: list[Block] = []
    for device in sorted(devices):
        holders = [each for each in result.holders if each.device == device]
        unexplained = [each for each in parts if each.device == device]
        total = sum(each.bytes for each in holders) + sum(each.bytes for each in unexplained)
        heading = f"under `{result._name}`" if result._name else "allocated"
        blocks.append(Text(f"GPU {device}: {size(total)} {heading}", "strong"))
        blocks += _largest_in_full(holders, least=min(MIB, total // 100))
        for part in unexplained:
            origin = cell_name(part.origin, part.before_tracking)
            blocks.append(
                Text(f"{size(part.bytes)}  no Python object: {part.description}  {origin}")
            )
            blocks.append(Text(f"`{part.fix}`", indented=True))
    return Document(blocks)


def _largest_in_full(holders: list[Holder], least: int) -> Iterator[Block]:
    large = [each for each in holders[:_MOST_HOLDERS] if each.bytes >= least] or holders[:1]
    for holder in large:
        origin = cell_name(holder.origin, holder.before_tracking)
        yield Text(f"{_size(holder)}  `{holder.path}`: {_what(holder, quote='`')}  {origin}")
        if holder.fix:
            frees = "an unknown amount" if holder.frees is None else size(holder.frees)
            *first, last = holder.fix.split("\n")
            yield Table(
                ("code", "text"), [*((line, "") for line in first), (last, f"frees {frees}")]
            )
        yield Text(holder.advice, "muted", indented=True)
    if rest := holders[len(large) :]:
        amount, names = size(sum(each.bytes for each in rest)), listed([h.path for h in rest])
        yield Text(f"{amount} in {counted(len(rest), 'smaller holder')}: {names}", "muted")


def _size(holder: Holder) -> str:
    return f"at least {size(holder.bytes)}" if holder._at_least else size(holder.bytes)


def _what(holder: Holder, quote: str) -> str:
    what = holder.description
    if holder.deleted:
        what += f", from the deleted {quote}{holder.deleted}{quote}"
    if holder.shared_with:
        what += f"; shared with {listed(holder.shared_with)}"
    return what
