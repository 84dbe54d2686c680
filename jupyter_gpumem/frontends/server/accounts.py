"""The cards' accounts, as one kernel sees them.

NVML and the kernel's state are read up to a second apart, and figures from two moments do not add
up. So an account is always from one moment: the server's, or the kernel's own.
"""

from typing import Any

from ...machine.account import Use, balance
from ...machine.nvml import Reading
from ...results import as_json
from ...results.accounts import DeviceAccount
from .kernels import KernelInfo, is_recent


def accounts(
    reading: Reading, kernel: KernelInfo | None, own_pid: int | None
) -> list[dict[str, Any]]:
    """`is_split` is false where all of the kernel's memory stands as `overhead`."""
    state = kernel.state if kernel else None
    if kernel is None or state is None:
        return [_entry(each, is_split=False) for each in balance(reading, [], own_pid)]
    uses = [Use(**use) for use in state["uses"]]
    measured = {each["uuid"]: each for each in state["accounts"]}
    whole = balance(reading, [use._replace(allocated=0, reserved=0) for use in uses], own_pid)
    return [
        _choose(now, unsplit, measured.get(now.uuid), kernel.busy, is_recent(state))
        for now, unsplit in zip(balance(reading, uses, own_pid), whole, strict=True)
    ]


def _choose(
    now: DeviceAccount,
    unsplit: DeviceAccount,
    kernels_own: dict[str, Any] | None,
    is_busy: bool,
    is_fresh: bool,
) -> dict[str, Any]:
    """`now` joins the server's reading with the kernel's counters, which holds if neither moved."""
    has_own_entry = unsplit.overhead is not None
    adds_up = now.free == unsplit.free and (now.overhead is not None) == has_own_entry
    if adds_up and has_own_entry and kernels_own and now.overhead == kernels_own["overhead"]:
        return _entry(now)
    if kernels_own and is_fresh and (is_busy or has_own_entry or not adds_up):
        return _entry(now) | kernels_own
    if adds_up and not (is_busy and has_own_entry):  # an idle kernel's context may have grown
        return _entry(now)
    return _entry(unsplit, is_split=False)


def _entry(account: DeviceAccount, is_split: bool = True) -> dict[str, Any]:
    return {**as_json(account), "is_split": is_split}
