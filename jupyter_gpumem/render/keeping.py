"""What `release` ends and keeps, and what `restore` brought back."""

import textwrap
from collections.abc import Iterator, Sequence

from ..results.actions import Release, Restored, Skipped
from ..results.fixes import Wording
from ..units import counted, listed, size
from .document import Document, Text

_MOST_NAMES = 30
_LONGEST_COMMAND = 60


def release(result: Release, wording: Wording) -> Document:
    verb = "Would end" if result.dry_run else "Ending"
    amount = "all of its GPU memory" if result.bytes is None else size(result.bytes)
    children, named = "", []
    if result.descendants:
        children = f" and {counted(len(result.descendants), 'descendant')}"
        named = [Text(f"Descendants: {listed([*map(str, result.descendants)], _MOST_NAMES)}.")]
    headline = Text(f"{verb} process {result.pid}{children}, to release {amount}.", "strong")
    variables = _kept(result) if result.kept else _all_lost(result, wording)
    next_step = Text(wording.after_a_release(bool(result.kept)))
    return Document([headline, *named, *_detached(result), *variables, next_step])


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
        yield Text(
            f"{keep} {'writes' if result.dry_run else 'would have written'} them to disk first."
        )


def _kept(result: Release) -> Iterator[Text]:
    verb, about = ("Would keep", "about ") if result.dry_run else ("Kept", "")
    count = counted(len(result._kept_names), "variable")
    yield Text(f"{verb} {count} ({about}{size(result._kept_bytes)}) in `{result.kept}`")
    if result._with_graphs:
        names = listed(result._with_graphs, _MOST_NAMES)
        yield Text(f"Values are kept, but not their autograd graphs: {names}.")
    yield from _by_reason("Would lose" if result.dry_run else "Lost", result.lost)


def restored(result: Restored, _: Wording) -> Document:
    verb, skip = ("Would restore", "Would skip") if result.dry_run else ("Restored", "Skipped")
    names = f": {listed(result.restored, _MOST_NAMES)}" if result.restored else ""
    blocks = [Text(f"{verb} {counted(len(result.restored), 'variable')}{names}.", "strong")]
    blocks += _by_reason(skip, result.skipped)
    blocks += [Text(note) for note in result._notes]
    file = f"`{result.path}` ({size(result._bytes)})"
    source = (
        f"The file stays, so you can restore again: {file}" if result.skipped else f"From {file}"
    )
    return Document([*blocks, Text(source, "muted")])


def _by_reason(verb: str, variables: Sequence[Skipped]) -> Iterator[Text]:
    names: dict[str, list[str]] = {}
    for each in variables:
        names.setdefault(each.reason, []).append(f"`{each.name}`")
    for reason, some in names.items():
        yield Text(f"{verb} {listed(some, len(some))}: {reason.rstrip('.')}.")
