"""Run every benchmark, or those named, and print a Markdown table for each."""

import sys
import tempfile
import warnings

from support.machine import Machine

from . import cells, keeping, leaks, models, outside, peaks, reports, spilling, training

BENCHMARKS = {
    "cells": cells.run,
    "training": training.run,
    "spikes": training.spikes,
    "peaks": peaks.cost,
    "roles": peaks.roles,
    "why": reports.run,
    "models": models.run,
    "warnings": reports.warnings,
    "diagnoses": reports.diagnoses,
    "detach": reports.detach,
    "keeping": keeping.run,
    "parked": keeping.cells_while_parked,
    "variables": keeping.many_variables,
    "spilling": spilling.run,
    "outside": outside.run,
    "leaks": leaks.run,
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
warnings.simplefilter("ignore")
for name in sys.argv[1:] or BENCHMARKS:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, JUPYTER_GPUMEM_DEBUG="")
        try:
            print(f"\n## {name}\n")
            for number, row in enumerate(BENCHMARKS[name](machine)):
                print("|", " | ".join(row), "|", flush=True)
                if not number:
                    print("|---" * len(row) + "|")
        finally:
            machine.close()
