"""The reports and errors of the commands that free, move and bring back GPU memory."""

from collections.abc import Sequence
from pathlib import Path

from ..display.document import Document, Text
from ..errors import first_line
from ..machine import folders
from ..machine.host_memory import Room
from ..pytorch import allocator, guards
from ..pytorch.card_names import card_name
from ..results.accounts import Resident
from ..results.actions import NO_OBJECT, SPILLED_TENSORS, Left, Parked, Reclaimed, Resumed
from ..results.fixes import Wording
from ..units import MIB, counted, duration, listed, size

LEAST_SHORTAGE = 2 * MIB  # PyTorch asks the driver for no less than this.

_MOST_NAMES = 8
_CACHE_WORTH_MENTIONING = 32 * MIB
_PAST_TENSE = {
    "bring": "Brought",
    "compact": "Compacted",
    "delete": "Deleted",
    "detach": "Detached",
    "drop": "Dropped",
    "free": "Freed",
    "leave": "Left",
    "move": "Moved",
    "park": "Parked",
}


# The report of `clean`, `free`, `detach`, `offload` and `compact`


def reclaimed(result: Reclaimed, wording: Wording) -> Document:
    return Document(
        [
            *_what_changed(result),
            *_what_was_left(result.left, result.dry_run),
            Text(_memory_freed(result), "strong"),
            *_cpu_ram_freed(result),
            *_next_steps(result, wording),
            *_caveats(result),
        ]
    )


def _what_changed(result: Reclaimed) -> list[Text]:
    lines = []
    if result._variables:
        lines.append(Text(_action(result)))
    if result._other_values:
        lines.append(Text(_other_values(result._other_values, result.dry_run)))
    if result._aliases:
        lines.append(Text(f"This also changes tensors in {_all_as_code(result._aliases)}."))
    if result._hidden:
        references = listed(result._hidden, _MOST_NAMES)
        lines.append(Text(f"{_did('drop', result.dry_run)} {references}."))
    return lines


def _action(result: Reclaimed) -> str:
    names = _all_as_code(result._variables)
    if result.command == "offload":
        return f"{_did('move', result.dry_run)} {names} to the CPU."
    if result.command == "free":
        return f"{_did('delete', result.dry_run)} {names}."
    return f"{_did(result.command, result.dry_run)} {names}."


def _other_values(paths: Sequence[str], dry_run: bool) -> str:
    # The search for these values stops early, so their number is not known.
    shown = _as_code(paths[:_MOST_NAMES])
    if len(paths) > _MOST_NAMES:
        shown.append("more")
    names = listed(shown, len(shown))
    if dry_run:
        return f"That would also delete {names}."
    return f"That also deleted {names}."


def _memory_freed(result: Reclaimed) -> str:
    tensor_bytes = result.allocated_freed or 0
    if result.freed is None and tensor_bytes:
        return f"Would free {size(tensor_bytes)} of tensors, and perhaps a private memory pool."
    if result.freed is None:
        return "The amount of memory that this frees is not known."
    # The figure can be negative, because a new block may be rounded up more than the old one.
    if tensor_bytes > 0:
        tensors = f"{_did('free', result.dry_run)} {size(tensor_bytes)} of tensors."
        return f"{tensors} {_given_back(result.freed, result.dry_run)}."
    if result.command == "offload" and result._parked_freed:
        return "The tensors were parked, so they used no GPU memory."
    if result._spilled_freed:
        return "The tensors were spilled, so they used no GPU memory."
    if result.freed:
        return f"{_given_back(result.freed, result.dry_run)} from PyTorch's cache."
    return "That frees no GPU memory."


def _cpu_ram_freed(result: Reclaimed) -> list[Text]:
    lines = []
    if result._pinned_freed >= MIB:
        lines.append(Text(f"Freed {size(result._pinned_freed)} of pinned RAM."))
    if result._parked_freed and result.command != "offload":
        lines.append(Text(f"Freed {size(result._parked_freed)} of parked tensors."))
    if result._spilled_freed and result.command != "offload":
        lines.append(Text(f"Freed {size(result._spilled_freed)} of spilled tensors."))
    return lines


