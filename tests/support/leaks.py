"""Notebooks that are kept as data. The benchmarks play the leaks too."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def load(name):
    return tomllib.loads((Path(__file__).parents[1] / name).read_text("utf-8"))["case"]


CASES = load("leaks.toml")


def play(kernel, case):
    """Run the case's cells, and return the count of the one that allocated."""
    counts = [kernel.run(cell, check=False).count for cell in case["cells"]]
    return counts[case["origin"] - 1]
