"""Build the reply that the sidebar shows: the GPUs, their processes, and the current kernel."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from ...machine.account import Use, balance
from ...machine.driver_users import DriverUsers
from ...machine.nvml import Reading
from ...results import as_json
from ...results.accounts import DeviceAccount, Resident
from .. import state_file
from ..state_file import SidebarState
from .gpu_watch import GpuWatch
from .kernels import Kernel, Kernels

_NO_SIZES = "The GPU driver does not report memory by process on this machine"
_NOT_LISTED = "The GPU driver does not list this kernel's pid, which is usual in a container"


class _ShownAccount(NamedTuple):
    account: DeviceAccount
    is_split: bool  # If this is false, all of the kernel's memory is counted as `overhead`.


def overview(gpus: GpuWatch, kernels: Kernels, current: Kernel | None) -> dict[str, Any]:
    residents = gpus.residents.processes
    own_entries = []
    if current:
        own_entries = kernels.entries_of(current, residents)
    own_pid = own_entries[0].pid if own_entries else None
    accounts = _accounts(gpus.reading, current, own_pid)

    # The accounts may be from the kernel's moment, and then its size everywhere else must be too.
    sized = {entry: _sized_as_in(accounts, entry) for entry in own_entries}
    residents = tuple(sized.get(resident, resident) for resident in residents)
    details = None
    if current:
        details = _kernel_details(current, list(sized.values()), gpus)
    return {
        "age": time.monotonic() - gpus.reading_time,
        "problem": gpus.reading.problem,
        "notes": gpus.residents.notes,
        "cards": _gpu_entries(gpus, accounts, current, own_entries),
        "processes": [_process_entry(resident, kernels) for resident in residents],
        "kernels": [_kernel_summary(kernel) for kernel in kernels.by_id.values()],
        "kernel": details,
    }


def _sized_as_in(accounts: list[_ShownAccount], own_entry: Resident) -> Resident:
    for account, _ in accounts:
        if account.uuid == own_entry.uuid and account.overhead is not None:
            reserved = (account.allocated or 0) + (account.cached or 0)
            return replace(own_entry, bytes=reserved + account.overhead)
    return own_entry


def _gpu_entries(
    gpus: GpuWatch,
    accounts: list[_ShownAccount],
    kernel: Kernel | None,
    own_entries: list[Resident],
) -> list[dict[str, Any]]:
    # A kernel without the extension cannot say which of a container's entries is its own.
    may_be_among_others = False
    if kernel and not kernel.state and not own_entries:
        may_be_among_others = _is_on_a_gpu_unlisted(kernel, gpus)

    entries = []
    for account, is_split in accounts:
        if may_be_among_others and account.other_processes:
            unattributed = (account.unattributed or 0) + account.other_processes
            account = replace(
                account, unattributed=unattributed, other_processes=None, overhead=None
            )
        timeline = _timeline(gpus, account.uuid)
        entries.append({**as_json(account), "is_split": is_split, "timeline": timeline})
    return entries


def _timeline(gpus: GpuWatch, uuid: str | None) -> list[tuple[float, int]]:
    """List each sample's age in seconds, with the bytes that were in use."""
    now = time.monotonic()
    samples = gpus.timelines.get(uuid or "", ())
    return [(round(now - sample.time, 1), sample.used) for sample in samples]


def _accounts(reading: Reading, kernel: Kernel | None, own_pid: int | None) -> list[_ShownAccount]:
    """Make each GPU's account from this kernel's point of view."""
    if kernel is None or kernel.state is None:
        accounts = balance(reading, [], own_pid)
        return [_ShownAccount(account, is_split=False) for account in accounts]

    uses = []
    without_counters = []
    for published_use in kernel.state.uses:
        use = Use(**msgspec.structs.asdict(published_use))
        uses.append(use)
        without_counters.append(use._replace(allocated=0, reserved=0))
    joined_accounts = balance(reading, uses, own_pid)
    unsplit_accounts = balance(reading, without_counters, own_pid)
    published = {account.uuid: account for account in kernel.state.accounts}
    shown = []
    for joined, unsplit in zip(joined_accounts, unsplit_accounts, strict=True):
        shown.append(_choose_account(kernel, joined, unsplit, published.get(joined.uuid)))
    return shown


