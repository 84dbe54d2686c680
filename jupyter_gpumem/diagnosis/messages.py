"""The diagnosis of an error, and of the set-up."""

import difflib
import os
from collections.abc import Iterator, Sequence

from ..display.document import Block, Code, Document, Table, Text, cell_name
from ..holders.messages import holder_table
from ..peak import tables
from ..results.diagnoses import Brief, Edit, Explanation, Fixed
from ..results.fixes import Wording
from ..units import listed, size

_MOST_ADVICE_IN_BRIEF, _MOST_REMEDIES_IN_BRIEF = 5, 2
_MOST_HOLDERS, _MOST_CHANGED_LINES = 8, 4
_CAUSES = {
    "tensors": "live tensors",
    "fragmentation": "fragmentation",
    "outside_pytorch": "memory held outside PyTorch",
    "limit": "a limit on this process",
}


def brief(result: Brief, wording: Wording) -> Document:
    found = result.explanation
    most = _MOST_REMEDIES_IN_BRIEF if found.remedies else _MOST_ADVICE_IN_BRIEF
    blocks = [Text(found.summary, "strong"), *_advice(found, most, wording), *_account(found)]
    if len(found.remedies or found.advice) > most:
        blocks.append(Text(f"{wording.mention('explain')} has more.", "muted"))
    return Document(blocks, is_warning=True)


def explanation(result: Explanation, wording: Wording) -> Document:
    blocks: list[Block] = [Text(result.summary, "strong")]
    blocks += [*_advice(result, len(result.advice), wording), *_account(result)]
    if result._position is not None:
        count = "" if result.cell is None else f", {cell_name(result.cell)}"
        blocks.insert(0, Text(f"The error is in cell {result._position} of the notebook{count}."))
    elif result.cell is not None:
        blocks.insert(0, Text(f"The last GPU error was in {cell_name(result.cell)}.", "muted"))
    if result.also and not result._account:
        blocks.append(
            Text(f"Also contributing: {listed([_CAUSES[each] for each in result.also])}.")
        )
    if result.holders:
        blocks.append(Text("What held the memory, just after the failure:"))
        blocks.append(holder_table(result.holders[:_MOST_HOLDERS], None))
    if result.facts:
        rows = [(name, str(n) if name == "device" else size(n)) for name, n in result.facts.items()]
        blocks.append(Table(("text", "number"), rows, ("The message states", "")))
    if result.other_families:
        blocks.append(Text(f"Also in the text: {listed(result.other_families, 8)}.", "muted"))
    return Document(blocks, is_warning=result.family is not None)


def fixed(result: Fixed, _: Wording) -> Document:
    blocks: list[Block] = [Text("This is a dry run.", "muted")] if result.dry_run else []
    if result.ran:
        blocks += [Text("This has been run:"), Code(result.ran)]
    blocks += [Text(note) for note in result._notes]
    blocks += _diffs(result.edits)
    names = listed([cell_name(cell.count) or "the cell" for cell in result.cells], 99)
    changed = [cell_name(edit.cell) for edit in result.edits if edit.cell is not None]
    if not result.cells:
        blocks.append(
            Text(f"The rest is a change that only you can make. {result.remedy.text}", "strong")
        )
    elif result.dry_run:
        blocks.append(Text(f"You would then run {names}."))
    elif result._is_new:
        blocks.append(Text(f"Run the new cell below, in place of {names}.", "strong"))
        if originals := listed(list(dict.fromkeys(changed))):
            blocks.append(Text(f"To keep the change, make it in {originals} too.", "muted"))
    else:
        blocks.append(Text(f"Now run {names} again.", "strong"))
    return Document(blocks)


def _advice(result: Explanation, most: int, wording: Wording) -> Iterator[Block]:
    if not result.remedies:
        yield from (Text(f"- {each}", indented=True) for each in result.advice[:most])
        return
    yield from (Text(each) for each in result._findings)
    if result.at_failure and result.at_failure.lines:
        yield Text(tables.in_a_sentence(result.at_failure, result.cell))
    for number, remedy in enumerate(result.remedies[:most], start=1):
        yield Text(f"{'Fix' if number == 1 else 'Or'}: {remedy.text}", "plain", spaced=True)
        yield from _diffs(remedy.edits)
        command = wording.mention("fix", *([number] if number > 1 else []))
        if remedy.code:
            yield Code(remedy.code)
        if wording.unit == "cell" and not remedy._is_advice:
            yield Text(f"{command} {remedy._outcome}", indented=True)
        elif wording.unit == "cell" and number == 1:
            yield Text(f"Before you try again: {command} {remedy._outcome}", indented=True)


def _account(result: Explanation) -> Iterator[Block]:
    if result._account:
        yield Text("On the GPU when it failed", "muted", spaced=True)
        rows = [(size(amount), label.replace("`", "")) for amount, label in result._account]
        yield Table(("number", "text"), rows)


def _diffs(edits: Sequence[Edit]) -> Iterator[Block]:
    for edit in edits:
        where = os.path.basename(edit.file) if edit.file else cell_name(edit.cell) or "The cell"
        old, new = edit.old.split("\n"), edit.new.split("\n")
        lines = list(difflib.unified_diff(old, new, lineterm="", n=len(old)))[3:]
        shown = [f"{line[0]} {line[1:]}" for line in lines]
        removed = [line for line in shown if line[0] == "-"]
        if len(removed) > _MOST_CHANGED_LINES:  # A long statement has been indented.
            added = [line for line in shown if line[0] == "+"]
            shown = [removed[0], "-     …", *added[:2], "+         …"]
        yield Text(f"{where}, line {edit.line}:", "muted", indented=True)
        yield Code("\n".join(shown))
