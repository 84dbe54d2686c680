"""What each tool adds to a cell's round trip."""

import time
from statistics import median

from support.kernel import Kernel
from support.machine import Machine

from .tools import OURS, TOOLS, Rows, fill_heap, round_trip_ms, using, verdict

IDLE = "n = 1"
CHANGING = "flip = None if flip is not None else torch.empty(2**20, device='cuda')"
APPENDING = "tensors.append(mib(2))"
BACK_TO_BACK, PAUSE = 0, 0.1  # seconds between cells


def _cases(objects: int, tensors: int) -> list[tuple[str, str, float, float]]:
    """Each case's label, cell, pause, and limit in milliseconds."""
    if objects:
        return [(f"leaves the GPU alone, {objects // 10**6} million objects", IDLE, 0, 1)]
    scale = tensors / 10_000
    return [
        (f"{what}, {tensors:,} tensors, {how}", cell, pause, limit * scale)
        for what, cell in (("changes it", CHANGING), ("appends to a list", APPENDING))
        for how, pause, limit in (("0.1 s apart", PAUSE, 4), ("back to back", BACK_TO_BACK, 25))
    ]


def _added(bare: Kernel, other: Kernel, tool: str, cell: str, pause: float) -> tuple[float, float]:
    """The bare time and the addition. Two kernels take turns, so that drift cancels."""
    rounds: list[tuple[float, float]] = []
    with using(other, tool):
        round_trip_ms(other, cell, 20)  # a warning is shown once, and then only recorded
        deadline = time.monotonic() + (8 if tool in (OURS, "control") else 1)
        while time.monotonic() < deadline and len(rounds) < 40:
            base = round_trip_ms(bare, cell, 7, pause)
            rounds.append((base, round_trip_ms(other, cell, 7, pause) - base))
    for kernel in (bare, other):
        kernel.run("del tensors[count:]")
    return median(base for base, _ in rounds), median(added for _, added in rounds)


def run(machine: Machine) -> Rows:
    yield ["Added to a cell that", "Bare", *TOOLS, "Target"]
    for objects, tensors in ((2_000_000, 1), (20_000_000, 1), (0, 10_000), (0, 100_000)):
        bare, other = kernels = [machine.kernel(load=False) for _ in range(2)]
        for kernel in kernels:
            fill_heap(kernel, objects, tensors)
            kernel.run("flip, count = None, len(tensors)")
        for label, cell, pause, limit in _cases(objects, tensors):
            found = {tool: _added(bare, other, tool, cell, pause) for tool in TOOLS}
            figures = [f"{added:+.1f} ms ({1 + added / ms:.2f}×)" for ms, added in found.values()]
            ms, added = found[OURS]
            yield [label, f"{ms:.1f} ms", *figures, verdict(added, limit)]
        machine.close()
