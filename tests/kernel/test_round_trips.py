"""Random notebooks through both round trips, with interrupts at random points."""

import pytest
from support.machine import TESTS

LOAD = f"""
sys.path.append({str(TESTS)!r})
from support import random_tensors
sys.path.pop()
torch.optim.Adam([torch.ones(1)]); gc.collect(); gc.freeze()  # it imports much
%gpumem quiet all
"""


@pytest.mark.parametrize(
    ("check", "seeds"),
    [
        ("check_parking", range(12)),
        pytest.param("check_keeping", range(1), marks=pytest.mark.long),
        pytest.param("check_keeping", range(1, 4), marks=pytest.mark.slow),
        pytest.param("check_keeping", range(4, 8), marks=pytest.mark.slow),
        pytest.param("check_keeping", range(8, 12), marks=pytest.mark.slow),
    ],
)
@pytest.mark.since_torch(2, 10)
def test_every_value_and_every_sharing(kernel, folder, check, seeds):
    kernel.run(LOAD)
    for seed in seeds:
        kernel.run(f"random_tensors.{check}(globals(), {seed})")
    kernel.run("%gpumem clean")
    assert kernel.allocated() == 0 and kernel.json()["devices"][0]["parked"] == 0