def _choose_account(
    kernel: Kernel,
    joined: DeviceAccount,
    unsplit: DeviceAccount,
    published: state_file.Account | None,
) -> _ShownAccount:
    """Choose the most detailed account whose figures all hold for one moment.

    The server reads NVML up to a second apart from the kernel's counters, and figures from two
    moments need not add up. `joined` combines the two, and is right only if nothing has changed in
    between. The kernel read all of `published` at once. `unsplit` comes from NVML alone.
    """
    is_listed = unsplit.overhead is not None
    joined_has_overhead = joined.overhead is not None
    adds_up = joined.free == unsplit.free and joined_has_overhead == is_listed

    if published:
        # The overhead is NVML's figure less the counters, so a change in between would show in it.
        if adds_up and is_listed and joined.overhead == published.overhead:
            return _ShownAccount(joined, is_split=True)
        joined_is_doubtful = kernel.is_busy or is_listed or not adds_up
        # The other processes' rows are from the server's reading, and must hold for this one too.
        others_are_unchanged = not is_listed or published.other_processes == unsplit.other_processes
        if joined_is_doubtful and kernel.has_recent_state and others_are_unchanged:
            figures = msgspec.structs.asdict(published)
            return _ShownAccount(replace(joined, **figures), is_split=True)

    # In an idle kernel a new overhead is real, since a CUDA context can grow. In a busy kernel it
    # may be tensors that the counters do not show yet.
    may_hide_new_tensors = kernel.is_busy and is_listed
    if adds_up and not may_hide_new_tensors:
        return _ShownAccount(joined, is_split=True)
    return _ShownAccount(unsplit, is_split=False)


def _process_entry(resident: Resident, kernels: Kernels) -> dict[str, Any]:
    entry: dict[str, Any] = as_json(resident)
    starter = kernels.starter_of(resident)
    entry["started_by_kernel"] = starter.id if starter else None
    entry["kernel"] = None
    owner = kernels.owner_of(resident)
    if owner:
        entry.update(kind="kernel", notebook=owner.path, kernel=_kernel_summary(owner))
    return entry


def _kernel_summary(kernel: Kernel) -> dict[str, Any]:
    reserved = 0
    parked = 0
    spilled = 0
    if kernel.state:
        reserved = sum(use.reserved or 0 for use in kernel.state.uses)
        parked = kernel.state.parked
        spilled = kernel.state.spilled
    return {
        "id": kernel.id,
        "path": kernel.path,
        "process": kernel.launched_pid,
        "status": kernel.status,
        "busy": kernel.is_busy,
        "in_a_cell": kernel.is_in_a_cell,
        "closed": kernel.closed,
        "idle_seconds": kernel.idle_seconds,
        "reserved": reserved,
        "parked": parked,
        "spilled": spilled,
    }


def _kernel_details(kernel: Kernel, own_entries: list[Resident], gpus: GpuWatch) -> dict[str, Any]:
    details = _kernel_summary(kernel)
    state = kernel.state or SidebarState()
    for key in SidebarState.__struct_fields__:
        details[key] = getattr(state, key)
    details["pid"] = kernel.state.pid if kernel.state else None
    details["is_newer"] = kernel.state is not None and kernel.state.version > state_file.VERSION

    why_unknown = _why_size_is_unknown(kernel, own_entries, gpus)
    details["why_unknown"] = why_unknown
    details["bytes"] = None
    if why_unknown is None:
        details["bytes"] = sum(entry.bytes or 0 for entry in own_entries)
    return details


def _why_size_is_unknown(kernel: Kernel, own_entries: list[Resident], gpus: GpuWatch) -> str | None:
    """Return None if the kernel's GPU memory is known, even if it is 0."""
    if any(entry.bytes is None for entry in own_entries):
        return _NO_SIZES
    if own_entries:
        return None
    if gpus.residents.notes:
        return gpus.residents.notes[0]
    if _is_on_a_gpu_unlisted(kernel, gpus):
        return _NOT_LISTED
    return None


def _is_on_a_gpu_unlisted(kernel: Kernel, gpus: GpuWatch) -> bool:
    """Judge whether a kernel that is missing from NVML's list may use a GPU all the same."""
    if gpus.residents.notes:  # The list could not be read, so nothing is missing from it.
        return False
    if kernel.state and any(use.has_context or use.reserved for use in kernel.state.uses):
        return True
    if kernel.pid is None or _identifies_every_process(gpus) or not _is_any_gpu_in_use(gpus):
        return False
    # The answer is None where it cannot be seen which processes have the driver open.
    return DriverUsers().includes(kernel.pid) is not False


def _identifies_every_process(gpus: GpuWatch) -> bool:
    residents = gpus.residents.processes
    if not residents:  # Some containers get an empty list, whatever is running.
        return False
    return all(resident.local_pid is not None or resident.kept_by for resident in residents)


def _is_any_gpu_in_use(gpus: GpuWatch) -> bool:
    for gpu in gpus.reading.cards:
        used = (gpu.total or 0) - (gpu.free or 0)
        if used > (gpu.driver or 0):
            return True
    return False
