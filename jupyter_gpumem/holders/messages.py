"""Holders: in full for `why`, and a line each for warnings."""

from collections.abc import Iterator, Sequence

from ..display.document import Block, Document, Table, Text, cell_name
from ..pytorch.card_names import card_name
from ..results.fixes import Command, Fix, Wording
from ..results.holders import Holder, Holders, Unexplained, Unreleasable
from ..units import MIB, counted, listed, size

_MOST_HOLDERS = 12


def holder_table(holders: Sequence[Holder | Unexplained], wording: Wording | None) -> Table:
    """With no wording, the fixes are left out."""
    rows, has_several_cards = [], len({each.device for each in holders}) > 1
    for each in holders:
        origin = cell_name(each.origin, each.before_tracking)
        if has_several_cards:
            origin = f"{card_name(each.device)}  {origin}".strip()
        if isinstance(each, Unexplained):
            caution = " (the fix ends the kernel)" if each._ends_the_kernel else ""
            rows.append((size(each.bytes), each.description + caution, origin, each.fix))
        else:
            fix = each._fix if each._fix and each._fix.is_one_line else Fix((Command("why"),))
            what = f"{each.path}: {describe(each, quote='')}"
            rows.append((_size(each), what, origin, wording.code(fix) if wording else ""))
    return Table(("number", "text", "text", "code"), rows)


def why(result: Holders, wording: Wording) -> Document:
    return Document([*_on_the_cards(result, wording), *_parked(result, wording)])


def _parked(result: Holders, wording: Wording) -> Iterator[Block]:
    for device in sorted({each.device for each in result.parked}):
        here = [each for each in result.parked if each.device == device]
        total, resume = size(sum(each.bytes for each in here)), wording.mention("resume")
        yield Text(f"Parked off {card_name(device)}, until {resume}: {total}", "strong")
        rows = [(size(each.bytes), each.path, each.description) for each in here[:_MOST_HOLDERS]]
        yield Table(("number", "code", "text"), rows)
        if rest := here[_MOST_HOLDERS:]:
            amount = size(sum(each.bytes for each in rest))
            yield Text(f"{amount} in {counted(len(rest), 'smaller holder')}", "muted")


def _on_the_cards(result: Holders, wording: Wording) -> list[Block]:
    if result._name and not result.holders:
        return [Text(f"`{result._name}` holds no GPU memory.")]
    parts = () if result._name else result.unexplained_parts
    entries: list[Holder | Unexplained | Unreleasable] = [
        *result.holders,
        *parts,
        *result.unreleasable,
    ]
    if not entries:
        rest = f"{wording.mention('')} shows the rest."
        return [Text(f"PyTorch has no GPU memory allocated. {rest}")]
    blocks: list[Block] = []
    for device in sorted({each.device for each in entries}):
        holders = [each for each in result.holders if each.device == device]
        unexplained = [each for each in parts if each.device == device]
        stuck = [each for each in result.unreleasable if each.device == device]
        total = sum(each.bytes for each in holders) + sum(each.bytes for each in unexplained)
        heading = f"under `{result._name}`" if result._name else "allocated"
        if stuck:
            heading += f", and {size(sum(each.bytes for each in stuck))} unused but not releasable"
        blocks.append(Text(f"{card_name(device)}: {size(total)} {heading}", "strong"))
        blocks += _largest_in_full(holders, least=min(MIB, total // 100))
        for part in unexplained:
            origin = cell_name(part.origin, part.before_tracking)
            blocks.append(
                Text(f"{size(part.bytes)}  no Python object: {part.description}  {origin}")
            )
            blocks += _fix(part.fix, "", part.advice)
        for each in stuck:
            blocks.append(Text(f"{size(each.bytes)}  unused, {each.description}"))
            blocks += _fix(each.fix, "", each.advice)
    return blocks


def _largest_in_full(holders: list[Holder], least: int) -> Iterator[Block]:
    large = [each for each in holders[:_MOST_HOLDERS] if each.bytes >= least] or holders[:1]
    for holder in large:
        origin = cell_name(holder.origin, holder.before_tracking)
        yield Text(f"{_size(holder)}  `{holder.path}`: {describe(holder, quote='`')}  {origin}")
        rows = [(size(each.bytes), each.path, each.description) for each in holder.contents]
        if rows and [each.path for each in holder.contents] != [holder.path]:
            yield Table(("number", "code", "text"), rows)
        frees = "an unknown amount" if holder.frees is None else size(holder.frees)
        yield from _fix(holder.fix, f"frees {frees}", holder.advice)
    if rest := holders[len(large) :]:
        amount, names = size(sum(each.bytes for each in rest)), listed([h.path for h in rest])
        yield Text(f"{amount} in {counted(len(rest), 'smaller holder')}: {names}", "muted")


def _fix(code: str | None, outcome: str, advice: str) -> Iterator[Block]:
    if code:
        *first, last = code.split("\n")
        yield Table(("code", "text"), [*((line, "") for line in first), (last, outcome)])
    if advice:
        yield Text(advice, "muted", indented=True)


def _size(holder: Holder) -> str:
    return f"at least {size(holder.bytes)}" if holder._at_least else size(holder.bytes)


def describe(holder: Holder, quote: str) -> str:
    what = holder.description
    if holder.deleted:
        what += f", from the deleted {quote}{holder.deleted}{quote}"
    if holder.shared_with:
        what += f"; shared with {listed(holder.shared_with)}"
    return what
