"""Everything else that has a target: loading, idling, faults, the terminal and the server."""

import compileall
import queue
import sys
import time
from collections.abc import Callable
from statistics import median

from support.lab import Lab
from support.machine import MIB, ROOT, Machine, eventually, is_alive

from .cells import CHANGING
from .tools import Rows, inside_ms, round_trip_ms, verdict

HOLD_WITHOUT_PYTORCH = """
import ctypes
ctypes.CDLL("libcuda.so.1").cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2**21))
%load_ext jupyter_gpumem
"""
# From a thread, since hooks that fire below a running cell are taken for that cell's own.
MANY_CELLS = """
import psutil
from types import SimpleNamespace as Stub
def play(counts, events=get_ipython().events):
    for count in counts:
        info = Stub(raw_cell=f"mib(1)  # {count}", cell_id=f"{count:036}", store_history=True)
        events.trigger("pre_run_cell", info)
        mib(1)
        result = Stub(info=info, execution_count=count, success=True, error_in_exec=None)
        events.trigger("post_run_cell", result)
def play_in_thread(counts):
    thread = threading.Thread(target=play, args=[counts]); thread.start(); thread.join()
play_in_thread(range(10))
before = psutil.Process().memory_info().rss
"""


def _ms(action: Callable[[], object], times: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        action()
        return (time.perf_counter() - started) * 1000

    return median(once() for _ in range(times))


def _row(label: str, ms: float, base: float, of: str, limit: float) -> list[str]:
    return [label, f"{ms:.1f} ms", f"{ms / base:.2f}× {of}", verdict(ms, limit)]


def _ratio_row(label: str, ms: float, base: float, of: str, limit: float) -> list[str]:
    return [label, f"{ms:.1f} ms", f"{ms / base:.2f}× {of}", verdict(ms / base, limit, "×")]


def run(machine: Machine) -> Rows:
    yield ["Measure", "Result", "Against", "Target"]
    for measure in (_loading, _idling, _hung_nvml, _terminal, _server, _history):
        yield from measure(machine)
        machine.close()


def _loading(machine: Machine) -> Rows:
    compileall.compile_dir(ROOT / "jupyter_gpumem", quiet=1)  # as pip does when it installs
    times = []
    for _ in range(5):
        kernel = machine.kernel(load=False, torch=False)
        kernel.run("import time")
        times.append(
            (
                inside_ms(kernel, "%load_ext jupyter_gpumem"),
                inside_ms(kernel, "%load_ext autoreload"),
            )
        )
    ours, builtin = map(median, zip(*times, strict=True))
    yield _ratio_row("`%load_ext`", ours, builtin, "autoreload's", 2)


def _idling(machine: Machine) -> Rows:
    kernel = machine.kernel(load=False)
    kernel.run("x = mib(100)")
    used = "torch.cuda.mem_get_info()[0]"
    before = kernel.value(used)
    kernel.run("%load_ext jupyter_gpumem")
    kernel.run("%gpumem\n%gpumem why\n%gpumem doctor")
    taken = before - kernel.value(used)
    try:
        message = kernel.client.get_iopub_msg(timeout=5)["msg_type"]
    except queue.Empty:
        message = None
    yield ["GPU memory used by us", f"{taken} B", "", f"none: {'MISSED' if taken else 'met'}"]
    yield [
        "Messages from an idle kernel, in 5 s",
        message or "none",
        "",
        f"none: {'MISSED' if message else 'met'}",
    ]
    base = round_trip_ms(kernel, "pass", 20)

    def release() -> None:
        kernel.send("%gpumem release")
        eventually(lambda: not is_alive(kernel.pid))

    yield _row("`%gpumem release`", _ms(release, 1), base, "a bare cell", 3000)


def _hung_nvml(machine: Machine) -> Rows:
    kernel = machine.kernel(load=False)
    kernel.run("flip = mib(1)\n%load_ext jupyter_gpumem")
    time.sleep(1)
    base = round_trip_ms(kernel, CHANGING, 20)
    kernel.run("os.environ['SIMGPU_NVML_DELAY_MS'] = '100000'")
    worst = max(_ms(lambda: kernel.run(CHANGING), 1) for _ in range(10))
    yield _row("The longest delay from a hung NVML", worst - base, base, "the cell", 50)


def _history(machine: Machine) -> Rows:
    kernel = machine.kernel()
    kernel.run("%gpumem quiet")
    kernel.run(MANY_CELLS)
    for start in range(0, 100_000, 10_000):
        kernel.run(f"play_in_thread(range({start}, {start + 10_000}))")
    held = kernel.value("psutil.Process().memory_info().rss - before") / MIB
    yield [
        "Host memory after 100,000 cells' hooks",
        f"{held:.1f} MiB",
        "",
        verdict(held, 19, " MiB"),
    ]


def _terminal(machine: Machine) -> Rows:
    base = _ms(lambda: machine.run(sys.executable, "-c", "pass"), 7)
    for words in ((), ("processes",)):
        ms = _ms(lambda words=words: machine.gpumem(*words), 7)
        yield _ratio_row(f"`{' '.join(['gpumem', *words])}`", ms, base, "Python's start", 5.6)


def _server(machine: Machine) -> Rows:
    lab = Lab(machine, SIMGPU_MIB=24576)
    kernels = [lab.start_kernel(f"{n}.ipynb") for n in range(20)]
    for kernel in kernels:
        lab.execute(kernel, HOLD_WITHOUT_PYTORCH)
    eventually(lambda: len(lab.state()["processes"]) == 20)
    base = _ms(lambda: lab.request("api/sessions"), 100)
    ms = _ms(lambda: lab.state(kernels[0]), 100)
    yield _row("A reply to the sidebar, 20 kernels", ms, base, "the sessions API", 20)
