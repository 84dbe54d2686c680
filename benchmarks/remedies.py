"""Follow the first remedy in each out-of-memory notebook, and count those that then run."""

from collections import Counter

from support.machine import Machine
from support.remedies import CASES, LIBRARY_SETTINGS, play

from .tools import Rows


def run(machine: Machine) -> Rows:
    """Each in a new kernel, whose search has its usual time limit."""
    tried: Counter[str] = Counter()
    by_hand: Counter[str] = Counter()
    missed: dict[str, list[str]] = {}
    for case in CASES:
        group = case.get("library", "PyTorch").partition(",")[0]
        tried[group] += 1
        by_hand[group] += "by_hand" in case
        kernel = machine.kernel(hurried=True, SIMGPU_MIB=3072, **LIBRARY_SETTINGS)
        try:
            after = play(kernel, case)[2]
            runs = after.status == "ok" and "OutOfMemory" not in after.error
        except (AssertionError, LookupError):  # the remedy could not be followed
            runs = False
        if not runs:
            missed.setdefault(group, []).append(case["name"])
        machine.close()
    yield ["Notebooks on", "Number", "Edit written in the case", "Then run", "Missed"]
    for group, count in tried.items():
        names = missed.get(group, [])
        yield [group, str(count), str(by_hand[group]), str(count - len(names)), ", ".join(names)]
    runs = tried.total() - sum(map(len, missed.values()))
    share = f"{runs} ({runs / tried.total():.0%})"
    yield ["All", str(tried.total()), str(by_hand.total()), share, ""]
