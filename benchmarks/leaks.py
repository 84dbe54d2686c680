"""Score the leak cases, beside the usual remedy."""

from collections import Counter
from typing import Any

from support.kernel import Kernel
from support.leaks import CASES, play
from support.machine import MIB, Machine

from .tools import Rows


def _score(kernel: Kernel, case: dict[str, Any]) -> dict[str, bool]:
    origin = play(kernel, case)
    answer, text = kernel.json("why"), kernel.run("%gpumem why").text
    top = max([*answer["holders"], *answer["unexplained_parts"]], key=lambda each: each["bytes"])
    before = kernel.allocated()

    def is_freed_by(cell: str | None) -> bool:
        kernel.run(cell if cell and "release" not in cell else "pass")
        return before - kernel.allocated() >= 0.98 * case["held"] * MIB

    # Each step does all that the one before it does, so one run of the case serves all three.
    return {
        "Freed by `gc.collect()` and `empty_cache()`": is_freed_by(
            "gc.collect(); torch.cuda.empty_cache()"
        ),
        "Freed by `%gpumem clean`": is_freed_by("%gpumem clean"),
        "Freed by the fix from `why`, in a live kernel": is_freed_by(top["fix"]),
        "Holder named by `why`": all(word in text for word in case["holder"]),
        "Cell named by `why`": top["origin"] == origin,
    }


def run(machine: Machine) -> Rows:
    total: Counter[str] = Counter()
    kernel = machine.kernel()
    for case in CASES:
        kernel = kernel if kernel.reset() else machine.kernel()
        total.update(_score(kernel, case))
    yield ["Leak cases", f"Of {len(CASES)}"]
    yield from ([label, str(int(count))] for label, count in total.items())
