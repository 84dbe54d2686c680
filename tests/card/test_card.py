"""The checks that only a real card can answer. `make test-gpu` runs them first.

One of them needs NVML to list our pids, which in most containers it does not. Inputs are made on
the host, so that they hold on the simulator as well, whose kernels compute nothing.
"""

import json

import pytest
from support.card import REAL
from support.keeping import reasons, release, restart
from support.machine import MIB, eventually, is_alive

pytestmark = pytest.mark.cuda

SLACK = 4 * MIB  # the driver's page tables
VIEWS = """
host = torch.randn(2048, 64, 96)
def views_of(place):
    base = place(host)[:512]
    return {
        "alone": place(host)[3::9, 5, ::2],
        "column": base[:, 3], "stepped": base[5::7, ::2, 1::3], "turned": base.permute(2, 0, 1)[4],
        "expanded": base[9, :1].expand(5, 96), "windows": base[8, 8].unfold(0, 10, 3),
        "halves": base[7].view(torch.float16)[:, 1::2], "diagonal": base[3].diagonal(),
    }
def read(view):
    whole = torch.empty(0, dtype=torch.uint8, device="cuda").set_(view.untyped_storage()).cpu()
    return whole.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())
def differing():
    bits = lambda tensor: tensor.contiguous().view(torch.uint8)
    return [n for n, v in views_of(torch.clone).items() if not (views[n].is_cuda and bits(read(views[n])).equal(bits(v)))]
views = views_of(torch.Tensor.cuda)
"""


def free(machine, card):
    return machine.nvml(card["nvml_index"])["free"]


def test_the_account_against_nvml(machine):
    kernel, before = machine.kernel(), machine.nvml()
    kernel.run("x = mib(300); mib(200);")
    kernel.run("y = mib(400); nn.Conv2d(8, 8, 3).cuda()(torch.ones(1, 8, 32, 32, device='cuda'));")
    card = kernel.json()["devices"][0]
    nvml = machine.nvml(card["nvml_index"])
    assert card["total"] == nvml["total"]
    assert [card["free"], card["driver"]] == pytest.approx(
        [nvml["free"], nvml["reserved"]], abs=SLACK
    )
    assert card["allocated"] == kernel.allocated()
    assert card["allocated"] + card["cached"] == kernel.value("torch.cuda.memory_reserved()")
    # Where NVML does not say which process is ours, the overhead is unknown, and so unattributed.
    overhead = card["unattributed"] if card["overhead"] is None else card["overhead"]
    ours = card["allocated"] + card["cached"] + overhead
    assert ours == pytest.approx(before["free"] - nvml["free"], abs=8 * SLACK)
    freed = kernel.json("free x")["freed"]
    assert freed >= 300 * MIB and free(machine, card) - nvml["free"] == pytest.approx(
        freed, abs=SLACK
    )


def test_workspaces_are_known_and_cleared(kernel):
    kernel.run("nn.Linear(64, 64).cuda()(torch.ones(8, 64, device='cuda')).sum().backward()")
    (part,) = kernel.json("why")["unexplained_parts"]
    assert (part["reason"], part["bytes"]) == ("cublas", kernel.allocated())
    assert kernel.json("clean")["allocated_freed"] == part["bytes"]


@pytest.mark.parametrize("there_and_back", [("park", "resume"), ("compact views",), ("offload views", "resume")])  # fmt: skip
def test_strided_views_keep_their_values(kernel, there_and_back):
    kernel.run(VIEWS)
    results = [kernel.json(command) for command in there_and_back]
    assert results[0]["allocated_freed"] > 0 and not any(each["left"] for each in results)
    assert kernel.value("differing()") == []


def test_a_release_gives_all_back_and_keeps_the_values(machine):
    before = machine.nvml()["free"]
    kernel = machine.kernel(JPY_SESSION_NAME="a.ipynb")
    kernel.run(VIEWS + "loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context='fork'))")  # fmt: skip
    machine.adopt(kernel.value("loader._workers[0].pid"))
    kernel.run("%gpumem release --keep", check=False)
    eventually(lambda: not is_alive(kernel.pid) and machine.nvml()["free"] >= before - SLACK)
    kernel = machine.kernel(JPY_SESSION_NAME="a.ipynb")
    assert "views" in kernel.json("restore")["restored"] and kernel.value("differing()") == []
    assert kernel.value("len({each.untyped_storage().data_ptr() for each in views.values()})") == 2