def _next_steps(result: Reclaimed, wording: Wording) -> list[Text]:
    lines = []
    if result._names_for_a_retry:
        retry = wording.mention("offload", *result._names_for_a_retry)
        lines.append(Text(f"To move all the variables that share those elements, run {retry}."))
    elif result._stays_parked:
        keep = wording.mention("release", "--keep")
        lines.append(
            Text(
                "What was left stays parked until the GPU has room. "
                f"If it never does, {keep} can still save it to disk."
            )
        )
    if result.still_held_by:
        holders = []
        for holder in result.still_held_by:
            holders.append(f"`{holder.path}` ({size(holder.bytes)})")
        why = wording.mention("why")
        lines.append(
            Text(f"Memory is still held by {listed(holders)}. Run {why} to see how to free it.")
        )
    if result.command == "offload" and result._variables:
        resume = wording.mention("resume", *result._variables)
        lines.append(Text(f"To move it back to the GPU, run {resume}.", "muted"))
    return lines


def _caveats(result: Reclaimed) -> list[Text]:
    caveats = list(result._notes)
    cached = (result.allocated_freed or 0) - (result.freed or 0)
    if cached > _CACHE_WORTH_MENTIONING:
        caveats.append(
            "The rest stays in PyTorch's cache, because live tensors share its segments."
        )
    if result.ends_debug:
        caveats.append("`%debug` cannot open the last error once its traceback is dropped.")
    return [Text(caveat, "muted") for caveat in caveats]


# What will no longer work after an offload

OPTIMIZER_OFFLOADED = "The optimizer cannot step until its state is back on the GPU."
MODEL_SPLIT = "The model is now on two devices, so it cannot run until all of it is on one."
DEVICE_REMEMBERED = "A library still expects the model on the GPU, and may send its inputs there."
VIEW_COPIED = "A view becomes a separate copy on the CPU, so it no longer follows its base tensor."


def optimizer_left_behind(state_bytes: int, variables: Sequence[str]) -> str:
    where = ""
    if variables:
        where = f", in {listed(_as_code(variables))}"
    return (
        f"{size(state_bytes)} of an optimizer's tensors stays on the GPU{where}. "
        "The optimizer cannot step until you offload it too, or bring the weights back."
    )


# The reports of `park` and `resume`


def parked(result: Parked, wording: Wording) -> Document:
    lines = [Text(_parked_headline(result), "strong"), *_what_was_left(result.left, result.dry_run)]
    if result._threads:
        lines.append(
            Text(
                "A thread gets an error if it uses a parked tensor. "
                f"This may affect {listed(result._threads)}."
            )
        )
    if result.bytes or result._earlier:
        lines.append(Text(_after_parking(wording), "muted"))
    return Document(lines)


def _parked_headline(result: Parked) -> str:
    if result.bytes:
        place = "CPU RAM"
        if result.on_disk:
            place = f"a private file in {result.on_disk}"
        headline = f"{_did('park', result.dry_run)} {size(result.bytes)} of tensors in {place}."
    elif result._earlier:
        headline = f"{size(result._earlier)} is parked already, and there is nothing more to park."
    else:
        headline = "There is nothing to park."
    if result.bytes or result.freed:
        headline += f" {_given_back(result.freed, result.dry_run)}."
    return headline


def _after_parking(wording: Wording) -> str:
    way_back = wording.mention("resume")
    if wording.unit == "cell":
        way_back += " or any cell that uses them"
    keep = wording.mention("release", "--keep")
    return (
        f"To bring the tensors back, run {way_back}. "
        f"The CUDA context stays on the GPU. To free that too, run {keep}."
    )


