"""What `%gpumem`, `processes`, `kill`, `pick` and `autoload` say."""

import os
from collections.abc import Iterator, Sequence

from ..display.document import Bar, Block, Document, Part, Style, Table, Text
from ..machine.mask import MASK
from ..results.accounts import Account, DeviceAccount, Resident, Residents, label
from ..results.actions import Autoload, Killed, Picked
from ..results.fixes import Wording
from ..units import counted, listed, size

_LONGEST_COMMAND = 80
_PROCESS_TITLES = ("GPU", "PID", "Memory", "Kind", "User", "What")
_PROCESS_STYLES: tuple[Style, ...] = ("number", "number", "number", "text", "text", "text")


def account(result: Account, wording: Wording) -> Document:
    blocks: list[Block] = []
    for device in result.devices:
        blocks += card(device, wording)
    blocks += _not_shown(result.notes)
    ram = f"{size(result.host_available)} available"
    if result.host_used is not None:
        ram = f"{size(result.host_used)} in this process, {ram}"
    blocks.append(Text(f"CPU RAM: {ram}"))
    return Document(blocks)


def card(device: DeviceAccount, wording: Wording) -> Iterator[Block]:
    yield Text(f"{device.label} · {device.name} · {size(device.total)}", "strong")
    yield Bar([*_parts_of_this_process(device), *_other_parts(device)])
    if device.cached and device.releasable is not None and device.cached > device.releasable:
        yield Text(
            f"{size(device.cached - device.releasable)} of the cache cannot be released, because "
            "live tensors share its segments or a private pool owns it.",
            "muted",
            indented=True,
        )
    if device.parked:
        yield Text(
            f"Another {size(device.parked)} is parked off this GPU. "
            f"Run {wording.mention('resume')} to bring it back.",
            indented=True,
        )
    if device.spilled:
        yield Text(
            f"Another {size(device.spilled)} is spilled into CPU RAM, where it works slowly. "
            f"Run {wording.mention('resume')} to bring back what fits.",
            indented=True,
        )
    for note in device.notes:
        yield Text(f"{note}.", "muted", indented=True)


def _parts_of_this_process(device: DeviceAccount) -> list[Part]:
    if device.allocated == device.cached == device.overhead == 0:
        return []
    releasable = ""
    if device.cached and device.releasable:
        releasable = f"{size(device.releasable)} can be released"
    return [
        Part("allocated", "tensors", device.allocated),
        Part("cached", "PyTorch's cache", device.cached, releasable),
        Part(
            "overhead", "this process's overhead", device.overhead, "the CUDA context and libraries"
        ),
    ]


def _other_parts(device: DeviceAccount) -> Iterator[Part]:
    yield Part("other_processes", "other processes", device.other_processes)
    yield Part("driver", "the driver", device.driver)
    if device.unattributed:
        yield Part("unattributed", "unattributed", device.unattributed, "its owner is unknown")
    yield Part("free", "free", device.free)


def _not_shown(notes: Sequence[str]) -> Iterator[Text]:
    for note in notes:
        yield Text(f"Not shown: {note}.", "muted")


def processes(result: Residents, wording: Wording) -> Document:
    rows = []
    for process in _jobs_after_their_kernels(result.processes):
        numbers = (str(process.nvml_index), str(process.pid), size(process.bytes))
        description = _describe(process, result.processes)
        rows.append((*numbers, process.kind, process.user or "", description))
    blocks: list[Block] = []
    if rows:
        blocks.append(Table(_PROCESS_STYLES, rows, _PROCESS_TITLES))
    blocks += _not_shown(result.notes)
    orphan_pids = [process.pid for process in result.processes if process.kind == "orphan"]
    for pid in dict.fromkeys(orphan_pids):
        kill = wording.mention("kill", pid)
        blocks.append(
            Text(f"Run {kill} to end the children of {pid} and free its memory.", "muted")
        )
    return Document(blocks or [Text("The driver lists no process on any GPU.")])


def _jobs_after_their_kernels(everyone: Sequence[Resident]) -> Iterator[Resident]:
    listed_here = {(process.uuid, process.local_pid) for process in everyone if process.local_pid}
    for process in everyone:
        if (process.uuid, process.started_by) in listed_here:
            continue  # It is listed after its kernel.
        yield process
        for job in everyone:
            if job.started_by and job.started_by == process.local_pid and job.uuid == process.uuid:
                yield job


