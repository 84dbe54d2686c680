"""The cards' accounts, as one kernel sees them.

NVML and the kernel's state are read up to a second apart, and figures from two moments do not add
up. So an account is always from one moment: the server's, or the kernel's own.
"""

from typing import Any

from ...results import as_json
from ...results.accounts import DeviceAccount
from ...system.nvml import Reading
from ...tracking.account import Use, balance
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
    found = []
    for now, unsplit in zip(balance(reading, uses, own_pid), whole, strict=True):
        then = measured.get(now.uuid)
        adds_up = now.overhead is not None and (now.free is None) == (unsplit.free is None)
        agrees = now.overhead == then["overhead"] if then else not kernel.busy
        if unsplit.overhead is None or (adds_up and agrees):
            found.append(_entry(now))
        elif then and is_recent(state):
            found.append(_entry(now) | then)
        elif adds_up and not kernel.busy:  # the context has grown, or another library has
            found.append(_entry(now))
        else:
            found.append(_entry(unsplit, is_split=False))
    return found


def _entry(account: DeviceAccount, is_split: bool = True) -> dict[str, Any]:
    return {**as_json(account), "is_split": is_split}
