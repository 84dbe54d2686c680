"""How each tool is turned on and off, and the ways of measuring that the benchmarks share."""

import contextlib
import time
from collections.abc import Iterator
from statistics import median

from support.kernel import Kernel

Rows = Iterator[list[str]]

OURS = "jupyter-gpumem"
TOOLS = {
    "control": ("pass", "pass"),  # no tool against no tool: the noise
    OURS: ("%load_ext jupyter_gpumem", "%unload_ext jupyter_gpumem"),
    "ipyexperiments": (
        "from ipyexperiments import IPyExperimentsPytorch\n"
        "experiment = IPyExperimentsPytorch(exp_enable=False)",
        "experiment.cl.stop(); del experiment",
    ),
    "pytorch_memlab": ("%load_ext pytorch_memlab", "pass"),  # it does nothing until it is called
    "stormlog": (
        "from stormlog.tracker import MemoryTracker\n"
        "tracker = MemoryTracker(); tracker.start_tracking()",
        "tracker.stop_tracking()",
    ),
}


@contextlib.contextmanager
def using(kernel: Kernel, tool: str) -> Iterator[None]:
    start, stop = TOOLS[tool]
    kernel.run(start)
    time.sleep(0.3)
    yield
    kernel.run(stop)


def fill_heap(kernel: Kernel, objects: int, tensors: int) -> None:
    """Half dicts and half lists, all tracked by the collector, under one variable."""
    kernel.run(f"""
        gc.disable()
        records = [{{"id": i, "tags": [i]}} for i in range({objects // 2})]
        tensors = [torch.empty(100, device="cuda") for _ in range({tensors})]
        gc.enable(); gc.collect();
    """)


def round_trip_ms(kernel: Kernel, cell: str, times: int, pause: float = 0) -> float:
    """The median, as a front end sees it. Slow cells are run fewer times."""
    found: list[float] = []
    while len(found) < times and (len(found) < 2 or sum(found) < 2):
        time.sleep(pause)
        started = time.perf_counter()
        kernel.run(cell)
        found.append(time.perf_counter() - started)
    return median(found) * 1000


def inside_ms(kernel: Kernel, code: str, times: int = 1) -> float:
    """The median time of some code, measured in the kernel."""
    cell = f"_t = __import__('time').perf_counter()\n{code}\nprint(time.perf_counter() - _t)"
    return median(float(kernel.run(cell).stdout.split()[-1]) for _ in range(times)) * 1000


def verdict(value: float, limit: float, unit: str = " ms") -> str:
    return f"under {limit:g}{unit}: {'met' if value < limit else 'MISSED'}"