def resumed(result: Resumed, wording: Wording) -> Document:
    lines = []
    if result.bytes or not result.left:
        lines.append(Text(_resumed_headline(result), "strong"))
    lines += _what_was_left(result.left, result.dry_run)
    if result._still_parked:
        lines.append(Text(f"{size(result._still_parked)} stays parked."))
    if result._still_offloaded and result.bytes:
        resume = wording.mention("resume", "NAME")
        amount = size(result._still_offloaded)
        lines.append(Text(f"{amount} stays on the CPU. To bring it back, run {resume}.", "muted"))
    return Document(lines)


def _resumed_headline(result: Resumed) -> str:
    if result.bytes:
        gpus = listed(list(map(card_name, result._cards)), _MOST_NAMES)
        return f"{_did('bring', result.dry_run)} {size(result.bytes)} back to {gpus}."
    if result._still_parked or result._still_offloaded:
        return "Nothing that you named is parked, offloaded or spilled."
    return "Nothing is parked, offloaded or spilled."


# Parked tensors that other code needs


def guard_error(wording: Wording) -> str:
    """Return the error for a use of a parked tensor. `explain` recognises its first words."""
    resume = wording.mention("resume")
    return f"{guards.PARKED}: its data is off the GPU until {resume} brings it back."


def woke(returned: int, still_parked: int, idle_seconds: float | None) -> str:
    history = "This kernel was parked."
    if idle_seconds is not None:
        history = f"This kernel was parked after it had been idle for {duration(idle_seconds)}."
    if not still_parked:
        return f"{history} Its {size(returned)} is back on the GPU."
    return (
        f"{history} {size(returned)} that a library may need is back on the GPU. "
        f"The other {size(still_parked)} stays parked."
    )


def could_not_wake(error: Exception) -> str:
    return f"This kernel's tensors are still parked. {error}"


def cell_refused(has_begun: bool, error: Exception, wording: Wording) -> str:
    return (
        f"{_not_run(has_begun)}: it may use parked tensors, which cannot return to the GPU.\n"
        f"{error}\n"
        "Run the cell again when there is room. Until then:\n"
        f"  {wording.mention('resume', 'NAME')} brings back one variable, if that fits.\n"
        f"  {wording.mention('offload', 'NAME')} lets you use one variable on the CPU."
    )


def cell_interrupted(has_begun: bool) -> str:
    return (
        f"{_not_run(has_begun)}: it was interrupted while parked tensors were returning to the "
        "GPU. Run it again to continue."
    )


def _not_run(has_begun: bool) -> str:
    if has_begun:
        return "The rest of this cell was not run"
    return "This cell was not run"


# Refusals and failures

THREAD_AT_WORK = (
    "Another thread is working on the GPU, and may be using these tensors. Nothing was changed. "
    "Stop that thread, and try again."
)
THREAD_IN_BACKWARD = "Another thread is in a long backward pass. Try again when it has finished."


def needs_a_name(verb: str, wording: Wording) -> str:
    return f"Name at least one variable to {verb}, as in {wording.mention(verb, 'model')}."


def cannot_be_removed(path: str, wording: Wording) -> str:
    return (
        f"`{path}` cannot be taken out of the tuple or other read-only object that holds it. "
        f"Nothing was changed. Free that whole object, or run {wording.mention('offload', path)}."
    )


def cannot_park(reason: str, wording: Wording) -> str:
    keep = wording.mention("release", "--keep")
    return f"Cannot park: {reason}. To free the GPU and keep your variables, run {keep}."


def stopped(verb: str) -> str:
    return f"{verb} was interrupted, and has changed nothing."


def too_late_to_stop(verb: str) -> str:
    return f"{verb} had gone too far to stop, so it was finished first."


def copy_failed(error: BaseException) -> str:
    return f"The copy failed, so nothing was changed: {first_line(error)}"


def parked_by_compact(names: Sequence[str], error: Exception, wording: Wording) -> str:
    return (
        f"{listed(_as_code(names))} could not return to the GPU. {first_line(error)} "
        f"The values are parked and safe. When there is room, run {wording.mention('resume')}."
    )


