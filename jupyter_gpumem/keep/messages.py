"""What `release` ends and keeps, what `restore` brought back, and the files that wait."""

import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..display.document import Block, Code, Document, Text
from ..results.actions import Release, Restored, Skipped, Waiting, WaitingFile
from ..results.fixes import Command, Fix, Wording
from ..units import counted, duration, listed, size

_MOST_NAMES = 30
_LONGEST_COMMAND = 60


def release(result: Release, wording: Wording) -> Document:
    verb = "Would end" if result.dry_run else "Ending"
    amount = "all of its GPU memory" if result.bytes is None else size(result.bytes)
    children = ""
    blocks: list[Block] = []
    if result.descendants:
        children = f" and {counted(len(result.descendants), 'descendant')}"
        blocks.append(Text(f"Descendants: {listed([*map(str, result.descendants)], _MOST_NAMES)}."))
    headline = Text(f"{verb} process {result.pid}{children}, to release {amount}.", "strong")
    blocks += _detached(result)
    restore = None
    if result.kept:
        blocks += _kept(result, wording)
        restore = Command("restore", (Path(result.kept),) if result._is_out_of_sight else ())
    else:
        blocks += _all_lost(result, wording)
    blocks.append(Text(wording.after_a_release(restore)))
    blocks += _also_waiting(result.waiting, wording)
    return Document([headline, *blocks])


def _detached(result: Release) -> Iterator[Text]:
    going_on, at_risk = [], []
    for job in result.detached:
        label = f"{job.pid} (`{textwrap.shorten(job.command, _LONGEST_COMMAND)}`)"
        if job.in_kernels_group:
            at_risk.append(label)
        else:
            going_on.append(label)
    if going_on:
        yield Text(f"These detached processes go on: {listed(going_on, _MOST_NAMES)}.")
    if at_risk:
        yield Text(
            f"These background processes are left running: {listed(at_risk, _MOST_NAMES)}. Jupyter "
            "itself ends them when it restarts the kernel, because they were not started with "
            "`setsid`."
        )


def _all_lost(result: Release, wording: Wording) -> Iterator[Text]:
    yield Text(f"Variables lost: {listed(result.variables, _MOST_NAMES) or 'none'}.")
    if result.variables:
        keep = wording.mention("release", "--keep")
        writes = "writes" if result.dry_run else "would have written"
        yield Text(f"{keep} {writes} them to disk first.")


def _kept(result: Release, wording: Wording) -> Iterator[Text]:
    count, amount = counted(len(result._kept_names), "variable"), size(result._kept_bytes)
    if result.dry_run:
        yield Text(f"Would keep {count} (about {amount}) in `{result.kept}`")
    else:
        yield Text(f"Kept {count} ({amount}) in `{result.kept}`")
    yield from _by_reason("Would lose" if result.dry_run else "Lost", result.lost)
    if result.dry_run and result.needs_force:
        force = wording.mention("release", "--keep", "--force")
        yield Text(f"That would lose data, so the release would stop. {force} goes on.")
    if result._with_graphs:
        names = listed(result._with_graphs, _MOST_NAMES)
        yield Text(f"Values are kept, but not their autograd graphs: {names}.")
    yield from _not_kept(result._not_kept)
    if result.dry_run:
        yield Text("A real keep also loads the file as a check, and may find more losses.", "muted")
    yield Text(
        "The file holds the values of your variables, and of the environment variables that you "
        "changed, secrets included. Only you can read it.",
        "muted",
    )


def _not_kept(names: Sequence[str]) -> Iterator[Text]:
    if names:
        shown = listed([f"`{name}`" for name in names], _MOST_NAMES)
        yield Text(f"These settings are not kept. They must be made again: {shown}.")


def restored(result: Restored, wording: Wording) -> Document:
    verb, skip = ("Would restore", "Would skip") if result.dry_run else ("Restored", "Skipped")
    names = f": {listed(result.restored, _MOST_NAMES)}" if result.restored else ""
    blocks: list[Block] = [
        Text(f"{verb} {counted(len(result.restored), 'variable')}{names}.", "strong")
    ]
    blocks += _by_reason(skip, result.skipped)
    if result._needs_replace:
        path = () if result._is_the_newest else (Path(result.path),)
        blocks.append(Text("To overwrite those that exist with the kept ones, run:"))
        blocks.append(_code(wording, "--replace", *path))
    blocks += [Text(note) for note in result._notes]
    blocks += _not_kept(result._not_kept)
    file = f"`{result.path}` ({size(result._bytes)})"
    if result.skipped:
        blocks.append(Text(f"The file stays, so you can restore again: {file}", "muted"))
    else:
        blocks.append(Text(f"From {file}", "muted"))
    return Document([*blocks, *_also_waiting(result.waiting, wording)])


def waiting(result: Waiting, wording: Wording) -> Document:
    """The list of all files, or the notice of one notebook's."""
    files = result.files
    if not files:
        return Document([Text("No kept variables are waiting.")])
    is_a_notice = result._newest is not None
    whose = "for this notebook" if is_a_notice else "to be restored"
    blocks: list[Block] = [Text(f"Kept variables are waiting {whose}.", "strong")]
    for file in files:
        blocks.append(_entry(file, names_its_notebook=not is_a_notice))
        if file.path == result._newest:
            blocks += [_code(wording), Text(f"From `{file.path}`", "muted", indented=True)]
        else:
            blocks.append(_code(wording, Path(file.path)))
    blocks.append(_disk(files))
    if result._others_bytes:
        amount, listing = size(result._others_bytes), wording.mention("restore", "--list")
        blocks.append(
            Text(f"Other notebooks' files take {amount} more. {listing} shows all.", "muted")
        )
    return Document(blocks)


def _also_waiting(files: Sequence[WaitingFile], wording: Wording) -> Iterator[Block]:
    if not files:
        return
    yield Text("This notebook has other kept variables, which have not been restored.", "strong")
    for file in files:
        yield _entry(file, names_its_notebook=False)
        yield _code(wording, Path(file.path))
    yield _disk(files)


def _entry(file: WaitingFile, names_its_notebook: bool) -> Text:
    age = duration(max(1, time.time() - file.time))
    source = f" by `{file.notebook}`" if names_its_notebook and file.notebook else ""
    names = listed(file.variables, 6) or "no variable that can be read"
    return Text(f"Kept {age} ago{source}, {size(file.bytes)}: {names}.")


def _disk(files: Sequence[WaitingFile]) -> Text:
    total = size(sum(file.bytes for file in files))
    if len(files) == 1:
        use = (
            f"The file takes {total} of disk until it is restored. If you do not need it, delete it"
        )
    else:
        use = f"The files take {total} of disk until they are restored. To remove one, delete it"
    return Text(f"{use}, as with `!rm PATH`.", "muted")


def _code(wording: Wording, *arguments: str | Path) -> Code:
    return Code(wording.code(Fix((Command("restore", arguments),))))


def _by_reason(verb: str, variables: Sequence[Skipped]) -> Iterator[Text]:
    names: dict[str, list[str]] = {}
    for variable in variables:
        names.setdefault(variable.reason, []).append(f"`{variable.name}`")
    for reason, some in names.items():
        yield Text(f"{verb} {listed(some, len(some))}: {reason.rstrip('.')}.")
