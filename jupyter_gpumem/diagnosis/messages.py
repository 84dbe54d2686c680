"""The reports of `explain` and `fix`. An out-of-memory error's sentences are in `oom/messages`."""

import difflib
import os
from collections.abc import Iterator, Sequence

from ..display.document import Block, Code, Document, Table, Text, cell_name
from ..holders.messages import holder_table
from ..peak import tables
from ..results.diagnoses import Brief, Edit, Explanation, Fixed, Remedy
from ..results.fixes import Fix, Wording
from ..units import counted, listed, size

_MOST_ADVICE_IN_BRIEF = 5
_MOST_REMEDIES_IN_BRIEF = 2
_MOST_HOLDERS = 8
_MOST_CHANGED_LINES = 4
_CAUSES = {
    "tensors": "live tensors",
    "fragmentation": "fragmentation",
    "outside_pytorch": "memory held outside PyTorch",
    "limit": "a limit on this process",
}

TRIED_AGAIN = "This try failed sooner, because the first one's traceback was still holding memory."
PARK_FOR_THE_COMMAND = (
    "Park this kernel's tensors in CPU RAM. They come back when a cell uses them."
)
MOVE_BACK = "Move them back to the GPU."
NOTHING_HAS_FAILED = "Nothing has failed with a GPU error, so there is nothing to fix."
HAS_RUN_SINCE = "The cell has run since the error, so there is nothing to fix."
WOULD_MEASURE = "It would measure the largest batch that fits."
PASTE_THIS = "A widget cannot add a cell, so copy this into a new one:"
NO_BATCH_FITS = "Not even a batch of 1 fits. Use smaller inputs, or a smaller model."
ONLY_ONE_FITS = "Only a batch of 1 fits."


def brief(result: Brief, wording: Wording) -> Document:
    diagnosis = result.explanation
    most = _MOST_ADVICE_IN_BRIEF
    if diagnosis.remedies:
        # Spilling cures nothing, so it must not push a cure out of sight.
        most = _MOST_REMEDIES_IN_BRIEF + diagnosis.remedies[0]._spills
    blocks = _diagnosis(diagnosis, most, wording)
    if len(diagnosis.remedies or diagnosis.advice) > most:
        blocks.append(Text(f"{wording.mention('explain')} has more.", "muted"))
    return Document(blocks, is_warning=True)


def explanation(result: Explanation, wording: Wording) -> Document:
    blocks = [*_location(result), *_diagnosis(result, len(result.advice), wording)]
    if result.also and not result._account:
        causes = listed([_CAUSES[cause] for cause in result.also])
        blocks.append(Text(f"Also contributing: {causes}."))
    if result.holders:
        blocks.append(Text("What held the memory, just after the failure:"))
        blocks.append(holder_table(result.holders[:_MOST_HOLDERS], None))
    if result.facts:
        rows = []
        for name, number in result.facts.items():
            rows.append((name, str(number) if name == "device" else size(number)))
        blocks.append(Table(("text", "number"), rows, ("The message states", "")))
    if result.other_families:
        blocks.append(Text(f"Also in the text: {listed(result.other_families, 8)}.", "muted"))
    return Document(blocks, is_warning=result.family is not None)


def fixed(result: Fixed, _: Wording) -> Document:
    blocks: list[Block] = []
    if result.dry_run:
        blocks.append(Text("This is a dry run.", "muted"))
    if result.ran:
        blocks += [Text("This has been run:"), Code(result.ran)]
    blocks += map(Text, result._notes)
    blocks += _diffs(result.edits)
    blocks += _next_step(result)
    return Document(blocks)


def command_ran_beside(held: int) -> str:
    return f"Out of GPU memory: the command ran beside this kernel, which holds {size(held)}."


def moved_to_the_cpu(command: str, names: Sequence[str]) -> str:
    what = listed([f"`{name}`" for name in names]) or "some of them"
    return f"One operation got tensors on different devices: {command} moved {what} to the CPU."


def run_first(steps: Fix, wording: Wording) -> str:
    return f"Run {wording.in_a_sentence(steps)}, and then the cell again."


def visible_gpus(count: int, variable: str, value: str | None) -> str:
    if value is None:
        return f"This process sees {counted(count, 'GPU')}, and {variable} is not set."
    return f"This process sees {counted(count, 'GPU')}, and {variable} is {value!r}."


def free_now(free_by_gpu: Sequence[tuple[str, int]]) -> str:
    amounts = [f"{size(free)} on {label}" for label, free in free_by_gpu]
    return f"Free now: {listed(amounts, 4)}."


def other_notebooks(users: Sequence[tuple[str, int]]) -> str:
    amounts = listed([f"{name} ({size(amount)})" for name, amount in users], 4)
    return f"Your other notebooks have GPU memory: {amounts}. Park or release one to make room."


def no_remedy(wording: Wording) -> str:
    return f"The last error has no remedy that can be run. See {wording.mention('explain')}."


