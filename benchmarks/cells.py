"""What each tool adds to a cell's round trip."""

from statistics import median

from support.kernel import Kernel
from support.machine import Machine

from .tools import OURS, TOOLS, Rows, fill_heap, round_trip_ms, using, verdict

IDLE = "n = 1"
CHANGING = "flip = None if flip is not None else torch.empty(2**20, device='cuda')"


def _added(kernel: Kernel, tool: str, cell: str) -> tuple[float, float]:
    """The bare time and the addition, from rounds that alternate so that drift cancels."""
    rounds = []
    for _ in range(7 if tool in (OURS, "control") else 1):
        bare = round_trip_ms(kernel, cell, 60)
        with using(kernel, tool):
            rounds.append((bare, round_trip_ms(kernel, cell, 60) - bare))
    return median(bare for bare, _ in rounds), median(added for _, added in rounds)


def run(machine: Machine) -> Rows:
    yield ["Added to a cell", "Bare", *TOOLS, "Target"]
    for label, cell, objects, tensors, limit in (
        ("leaves the GPU alone, 2 million objects", IDLE, 2_000_000, 1, 1),
        ("leaves the GPU alone, 20 million objects", IDLE, 20_000_000, 1, 1),
        ("changes it, 1 tensor", CHANGING, 0, 1, 2),
        ("changes it, 10,000 tensors", CHANGING, 0, 10_000, 7),
        ("changes it, 100,000 tensors", CHANGING, 0, 100_000, 70),
    ):
        kernel = machine.kernel(load=False)
        kernel.run("flip = None")
        fill_heap(kernel, objects, tensors)
        found = {tool: _added(kernel, tool, cell) for tool in TOOLS}
        figures = [f"{added:+.1f} ms ({1 + added / bare:.2f}×)" for bare, added in found.values()]
        bare, added = found[OURS]
        yield [label, f"{bare:.1f} ms", *figures, verdict(added, limit)]
        machine.close()