def _describe(process: Resident, everyone: Sequence[Resident]) -> str:
    if process.kind == "orphan":
        name = os.path.basename(process.notebook or process.name or "")
        return f"ended, but its memory is kept by {_pids(process.kept_by)} ({name})"
    command = (process.command or "")[:_LONGEST_COMMAND]
    description = process.notebook or command or process.name or process.note or ""
    if process._is_the_desktops and description != process.note:
        return f"{description} ({process.note})"
    if process.started_by is None:
        return description
    return f"↳ {description}, started by {_name_of_kernel(process.started_by, everyone)}"


def _name_of_kernel(pid: int, everyone: Sequence[Resident]) -> str:
    for process in everyone:
        if process.local_pid == pid and process.notebook:
            return process.notebook
    return f"the kernel {pid}"


def _pids(pids: Sequence[int], most: int = 3) -> str:
    return listed(list(map(str, pids)), most)


def killed(result: Killed, _: Wording) -> Document:
    ended = f"{_pids(result.ended, 8)} ({result.name})"
    if result.dry_run:
        sentence = f"Would end {ended}, which holds {size(result.freed)}."
    elif result.freed is None:
        sentence = f"Ended {ended}. The driver does not say how much memory that freed."
    elif result.freed == 0:
        sentence = f"Ended {ended}, but the driver still lists its memory."
    else:
        sentence = f"Ended {ended}. The GPU got back {size(result.freed)}."
    return Document([Text(sentence)])


def is_this_process(pid: int, wording: Wording) -> str:
    release = wording.mention("release").strip("`")
    return f"Process {pid} is the one that you are in. To end it, use {release}."


def is_not_listed(pid: int, reasons: Sequence[str]) -> str:
    sentence = f"The driver does not list process {pid} as holding GPU memory"
    if reasons:
        return f"{sentence}: {reasons[0]}."
    return f"{sentence}, so it was not ended."


def may_be_elsewhere(pid: int) -> str:
    return (
        f"Process {pid} cannot be identified from here. It may be running outside this container. "
        "End it from where it runs."
    )


def is_someone_elses(process: Resident) -> str:
    return (
        f"Process {process.pid} belongs to {process.user or 'another user'}, not to you. "
        "Ask them to end it."
    )


def draws_on_the_screen(process: Resident) -> str:
    return (
        f"Process {process.pid} ({process.name}) draws on the screen. Ending it could log you out "
        "or lose the work in a window, so close it from the desktop."
    )


def was_replaced(pid: int) -> str:
    return (
        f"Process {pid} has ended or been replaced since it was listed. List the processes again."
    )


def is_protected(pid: int) -> str:
    return f"Process {pid} was not ended, because it is a Jupyter server or a parent of this one."


def did_not_end(pid: int) -> str:
    return f"Process {pid} is stuck in the driver and did not end."


def picked(result: Picked, _: Wording) -> Document:
    if not result.applied:
        return Document([Text(result.value)])  # A shell reads this.
    rows = []
    for index, gpu in enumerate(result.devices):
        rows.append((f"cuda:{index}", label(gpu.nvml_index), gpu.name, f"{size(gpu.free)} free"))
    table = Table(("code", "text", "text", "number"), rows)
    return Document([Text(f"This process now has `{MASK}={result.value}`."), table])


PICK_AT_LEAST_ONE = "The number of GPUs must be at least 1."
TOO_LATE_TO_PICK = (
    "It is too late to pick, because CUDA has already chosen its GPUs in this process. "
    "Restart the kernel, and pick before any CUDA call, even torch.cuda.is_available()."
)
ONLY_ONE_MIG_INSTANCE = "These GPUs are MIG instances, and a process can use only one. Pick 1."


def cannot_compare(problem: str) -> str:
    return f"The GPUs cannot be compared: {problem}."


def too_few_gpus(wanted: int, available: int, problem: str | None, users_mask: str | None) -> str:
    sentence = f"You asked for {counted(wanted, 'GPU')}, with {available} to choose from"
    if problem:
        return f"{sentence}: {problem}."
    if users_mask is not None:
        return f"{sentence}, because {MASK} is {users_mask!r}."
    return f"{sentence}."


def ambiguous_mask(users_mask: str) -> str:
    return (
        f"It is not clear which GPUs {MASK}={users_mask!r} allows, because CUDA and nvidia-smi may "
        "number them differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or unset the variable."
    )


def autoload(result: Autoload, _: Wording) -> Document:
    if result.enabled:
        sentence = "Autoload is on. New kernels in this environment will load the extension."
    else:
        sentence = "Autoload is off."
    return Document([Text(sentence)])
