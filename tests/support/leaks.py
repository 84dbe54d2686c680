"""The leak cases, shared by the tests and the benchmark."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CASES = [
    case
    for name in ("leaks.toml", "more_leaks.toml")
    for case in tomllib.loads((Path(__file__).parents[1] / name).read_text("utf-8"))["case"]
]


def play(kernel, case):
    """Run the case's cells, and return the count of the one that allocated."""
    counts = [kernel.run(cell, check=False).count for cell in case["cells"]]
    return counts[case["origin"] - 1]
