"""The card that the tests run on: simulated, or with GPUMEM_REAL_GPU=1 this machine's own."""

import functools
import json
import os
import subprocess
import sys
from typing import NamedTuple

REAL = bool(os.environ.get("GPUMEM_REAL_GPU"))

_PROBE = """
import json, os, pynvml as n, torch
held = torch.empty(1, device="cuda")
n.nvmlInit()
cards = map(n.nvmlDeviceGetHandleByIndex, range(n.nvmlDeviceGetCount()))
sizes = {p.pid: p.usedGpuMemory for c in cards for p in n.nvmlDeviceGetComputeRunningProcesses(c)}
is_listed = bool(sizes.pop(os.getpid(), None))
room = torch.cuda.mem_get_info()[0] >> 20
weight = torch.ones(8, 8, device="cuda", requires_grad=True)
nn = torch.nn.functional; nn.linear(weight, weight, weight[0]).sum().backward()
workspaces = torch.cuda.memory_allocated() >> 20
print(json.dumps([room, torch.cuda.device_count(), is_listed, [*sizes], workspaces]))
"""


class Card(NamedTuple):
    room: int  # MiB free, once a process has its context
    count: int
    lists_pids: bool  # NVML gives our own pids with sizes, which it does not in most containers
    strangers: list  # the pids that were there before the tests
    workspaces: int  # MiB that cuBLAS takes for a forward and a backward pass


_SIMULATED = Card(room=7636, count=8, lists_pids=True, strangers=[], workspaces=17)


@functools.cache
def card():
    if not REAL:
        return _SIMULATED
    return Card(*json.loads(subprocess.check_output([sys.executable, "-c", _PROBE])))


def scaled(n):
    """What is to this card's free memory as `n` is to the simulated card's. Cells have it too."""
    return n * card().room // _SIMULATED.room


SCALED_IN_CELLS = "def scaled(n): return n * {room} // " + str(_SIMULATED.room)


def lacks(mib=0, cards=1, pids=False):
    """Why a test with these needs cannot run here, if it cannot."""
    if card().room < mib:
        return f"needs {mib} MiB free"
    if card().count < cards:
        return f"needs {cards} cards"
    return "needs NVML to list this machine's pids" if pids and not card().lists_pids else None
