"""A machine with GPUs, and the kernels and other processes that a test starts on it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from .card import REAL, card
from .kernel import Kernel

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
MIB, GIB = 2**20, 2**30

HOLD_MEMORY = """
import sys, time, torch
held = torch.empty({mib} * 2**20, dtype=torch.uint8, device="cuda:{card}")
{then}
print("ready", flush=True)
time.sleep(200)
"""
LIST_PROCESSES = """
import json, pynvml as n
n.nvmlInit()
cards = map(n.nvmlDeviceGetHandleByIndex, range(n.nvmlDeviceGetCount()))
listed = (p for card in cards for p in n.nvmlDeviceGetComputeRunningProcesses(card))
print(json.dumps([(p.pid, p.usedGpuMemory) for p in listed]))
"""
READ_MEMORY = """
import json, sys, pynvml as n
n.nvmlInit()
memory = n.nvmlDeviceGetMemoryInfo(n.nvmlDeviceGetHandleByIndex(int(sys.argv[1])), n.nvmlMemory_v2)
print(json.dumps({part: getattr(memory, part) for part in ("total", "free", "reserved")}))
"""


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Machine:
    """All that it starts shares its cards, and is ended with it."""

    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        (self.folder / "cards").mkdir()
        self.prefix = [] if REAL else [str(TESTS / "simgpu" / "simgpu")]
        self.env = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SIMGPU_DIR": str(self.folder / "cards"),
            "IPYTHONDIR": str(self.folder / "ipython"),
            "JUPYTER_RUNTIME_DIR": str(self.folder / "runtime"),
            "JUPYTER_CONFIG_DIR": str(self.folder / "config"),
            "JUPYTER_DATA_DIR": str(self.folder / "data"),
            "JUPYTER_GPUMEM_DIR": str(self.folder / "kept"),
            "JUPYTER_GPUMEM_DEBUG": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # or each kernel would compile the package anew
            "PYDEVD_DISABLE_FILE_VALIDATION": "1",
            **{name: str(value) for name, value in settings.items()},
        }
        self._kernels, self._processes = [], []

    def environment(self, settings):
        merged = {**self.env, **{name: str(value) for name, value in settings.items()}}
        if REAL:  # tests cannot set up a real card, nor a simulator that stands in for one
            merged = os.environ | {k: v for k, v in merged.items() if not k.startswith("SIMGPU")}
        return merged

    def kernel(
        self, load=True, torch=True, hurried=False, launcher="ipykernel_launcher", **settings
    ):
        kernel = Kernel(self.prefix, self.environment(settings), self.folder, launcher)
        self._kernels.append(kernel)
        kernel.prepare(load, torch, hurried)
        return kernel

    def run(self, *command, input=None, **settings):
        return subprocess.run(
            [*self.prefix, *map(str, command)],
            env=self.environment(settings),
            cwd=self.folder,
            input=input,
            capture_output=True,
            text=True,
            check=False,
        )

    def gpumem(self, *words, **settings):
        return self.run(sys.executable, "-m", "jupyter_gpumem", *words, **settings)

    def start(self, *command, new_session=False, stdout=subprocess.PIPE, **settings):
        process = subprocess.Popen(
            [*self.prefix, *map(str, command)],
            env=self.environment(settings),
            cwd=self.folder,
            stdout=stdout,
            stderr=subprocess.STDOUT if stdout != subprocess.PIPE else None,
            text=True,
            start_new_session=new_session,
        )
        self.adopt(process.pid)
        return process

    def neighbour(self, mib, card=0, then="", arguments=(), **settings):
        """Another process that holds memory."""
        code = HOLD_MEMORY.format(mib=mib, card=card, then=then)
        process = self.start(sys.executable, "-c", code, *arguments, **settings)
        assert process.stdout.readline() == "ready\n"
        return process

    def orphan(self, mib, new_session=True, **options):
        """The pid of a dead process, and that of the fork that keeps its memory."""
        fork = "import os\nif not os.fork(): time.sleep(200)"
        parent = self.neighbour(mib, then=fork, new_session=new_session, **options)
        (child,) = psutil.Process(parent.pid).children()
        self.adopt(child.pid)
        parent.kill()
        parent.wait()
        return parent.pid, child.pid

    def adopt(self, pid):
        self._processes.append(psutil.Process(pid))

    def on_cards(self):
        """The bytes of each of the tests' processes, from NVML itself and not the package."""
        listed = json.loads(self.run(sys.executable, "-c", LIST_PROCESSES).stdout)
        return {pid: n for pid, n in listed if pid not in card().strangers}

    def nvml(self, card=0):
        """The card's `total`, `free` and `reserved`, from NVML itself."""
        return json.loads(self.run(sys.executable, "-c", READ_MEMORY, card).stdout)

    def close(self):
        while self._kernels:
            self._kernels.pop().close()
        for process in self._processes:
            if process.is_running():
                for each in [*process.children(recursive=True), process]:
                    each.kill() if each.is_running() else None
