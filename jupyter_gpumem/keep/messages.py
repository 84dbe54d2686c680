"""The reports of `release` and `restore`, their notes and refusals, and the waiting files.

The reason for a single variable is worded where it is found, and completes a sentence from here.
"""

import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..display.document import Block, Code, Document, Text
from ..errors import first_line
from ..machine import folders
from ..results.actions import Release, Restored, Skipped, Waiting, WaitingFile
from ..results.fixes import Command, Fix, Wording
from ..units import counted, duration, listed, size

_MOST_NAMES = 30
_MOST_NAMES_OF_A_FILE = 6
_MOST_EXPLAINED_LOSSES = 30
_MOST_OTHER_LOSSES = 300
_LONGEST_COMMAND = 60

_UNCHANGED = "The kernel is still running, with all its variables."
KEEP_WAS_INTERRUPTED = f"The release was interrupted. {_UNCHANGED}"


# `release`


def release(result: Release, wording: Wording) -> Document:
    blocks: list[Block] = [_headline_of_a_release(result)]
    if result.descendants:
        pids = [str(pid) for pid in result.descendants]
        blocks.append(Text(f"Child processes: {listed(pids, _MOST_NAMES)}."))
    blocks += _detached_jobs(result)
    restore = None
    if result.kept is None:
        blocks += _nothing_kept(result, wording)
    else:
        blocks += _kept(result, wording)
        restore = Command("restore", ())
        if result._is_out_of_sight:
            restore = Command("restore", (Path(result.kept),))
    blocks.append(Text(wording.after_a_release(restore)))
    blocks += _also_waiting(result.waiting, wording)
    return Document(blocks)


def _headline_of_a_release(result: Release) -> Text:
    verb = "Would end" if result.dry_run else "Ending"
    processes = f"process {result.pid}"
    if result.descendants:
        children = counted(len(result.descendants), "child process", "child processes")
        processes += f" and {children}"
    amount = "all of its GPU memory"
    if result.bytes is not None:
        amount = f"{size(result.bytes)} of GPU memory"
    return Text(f"{verb} {processes}, to release {amount}.", "strong")


def _detached_jobs(result: Release) -> Iterator[Text]:
    safe = []
    at_risk = []
    for job in result.detached:
        label = f"{job.pid} (`{textwrap.shorten(job.command, _LONGEST_COMMAND)}`)"
        if job.in_kernels_group:
            at_risk.append(label)
        else:
            safe.append(label)
    if safe:
        yield Text(f"These detached processes keep running: {listed(safe, _MOST_NAMES)}.")
    if at_risk:
        yield Text(
            "These background processes keep running only until Jupyter restarts the kernel, "
            f"because they were not started with `setsid`: {listed(at_risk, _MOST_NAMES)}."
        )


def _nothing_kept(result: Release, wording: Wording) -> Iterator[Text]:
    if not result.variables:
        yield Text("There are no variables to lose.")
        return
    names = listed(result.variables, _MOST_NAMES)
    keep = wording.mention("release", "--keep")
    if result.dry_run:
        yield Text(f"Variables that would be lost: {names}.")
        yield Text(f"To save them to disk first, run {keep}.")
    else:
        yield Text(f"Variables lost: {names}.")
        yield Text(f"Next time, {keep} can save them to disk first.")


def _kept(result: Release, wording: Wording) -> Iterator[Text]:
    count = counted(len(result._kept_names), "variable")
    amount = size(result._kept_bytes)
    if result.dry_run:
        yield Text(f"Would keep {count} (about {amount}) in `{result.kept}`")
    else:
        yield Text(f"Kept {count} ({amount}) in `{result.kept}`")
    for reason, names in _names_by_reason(result.lost).items():
        yield Text(_cannot_be_kept(names, reason))
    if result.dry_run and result.needs_force:
        force = wording.mention("release", "--keep", "--force")
        yield Text(f"The release would stop, to protect that data. To go on anyway, run {force}.")
    if result._with_graphs:
        yield Text(f"These are kept without their autograd graphs: {_quoted(result._with_graphs)}.")
    yield from _settings_not_kept(result._not_kept)
    if result.dry_run:
        yield Text(
            "A real release also loads the file as a check, and may find more that cannot be kept.",
            "muted",
        )
    yield Text(
        "The file holds your variables and the environment variables that you changed, including "
        "any secrets. Only you can read it.",
        "muted",
    )


def _cannot_be_kept(names: Sequence[str], reason: str) -> str:
    because = "because" if len(names) == 1 else "each because"
    return f"{_quoted(names, len(names))} cannot be kept, {because} {reason.rstrip('.')}."


def _settings_not_kept(names: Sequence[str]) -> Iterator[Text]:
    if names:
        yield Text(f"These settings are not kept, so set them again: {_quoted(names)}.")