def no_such_remedy(number: object, count: int) -> str:
    remedies = counted(count, "remedy", "remedies")
    return f"There is no remedy {number!r}. The diagnosis has {remedies}."


def has_changed(name: str) -> str:
    return (
        f"Nothing was done, because `{name}` has changed since the error. Run the cell again for a "
        "new diagnosis."
    )


def would_run(steps: Fix, wording: Wording) -> str:
    return f"It would run {wording.in_a_sentence(steps)}."


def way_back(wording: Wording) -> str:
    return f"{wording.mention('resume')} brings back what has moved to CPU RAM."


def fits_now(length: int) -> str:
    return f"The batch of {length:,} fits now."


def largest_batch(largest: int, chosen: int) -> str:
    return f"The largest batch that fits is {largest:,}. With {chosen:,}, there is room to spare."


def estimated_batch(chosen: int) -> str:
    return f"The step could not be measured, so {chosen:,} is an estimate."


def keep_the_effective_batch(length: int, factor: int, setting: str | None) -> str:
    how = f"accumulate gradients over {factor} batches"
    if setting:
        how = f"make `{setting}` {factor} times what it is"
    return f"To keep the effective batch of {length:,}, {how}."


def _location(result: Explanation) -> Iterator[Block]:
    if result._position is not None:
        where = f"cell {result._position} of the notebook"
        if result.cell is not None:
            where += f", {cell_name(result.cell)}"
        yield Text(f"The error is in {where}.")
    elif result.cell is not None:
        yield Text(f"The last GPU error was in {cell_name(result.cell)}.", "muted")


def _diagnosis(result: Explanation, most: int, wording: Wording) -> list[Block]:
    blocks: list[Block] = [Text(result.summary, "strong")]
    if result.remedies:
        blocks += map(Text, result._findings)
        if result.at_failure and result.at_failure.lines:
            blocks.append(Text(tables.in_a_sentence(result.at_failure, result.cell)))
        for number, remedy in enumerate(result.remedies[:most], start=1):
            blocks += _remedy(remedy, number, wording)
    else:
        for advice in result.advice[:most]:
            blocks.append(Text(f"- {advice}", indented=True))
    if result._account:
        blocks.append(Text("On the GPU when it failed", "muted", spaced=True))
        rows = [(size(amount), label.replace("`", "")) for amount, label in result._account]
        blocks.append(Table(("number", "text"), rows))
    return blocks


def _remedy(remedy: Remedy, number: int, wording: Wording) -> Iterator[Block]:
    if number == 1:
        heading = "Fix"
        command = wording.mention("fix")
    else:
        heading = "Or"
        command = wording.mention("fix", number)
    yield Text(f"{heading}: {remedy.text}", "plain", spaced=True)
    yield from _diffs(remedy.edits)
    if remedy.code:
        yield Code(remedy.code)
    if wording.unit != "cell":  # A script cannot run `fix`.
        return
    if not remedy._is_advice:
        yield Text(f"{command} {remedy._outcome}", indented=True)
    elif number == 1:
        yield Text(f"Before you try again: {command} {remedy._outcome}", indented=True)


def _next_step(result: Fixed) -> Iterator[Block]:
    names = listed([cell_name(cell.count) or "the cell" for cell in result.cells], 99)
    if not result.cells:
        yield Text(f"The rest is a change that only you can make. {result.remedy.text}", "strong")
    elif result.dry_run and result._is_new:
        yield Text(f"You would then run a new cell, in place of {names}.")
    elif result.dry_run:
        yield Text(f"You would then run {names}.")
    elif result._is_new:
        yield Text(f"Run the new cell below, in place of {names}.", "strong")
        edited = []
        for edit in result.edits:
            if edit.cell is not None:
                edited.append(cell_name(edit.cell))
        if edited:
            originals = listed(list(dict.fromkeys(edited)))
            yield Text(f"To keep the change, make it in {originals} too.", "muted")
    else:
        yield Text(f"Now run {names} again.", "strong")


def _diffs(edits: Sequence[Edit]) -> Iterator[Block]:
    for edit in edits:
        yield Text(f"{place_of(edit)}:", "muted", indented=True)
        yield Code("\n".join(diff(edit)), is_a_diff=True)


def place_of(edit: Edit) -> str:
    source = cell_name(edit.cell) or "The cell"
    if edit.file:
        source = os.path.basename(edit.file)
    return f"{source}, line {edit.line}"


def diff(edit: Edit) -> list[str]:
    old = edit.old.split("\n")
    new = edit.new.split("\n")
    without_header = list(difflib.unified_diff(old, new, lineterm="", n=len(old)))[3:]
    lines = []
    by_sign: dict[str, list[str]] = {"-": [], "+": [], " ": []}
    for line in without_header:
        lines.append(f"{line[0]} {line[1:]}")
        by_sign[line[0]].append(lines[-1])
    if len(by_sign["-"]) > _MOST_CHANGED_LINES:  # A long statement has been indented.
        return [by_sign["-"][0], "-     …", *by_sign["+"][:2], "+         …"]
    return lines
