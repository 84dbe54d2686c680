"""`make bench`: this extension beside its peers, in real kernels on the simulator."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