def checking(variable: str | None) -> str:
    if variable is None:
        return "Checking the file: importing your libraries in a second process…"
    return f"Checking the file: loading `{variable}` in a second process…"


def would_lose_data(losses: Sequence[Skipped], wording: Wording) -> str:
    lines = [f"Nothing was released, because data would be lost. {_UNCHANGED}"]
    for loss in losses[:_MOST_EXPLAINED_LOSSES]:
        lines.append(f"  {_cannot_be_kept([loss.name], loss.reason)}")
    others = [loss.name for loss in losses[_MOST_EXPLAINED_LOSSES:]]
    if others:
        lines.append(f"  These cannot be kept either: {_quoted(others, _MOST_OTHER_LOSSES)}.")
    force = wording.mention("release", "--keep", "--force")
    lines.append(f"To keep the rest and release anyway, run {force}.")
    return "\n".join(lines)


def import_would_harm(module: str, verb: str) -> str:
    return f"restoring imports `{module}` again, which would {verb} it. Make a copy of it first"


def must_resume_first(names: Sequence[str], wording: Wording) -> str:
    return (
        f"Nothing was released, because {_quoted(names)} cannot be kept while parked. "
        f"{_UNCHANGED} Run {wording.mention('resume')}, and then release again."
    )


def disk_is_too_small(needed: int, free: int) -> str:
    return f"they need {size(needed)}, and the disk has {size(free)} free"


def could_not_write(error: OSError, folder: Path) -> str:
    return (
        f"Nothing was released, because the variables could not be written to {folder}: "
        f"{_cause(error)}. {_UNCHANGED} To use another folder, set the environment variable "
        f"{folders.FOLDER}."
    )


def could_not_keep(error: Exception) -> str:
    return (
        f"Nothing was released, because the variables could not be kept: {_cause(error)}. "
        f"{_UNCHANGED}"
    )


def _cause(error: BaseException) -> str:
    return first_line(error).rstrip(".")


# `restore`


def restored(result: Restored, wording: Wording) -> Document:
    blocks: list[Block] = [_headline_of_a_restore(result)]
    verb = "Would skip" if result.dry_run else "Skipped"
    for reason, names in _names_by_reason(result.skipped).items():
        blocks.append(Text(f"{verb} {_quoted(names, len(names))}: {reason.rstrip('.')}."))
    if result._needs_replace:
        blocks.append(Text("To overwrite the existing values with the kept ones, run:"))
        if result._is_the_newest:
            blocks.append(_restore_command(wording, "--replace"))
        else:
            blocks.append(_restore_command(wording, "--replace", Path(result.path)))
    blocks += [Text(note) for note in result._notes]
    blocks += _settings_not_kept(result._not_kept)
    file = f"`{result.path}` ({size(result._bytes)})"
    if result.skipped:
        blocks.append(Text(f"The file stays, so you can restore again: {file}", "muted"))
    else:
        blocks.append(Text(f"From {file}", "muted"))
    blocks += _also_waiting(result.waiting, wording)
    return Document(blocks)


def _headline_of_a_restore(result: Restored) -> Text:
    verb = "Would restore" if result.dry_run else "Restored"
    headline = f"{verb} {counted(len(result.restored), 'variable')}"
    if result.restored:
        headline += f": {listed(result.restored, _MOST_NAMES)}"
    return Text(f"{headline}.", "strong")


def nothing_is_kept(is_a_notebook: bool, are_others_waiting: bool, wording: Wording) -> str:
    whose = "notebook" if is_a_notebook else "kernel or folder"
    message = f"No variables of this {whose} are kept in {folders.own()}."
    if are_others_waiting:
        message += f" To see other notebooks' files, run {wording.mention('restore', '--list')}."
    return message


def settings_are_unreadable(error: Exception) -> str:
    return f"The settings and the random number generators were not restored: {error}."


def torch_settings_were_restored(names: Sequence[str]) -> str:
    return f"These PyTorch settings were restored too: {listed(names, 6)}."


def module_values_were_restored(names: Sequence[str]) -> str:
    return f"These values in your modules were restored too: {_quoted(names)}."


def library_value_is_fresh(name: str) -> str:
    return f"`{name}` could not be restored, so it has the library's default value."


def were_not_checked(names: Sequence[str]) -> str:
    return f"Check these values, which could not be checked when they were kept: {_quoted(names)}."


def were_not_kept(names: Sequence[str]) -> str:
    return f"These could not be kept, so create them again: {_quoted(names)}."


def tied_to_skipped_variables(names: Sequence[str]) -> str:
    return (
        "These use the kept tensors of a skipped variable, not the tensors that it has now: "
        f"{_quoted(names)}."
    )