# Too little room


def too_little_ram(needed: int, room: Room) -> str:
    return (
        f"This needs {size(needed)} of CPU RAM plus 10%, but only {size(room.bytes)} is free "
        f"{room.limit}. Nothing was changed. Free some CPU RAM, and try again."
    )


def nowhere_to_park(needed: int, room: Room, disks: dict[Path, int], wording: Wording) -> str:
    places = [f"{size(room.bytes)} of CPU RAM is free {room.limit}"]
    for folder, free in disks.items():
        places.append(f"{size(free)} in {folder}")
    keep = wording.mention("release", "--keep")
    return (
        f"Parking needs {size(needed)} plus 10%, but only {listed(places)}. Nothing was changed. "
        f"Set {folders.FOLDER} to a folder with more space. Then park again, or run {keep}, "
        "which saves your variables to disk and needs little RAM."
    )


def too_little_gpu_memory(card: int, needed: int, room: int) -> str:
    missing = max(needed - room, LEAST_SHORTAGE)
    return (
        f"{card_name(card)} has room for {size(room)} of the {size(needed)} that is needed, "
        f"so {size(missing)} is missing."
    )


def users_of_a_gpu(own_bytes: int, processes: Sequence[Resident]) -> str:
    users = []
    if own_bytes >= LEAST_SHORTAGE:
        users.append(f"this kernel's other tensors use {size(own_bytes)}")
    for process in processes:
        users.append(f"{_process_name(process)} uses {size(process.bytes)}")
    if not users:
        return "The driver lists no other process on that GPU."
    return f"On that GPU, {listed(users, 4)}."


def _process_name(process: Resident) -> str:
    details = [process.name]
    if process.notebook:
        details = [Path(process.notebook).name]
    if not process.mine:
        details.append(process.user)
    if process.kind == "orphan":
        details.append("ended, but its child processes keep the memory")
    known = ", ".join(filter(None, details))
    if not known:
        return f"process {process.pid}"
    return f"process {process.pid} ({known})"


def no_room_to_compact(shortage: Exception) -> str:
    return f"{shortage} Nothing was changed. Free some GPU memory, and try again."


def no_room_to_resume(shortage: Exception, wording: Wording) -> str:
    resume = wording.mention("resume", "NAME")
    return f"{shortage} Nothing was changed. To bring back only one variable, run {resume}."


# Phrases that several reports use


def _what_was_left(left: Sequence[Left], dry_run: bool) -> list[Text]:
    verb = _did("leave", dry_run)
    lines = []
    for place in left[:_MOST_NAMES]:
        owner = f"of `{place.path}`"
        if place.path == NO_OBJECT:
            owner = "that no variable holds"
        elif place.path == SPILLED_TENSORS:
            owner = f"of {SPILLED_TENSORS}"
        lines.append(Text(f"{verb} {size(place.bytes)} {owner} unchanged: {place.reason}."))
    rest = left[_MOST_NAMES:]
    if rest:
        amount = size(sum(place.bytes for place in rest))
        places = counted(len(rest), "more place")
        lines.append(Text(f"{verb} {amount} unchanged in {places}. Add `--json` to list them."))
    return lines


def _given_back(freed: int, dry_run: bool) -> str:
    receiver = "The GPU"
    # On Windows, the driver puts what does not fit on the GPU into CPU RAM.
    if freed > sum(device.total for device in allocator.devices()):
        receiver = "The GPU, and the CPU RAM that it had spilled into,"
    if dry_run:
        return f"{receiver} would get back {size(freed)}"
    return f"{receiver} got back {size(freed)}"


def _did(verb: str, dry_run: bool) -> str:
    if dry_run:
        return f"Would {verb}"
    return _PAST_TENSE[verb]


def _as_code(names: Sequence[str]) -> list[str]:
    return [f"`{name}`" for name in names]


def _all_as_code(names: Sequence[str]) -> str:
    return listed(_as_code(names), len(names))