@pytest.mark.since_torch(2, 10)
def test_using_a_parked_tensor_leaves_the_context_sound(kernel):
    kernel.run(VIEWS + "layer, x = nn.Linear(96, 8).cuda(), views['column']; loss = layer(x).sum()")
    kernel.run("%gpumem park")
    for use in ("x + torch.ones_like(x, device='cuda')", "layer(torch.ones(4, 96, device='cuda'))", "x @ torch.ones(96, 4, device='cuda')", "torch.cat([x, torch.ones(1, 96, device='cuda')])"):  # fmt: skip
        assert "%gpumem resume" in kernel.run(use, check=False, silent=True).error
    kernel.run("%gpumem resume\nloss.backward(); torch.cuda.synchronize()")
    assert kernel.value("differing()") == []


@pytest.mark.since_torch(2, 10)
def test_the_peaks_record(kernel):
    kernel.run("model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 8)).cuda()")
    kernel.run("torch.cuda.reset_peak_memory_stats()")
    output = kernel.run("%%gpuwatch --json --layers\nx = rows(32)\nmodel(x).sum().backward()")
    (card,) = json.loads(output.stdout)["devices"]
    found = card["at_peak"]
    assert card["peak"] == kernel.value("torch.cuda.max_memory_allocated()") == sum(found["roles"].values())  # fmt: skip
    assert found["line"] == 2 and found["roles"]["unknown"] == 0
    assert found["roles"]["activations"] >= 128 * MIB and found["layers"][0]["bytes"] >= 128 * MIB


def test_a_fork_keeps_a_dead_processs_memory_until_it_ends(machine):
    before = machine.nvml()["free"]
    machine.orphan(500)
    assert machine.nvml()["free"] < before - 500 * MIB
    machine.close()
    eventually(lambda: machine.nvml()["free"] >= before - SLACK)


@pytest.mark.needs(pids=True)
def test_an_orphan_is_found_and_ended(machine):
    orphan, keeper = machine.orphan(500)
    before = machine.nvml()["free"]
    killed = json.loads(machine.gpumem("kill", orphan, "--json").stdout)
    assert killed["ended"] == [keeper] and not is_alive(keeper)
    assert machine.nvml()["free"] - before == pytest.approx(killed["freed"], abs=8 * SLACK)


AFTER_AN_ASSERT = """
model, generator = nn.Linear(8, 8).cuda(), torch.Generator("cuda")
history = {"losses": [3, 2], "last": torch.ones(9).cuda()}
on_cpu = torch.arange(9).pin_memory()
def train():
    batch = torch.ones(999).pin_memory()  # Freeing it on a dead context aborts the process.
    batch.cuda(non_blocking=True)
    torch._assert_async(torch.tensor(False).cuda())
    torch.cuda.synchronize()
log = open("log", "w"); log.write("written")
train()
"""


def test_a_keep_after_a_device_side_assert(machine):
    old = machine.kernel()
    assert "%gpumem release --keep" in old.run(AFTER_AN_ASSERT, check=False).text
    assert "Nothing was changed" in old.run("%gpumem clean", check=False).stderr
    lost = reasons(release(old)["lost"])
    assert lost.keys() == {"model", "generator", "history", "log"}
    assert "device-side assert" in lost["model"] and "`history_rest`" in lost["history"]
    assert (machine.folder / "log").read_text() == "written"
    new = machine.kernel(torch=False)
    assert new.json("restore")["skipped"] == []
    assert new.value("history_rest") == {"losses": [3, 2], "last": None}
    assert new.value("on_cpu.cuda().cpu().tolist()") == list(range(9))


TRAINING = """
torch.use_deterministic_algorithms(True); torch.manual_seed(0); torch.set_float32_matmul_precision("high")
net = nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.3), nn.BatchNorm1d(256), nn.Linear(256, 1)).cuda()
optimizer, scaler = torch.optim.AdamW(net.parameters(), fused=True), torch.amp.GradScaler()
recurrent, generator, compiled = nn.LSTM(8, 8).cuda(), torch.Generator("cuda").manual_seed(4), torch.compile(net)
def step():
    with torch.autocast("cuda"):
        loss = compiled(torch.randn(32, 256, device="cuda", generator=generator)).square().mean()
    scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    return [loss.item(), recurrent(torch.randn(3, 2, 8, device="cuda"))[0].sum().item()]
for _ in range(3): step()
"""


@pytest.mark.skipif(not REAL, reason="the simulator computes nothing")
def test_training_goes_on_bit_for_bit_after_a_restart(machine):
    machine.env |= {"JPY_SESSION_NAME": "a.ipynb", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    undisturbed, old = machine.kernel(), machine.kernel()
    undisturbed.run(TRAINING), old.run(TRAINING)
    new, text = restart(machine, old)
    assert new is not old and new.json("restore --list") == {"files": []}, text
    steps = "[step() for _ in range(3)]"
    assert new.value(steps) == undisturbed.value(steps)