def no_longer_shared(names: Sequence[str], path: Path, wording: Wording) -> str:
    return (
        f"The restored variables have their own copies of what they shared with {_quoted(names)}. "
        f"To make them share again, run {wording.mention('restore', '--replace', path)}."
    )


def mask_was_set(name: str, value: str) -> str:
    return f"Set `{name}={value}`, as it was before."


def environment_was_left_alone(names: Sequence[str]) -> str:
    return (
        "These environment variables were not restored, because you have changed them in this "
        f"kernel: {_quoted(names, 10)}."
    )


def folder_was_entered(kept: str) -> str:
    return f"The working folder is `{kept}` again."


def folder_has_gone(kept: str) -> str:
    return f"The working folder was `{kept}`, which no longer exists."


def folder_was_left_alone(kept: str, present: str) -> str:
    return f"The working folder was `{kept}`. It stays `{present}`, because you have changed it."


def parked_tensors_wait(shortage: str, wording: Wording) -> str:
    return (
        f"{shortage} So the tensors that were parked are in CPU RAM. When there is room, run "
        f"{wording.mention('resume')}."
    )


def no_room_to_restore(shortage: Exception, can_spill: bool) -> str:
    if can_spill:
        return f"{shortage} Under `%%gpuspill`, what does not fit is restored into CPU RAM."
    return str(shortage)


def gpu_is_missing(gpu: int, visible_gpus: int) -> str:
    return f"it was on cuda:{gpu}, and this process sees {counted(visible_gpus, 'GPU')}"


def gpu_cannot_be_used(name: str, error: Exception) -> str:
    return f"{name} cannot be used ({first_line(error)})."


def gpu_was_renumbered(old: int, new: int) -> str:
    return (
        f"The GPU that was `cuda:{old}` is `cuda:{new}` now, and its tensors are back on it. "
        "If your code names that GPU by its number, change the number."
    )


def gpu_is_another(gpu: int) -> str:
    return f"`cuda:{gpu}` is a different GPU now, because the earlier one is not visible."


# The files that wait


def waiting(result: Waiting, wording: Wording) -> Document:
    """Show `restore --list`, or the notice of this notebook's files as the extension loads."""
    if not result.files:
        return Document([Text("No kept variables are waiting.")])
    is_for_one_notebook = result._newest is not None
    purpose = "for this notebook" if is_for_one_notebook else "to be restored"
    blocks: list[Block] = [Text(f"Kept variables are waiting {purpose}.", "strong")]
    for file in result.files:
        blocks.append(_waiting_file(file, names_its_notebook=not is_for_one_notebook))
        if file.path == result._newest:
            blocks.append(_restore_command(wording))
            blocks.append(Text(f"From `{file.path}`", "muted", indented=True))
        else:
            blocks.append(_restore_command(wording, Path(file.path)))
    blocks.append(_disk_use(result.files))
    if result._others_bytes:
        amount = size(result._others_bytes)
        listing = wording.mention("restore", "--list")
        blocks.append(
            Text(f"Other notebooks' files take {amount} more. To see them, run {listing}.", "muted")
        )
    return Document(blocks)


def _also_waiting(files: Sequence[WaitingFile], wording: Wording) -> Iterator[Block]:
    if not files:
        return
    yield Text("This notebook has other kept variables, which have not been restored.", "strong")
    for file in files:
        yield _waiting_file(file, names_its_notebook=False)
        yield _restore_command(wording, Path(file.path))
    yield _disk_use(files)


def _waiting_file(file: WaitingFile, names_its_notebook: bool) -> Text:
    label = f"Kept {duration(max(1, time.time() - file.time))} ago"
    if names_its_notebook and file.notebook:
        label += f" by `{file.notebook}`"
    contents = "no variable can be read"
    if file.variables:
        contents = listed(file.variables, _MOST_NAMES_OF_A_FILE)
    return Text(f"{label} ({size(file.bytes)}): {contents}.")


def _disk_use(files: Sequence[WaitingFile]) -> Text:
    total = size(sum(file.bytes for file in files))
    if len(files) == 1:
        use = f"The file takes {total} of disk until it is restored. If you do not need it"
    else:
        use = f"The files take {total} of disk until they are restored. If you do not need one"
    return Text(f"{use}, delete it with `!rm PATH`.", "muted")


def _restore_command(wording: Wording, *arguments: str | Path) -> Code:
    return Code(wording.code(Fix((Command("restore", arguments),))))


def _names_by_reason(variables: Sequence[Skipped]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for variable in variables:
        names.setdefault(variable.reason, []).append(variable.name)
    return names


def _quoted(names: Sequence[str], most: int = _MOST_NAMES) -> str:
    return listed([f"`{name}`" for name in names], most)
