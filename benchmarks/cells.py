"""What each tool adds to a cell's round trip."""

import time
from statistics import median

from support.kernel import Kernel
from support.machine import Machine

from .tools import OURS, TOOLS, Rows, fill_heap, inside_ms, round_trip_ms, using, verdict

IDLE = "n = 1"
CHANGING = "flip = None if flip is not None else torch.empty(2**20, device='cuda')"
OUT_OF_SIGHT = "change()"  # no variable that this cell names leads to the tensor
SET_UP = f"flip = None\ndef change(): global flip; {CHANGING}"
SNAPSHOT = "gc.disable(); torch.cuda.memory_snapshot(include_traces=False); gc.enable()"
# For each size of heap and number of tensors: the cells, with their limits in milliseconds.
CASES = {
    (2_000_000, 1): [("leaves the GPU alone, 2 million objects", IDLE, 1)],
    (20_000_000, 1): [("leaves the GPU alone, 20 million objects", IDLE, 1)],
    (0, 1): [("changes it, 1 tensor", CHANGING, 2)],
    **{
        (0, n): [
            (f"changes it, {n:,} tensors", CHANGING, 7 * n // 10_000),
            (f"changes it out of sight, {n:,} tensors", OUT_OF_SIGHT, 7 * n // 10_000),
        ]
        for n in (10_000, 100_000)
    },
}


def _added(bare: Kernel, other: Kernel, tool: str, cell: str) -> tuple[float, float]:
    """The bare time and the addition. Two kernels take turns, so that drift cancels."""
    rounds: list[tuple[float, float]] = []
    with using(other, tool):
        deadline = time.monotonic() + (8 if tool in (OURS, "control") else 2)
        while time.monotonic() < deadline:
            base = round_trip_ms(bare, cell, 10)
            rounds.append((base, round_trip_ms(other, cell, 10) - base))
    return median(base for base, _ in rounds), median(added for _, added in rounds)


def run(machine: Machine) -> Rows:
    yield ["Added to a cell that", "Bare", *TOOLS, "Target"]
    for (objects, tensors), cases in CASES.items():
        kernels = [machine.kernel(load=False) for _ in range(2)]
        for kernel in kernels:
            kernel.run(SET_UP)
            fill_heap(kernel, objects, tensors)
        found = {
            (tool, cell): _added(*kernels, tool, cell) for tool in TOOLS for _, cell, _ in cases
        }
        for label, cell, limit in cases:
            pairs = [found[tool, cell] for tool in TOOLS]
            figures = [f"{added:+.1f} ms ({1 + added / bare:.2f}×)" for bare, added in pairs]
            bare, added = found[OURS, cell]
            yield [label, f"{bare:.1f} ms", *figures, verdict(added, limit)]
        if tensors > 1:
            ms = inside_ms(kernels[0], SNAPSHOT, 21)
            yield [
                f"(PyTorch's map of {tensors:,} blocks alone)",
                f"{ms:.1f} ms",
                *[""] * (len(TOOLS) + 1),
            ]
        machine.close()
