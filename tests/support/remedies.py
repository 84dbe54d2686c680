"""Run a notebook that fails, carry out its remedy with `%gpumem fix`, and run what that lists."""

import json
import textwrap
from dataclasses import dataclass

from .kernel import Output
from .leaks import load

CASES = load("out_of_memory.toml")
LIBRARY_SETTINGS = {"HF_HUB_DISABLE_PROGRESS_BARS": 1, "USE_HUB_KERNELS": 0}


@dataclass
class Played:
    shown: str  # This was under the last cell.
    explanation: dict
    fixed: dict | None = None
    after: Output | None = (
        None  # This is of the last cell that `fix` listed, or the one that failed.
    )

    @property
    def runs(self):
        after = self.after
        return (
            bool(after) and after.status == "ok" and "OutOfMemory" not in after.error + after.stdout
        )


def run_cells(kernel, cells):
    for cell in cells:
        output = kernel.run(textwrap.dedent(cell).strip("\n"), check=False)
    return output


def follow(kernel, number=1):
    """The answer of `fix`, and the output of the last cell that it lists."""
    fixed = json.loads(kernel.run(f"%gpumem fix {number} --json").stdout)
    output = None
    for cell in fixed["cells"]:
        output = kernel.run(cell["source"], check=False)
        if output.status != "ok":
            break
    return fixed, output


def play(kernel, case):
    played = Played(run_cells(kernel, case["cells"]).text, kernel.json("explain"))
    if played.explanation["remedies"]:
        played.fixed, played.after = follow(kernel)
    return played


def misses(case, played):
    """The expected words that are not there, and the unwanted ones that are."""
    found = [f"no {word!r}" for word in case.get("says", []) if word not in played.shown]
    found += [f"has {word!r}" for word in case.get("never", []) if word in played.shown]
    summary = played.explanation["summary"]
    return found + [f"blames no {word!r}" for word in case.get("blames", []) if word not in summary]
