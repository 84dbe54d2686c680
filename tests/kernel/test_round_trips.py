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
    "check", ["check_parking", pytest.param("check_keeping", marks=pytest.mark.long)]
)
@pytest.mark.since_torch(2, 10)
def test_every_value_and_every_sharing(kernel, folder, check):
    kernel.run(LOAD)
    for seed in range(12):
        kernel.run(f"random_tensors.{check}(globals(), {seed})")
    kernel.run("%gpumem clean")
    assert kernel.allocated() == 0 and kernel.json()["devices"][0]["parked"] == 0
