"""What only a real GPU can settle about spilling. The whole design rests on the first test.

The simulator computes nothing, so there the tests that compare computed values are skipped.
"""

import pytest
from support.card import REAL
from support.machine import MIB
from support.spilling import make_tight, spill

pytestmark = [pytest.mark.cuda, pytest.mark.since_torch(2, 10)]
computes = pytest.mark.skipif(not REAL, reason="needs kernels that compute")

WORKLOADS = """
def transformer():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return nn.TransformerEncoder(layer, 6), torch.randn(32, 128, 512)
def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(True)) for _ in range(12)]
    return nn.Sequential(*blocks), torch.randn(64, 32, 64, 64)
def trained(make):
    torch.manual_seed(0)
    model, x = make()
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for _ in range(3):
        model(x.cuda()).square().mean().backward()
        optimizer.step(); optimizer.zero_grad()
    return [value.cpu() for value in model.state_dict().values()]
"""


@pytest.fixture
def tight(machine):
    return make_tight(machine.kernel(CUBLAS_WORKSPACE_CONFIG=":4096:8"))


def test_tensors_survive_in_cpu_ram_and_take_no_gpu_memory(tight, machine):
    free = machine.nvml()["free"]
    report = spill(tight, "outs = fill()")
    assert report["spilled"] > 240 * MIB and tight.value("intact(outs)")
    taken = free - machine.nvml()["free"]
    assert taken == pytest.approx(report["need"] - report["spilled"], abs=64 * MIB)
    tight.run("leave_room()")
    assert tight.json("resume")["bytes"] == report["spilled"] and tight.value("intact(outs)")


@computes
@pytest.mark.parametrize("workload", ["transformer", "convolutions"])
def test_training_gives_the_same_bits(tight, workload):
    tight.run(f"{WORKLOADS}torch.use_deterministic_algorithms(True); leave_room()")
    tight.run(f"expected = trained({workload}); leave_room(400)")
    assert spill(tight, f"values = trained({workload})")["moved"]
    assert tight.value("all(map(torch.equal, values, expected))")


@computes
def test_kernels_and_atomics_work_on_cpu_ram(tight):
    spill(tight, "big = torch.zeros(2**27, device='cuda')")
    assert tight.json()["devices"][0]["spilled"] == 512 * MIB
    tight.run("""
        index = torch.arange(2**20, device="cuda") % 1024
        big.index_add_(0, index, torch.ones(2**20, device="cuda"))
        square = big[:1024].view(32, 32)
    """)
    assert tight.value("[big.sum().item(), (square @ square)[0, 0].item()]") == [2**20, 2**25]


@computes
def test_freeing_cpu_ram_waits_for_the_kernels_that_use_it(tight):
    spill(tight, "big = torch.ones(2**27, device='cuda')")
    tight.run("torch.cuda._sleep(10**9); total = big.sum(); del big; torch.cuda.empty_cache()")
    assert tight.value("total.item()") == 2**27


def test_libraries_start_on_a_full_gpu(tight):
    report = spill(
        tight,
        """
        outs = fill()
        nn.Linear(64, 64).cuda()(torch.ones(8, 64, device="cuda")).sum().backward()
        nn.Conv2d(8, 8, 3).cuda()(torch.ones(1, 8, 32, 32, device="cuda")).sum().backward()
        """,
    )
    assert report["moved"] and tight.value("intact(outs)")
