"""`park` and `resume`."""

import os
import re

import pytest
from support.machine import MIB, eventually
from support.parking import LITTLE_RAM, parked

TRAINING = """
model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).cuda()
model[2].weight = model[0].weight
optimizer, calls = torch.optim.AdamW(model.parameters()), []
model[0].bias.register_hook(lambda gradient: calls.append(1))
x = torch.randn(512, 1024).cuda(); row, expected = x[3], x.cpu()
model(x).sum().backward(); optimizer.step()
loss = model(x).sum()
"""
SPILL_FILES = "[f for f in __import__('glob').glob('/proc/self/fd/*') if os.environ['JUPYTER_GPUMEM_DIR'] in os.path.realpath(f)]"


@pytest.fixture
def little_ram(kernel):
    kernel.run(LITTLE_RAM.format(20))
    yield kernel
    kernel.run("host_memory.available = real_room")


@pytest.mark.since_torch(2, 10)
def test_only_the_context_stays_and_training_goes_on(kernel):
    made = kernel.run(TRAINING).count
    kernel.run("mib(30)")
    kernel.run("import json; json.cached = mib(5)")
    before, forecast = kernel.allocated(), kernel.json("park --dry-run")
    assert kernel.allocated() == before and forecast["dry_run"]
    result = kernel.json("park")
    assert result == forecast | {"dry_run": False} and result["left"] == []
    assert result["allocated_freed"] == before and kernel.value("torch.cuda.memory_reserved()") == 0
    assert kernel.json("resume --dry-run")["bytes"] == result["bytes"] == parked(kernel)
    assert kernel.json("resume")["bytes"] == result["bytes"] and parked(kernel) == 0
    output = kernel.run("loss.backward(); optimizer.step(); del json.cached")
    assert output.stderr == "" and kernel.value("len(calls)") == 2
    assert kernel.value("torch.equal(x.cpu(), expected) and row.data_ptr() == x[3].data_ptr()")
    assert kernel.json("why x")["holders"][0]["origin"] == made


def test_what_is_parked_is_shown(kernel):
    kernel.run("runs = {'a': mib(40)}; b = mib(24)")
    assert "64.0 MiB parked" in kernel.run("%gpumem park").text
    assert "64.0 MiB is parked" in kernel.run("%gpumem").text
    answer, text = kernel.why()
    assert [(each["path"], each["bytes"]) for each in answer["parked"]] == [
        ("runs['a']", 40 * MIB),
        ("b", 24 * MIB),
    ]
    assert answer["holders"] == [] and "%gpumem resume" in text
    assert [each["path"] for each in kernel.json("why b")["parked"]] == ["b"]
    assert kernel.run("total = sum(range(9))").shown == []
    assert "64.0 MiB parked" in kernel.run("new = mib(2)").text


@pytest.mark.parametrize(
    "use", ["x + 1", "x.cpu()", "print(row)", "model(x)", "loss.backward()", "optimizer.step()"]
)
def test_a_hidden_requests_use_raises_a_plain_error(kernel, use):
    kernel.run(TRAINING + "loss = model[0].bias.sum() * 2\n%gpumem park")
    output = kernel.run(use, check=False, store_history=False)
    assert "is parked" in output.error and "`%gpumem resume`" in output.error
    assert kernel.json("explain")["family"] == "parked_tensor"
    kernel.run("%gpumem resume")
    assert kernel.value("torch.equal(x.cpu(), expected)")


def test_threads_and_completion_never_reach_a_launch(kernel):
    kernel.run("""
        x, errors, running = torch.ones(999).cuda(), [], True
        def hammer():
            while running:
                try: x.add_(0)
                except RuntimeError as error: errors.append(str(error))
                time.sleep(0.0005)
        thread = threading.Thread(target=hammer, name="hammer"); thread.start()
    """)
    for _ in range(3):
        kernel.run("errors.clear()", silent=True)
        assert "hammer" in kernel.run("%gpumem park").text
        eventually(lambda: kernel.value("len(errors)"))
        assert kernel.reply(kernel.client.complete("x.T.su"))["status"] == "ok"
        assert kernel.reply(kernel.client.inspect("x", 1))["status"] in ("ok", "error")
        kernel.run("%gpumem resume")
        assert kernel.value("all('This tensor is' in each for each in errors)")
    kernel.run("running = False; thread.join()")
    assert kernel.value("x.cpu().tolist()") == [1] * 999


@pytest.mark.simulated
def test_without_a_guard_the_simulator_would_tell(machine):
    code = """
import os, torch
for use in ("x + 1", "x.cpu()", "torch._foreach_mul_([x], 2)"):
    if not os.fork():
        x = torch.ones(8, 8).cuda(); x.untyped_storage().resize_(0)
        try: eval(use)
        except RuntimeError as error: print("illegal memory access" in str(error), flush=True)
        os._exit(0)
    os.wait()
"""
    assert machine.run("python", "-c", code).stdout.split() == ["True"] * 3


def test_weights_stay_while_a_thread_trains(kernel):
    kernel.run("""
        model, running = nn.Linear(64, 64).cuda(), True
        def train():
            while running: model(torch.ones(4, 64).cuda()); time.sleep(0.001)
        thread = threading.Thread(target=train); thread.start()
    """)
    output = kernel.run("%gpumem park", check=False)
    kernel.run("running = False; thread.join()")
    assert "Another thread is working" in output.stderr and parked(kernel) == 0


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("capsule = torch.utils.dlpack.to_dlpack(x)", "C++ code shares it"),
        (
            "x = x.view(torch.float32).detach().requires_grad_(); capsule = torch.to_dlpack(x)",
            "C++ code shares it",
        ),
        ("twin = torch.from_dlpack(x[8:])", "C++ code shares it"),
        (
            "class Array:\n"
            "    def __init__(self, owner): self.owner = owner\n"
            "    __cuda_array_interface__ = property(lambda self: self.owner.__cuda_array_interface__)\n"
            "array = Array(x)",
            "by its address",
        ),
        ("graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): x.add_(1)", "CUDA graph"),
    ],
)
def test_what_cannot_move_stays(kernel, cell, reason):
    kernel.run(f"mib(100); x = mib(24); address = x.data_ptr()\n{cell}\nlater = mib(12)")
    for verb in ("offload", "compact"):
        assert kernel.json(f"{verb} x")["dropped"] == []
    result = kernel.json("park")
    assert result["bytes"] == 12 * MIB and kernel.value("x.data_ptr() == address")
    assert result["left"][0]["bytes"] == 24 * MIB and reason in result["left"][0]["reason"]
    kernel.run("if 'graph' in dir(): graph.replay(); torch.cuda.synchronize()")


def test_a_second_resume_at_the_same_time_puts_no_stale_bytes_back(kernel):
    kernel.run("""
        import jupyter_gpumem
        from jupyter_gpumem.move import placing
        x, allocate = torch.zeros(99).cuda(), placing.allocate
        def resume_and_write(): jupyter_gpumem.resume(); x.copy_(torch.ones(99))
        thread = threading.Thread(target=resume_and_write)
        def with_a_rival(requests):
            placing.allocate = allocate; thread.start(); thread.join(0.5)
            return allocate(requests)
        placing.allocate = with_a_rival
    """)
    kernel.run("jupyter_gpumem.park(); jupyter_gpumem.resume(); thread.join()")
    assert kernel.value("x.cpu().tolist()") == [1] * 99


def test_a_subclass_with_its_own_data_property(kernel):
    kernel.run("""
        class Fixed(nn.Parameter): data = property(lambda self: self.detach())
        x = torch.arange(99.0).cuda(); fixed = Fixed(x)
    """)
    assert kernel.json("park")["bytes"] == kernel.json("resume")["bytes"] == 99 * 4
    assert kernel.value("fixed.cpu().tolist() == x.cpu().tolist() == list(range(99))")


def test_resume_leaves_an_exported_gradient_its_memory(kernel):
    kernel.run("import numpy; w = nn.Parameter(rows(2))\n%gpumem offload w")
    kernel.run("w.sum().backward(); array = numpy.from_dlpack(w.grad)\n%gpumem resume")
    assert (
        kernel.value("bool((array == 1).all()) and w.grad.is_cuda and w.grad.cpu().min().item()")
        == 1
    )


def test_deleting_frees_the_copy(kernel):
    kernel.run("a, b, c = mib(40), mib(20), mib(12)")
    kernel.run("b")
    kernel.run("mib(2)")
    kernel.run("%gpumem park")
    kernel.run("del a")
    assert parked(kernel) == 34 * MIB
    assert "Freed 20.0 MiB of parked tensors" in kernel.run("%gpumem free b").text
    kernel.run("%gpumem clean")
    assert kernel.json("resume")["bytes"] == 12 * MIB


def test_a_file_is_used_where_ram_is_short(little_ram):
    kernel = little_ram
    kernel.run("x, y = torch.randn(5 * 2**20 + 99).cuda(), mib(30); expected = x.cpu()")
    assert kernel.json("park")["on_disk"].endswith("kept")
    (file,) = (each.replace("self", str(kernel.pid)) for each in kernel.value(SPILL_FILES))
    status = os.stat(file)
    assert (status.st_nlink, status.st_mode & 0o077) == (0, 0) and status.st_size > 50 * MIB
    kernel.run("if not (child := os.fork()): del x; os._exit(0)\nos.waitpid(child, 0); del y")
    assert 20 * MIB <= os.stat(file).st_blocks * 512 < 22 * MIB
    kernel.run("%gpumem resume")
    assert kernel.value("torch.equal(x.cpu(), expected)") and kernel.value(SPILL_FILES) == []


def test_a_disk_that_fills_moves_nothing(little_ram):
    kernel = little_ram
    kernel.run("""
        import resource
        x = torch.randn(8 * 2**20).cuda(); expected = x.cpu()
        resource.setrlimit(resource.RLIMIT_FSIZE, (20 * 2**20, -1))
    """)
    output = kernel.run("%gpumem park", check=False)
    kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert "nothing was changed" in output.stderr and "File too large" in output.stderr
    assert kernel.value("torch.equal(x.cpu(), expected)") and kernel.value(SPILL_FILES) == []


def test_with_room_nowhere_nothing_moves(little_ram):
    kernel = little_ram
    kernel.run("x = mib(30); folder = os.environ['JUPYTER_GPUMEM_DIR']")
    kernel.run("os.environ['JUPYTER_GPUMEM_DIR'] = '/proc/full'")  # it reports no free space
    output = kernel.run("%gpumem park", check=False)
    kernel.run("os.environ['JUPYTER_GPUMEM_DIR'] = folder")
    assert "20.0 MiB of CPU RAM is free under a limit and 0 B in /proc/full" in output.stderr
    assert "`%gpumem release --keep`" in output.stderr and kernel.allocated() == 30 * MIB


@pytest.mark.needs(pids=True)
def test_a_card_that_has_filled(machine):
    kernel = machine.kernel()
    kernel.run("small = torch.randn(99).cuda(); expected = small.cpu()")
    kernel.run("large = [mib(100) for _ in range(3)]\n%gpumem park")
    fill = "rest = torch.empty(torch.cuda.mem_get_info()[0] - 200 * 2**20, dtype=torch.uint8, device='cuda')"
    neighbour = machine.neighbour(0, then=fill)
    for check in ("", "from jupyter_gpumem.move import placing; placing.check = len"):
        kernel.run(check)  # the second time, the room goes after the check
        problem = kernel.run("%gpumem resume", check=False).stderr
        missing = float(re.search(r"([\d.]+) MiB is missing", problem)[1])
        assert missing == pytest.approx(102, abs=4) and f"process {neighbour.pid}" in problem
        assert parked(kernel) > 300 * MIB and kernel.value("torch.cuda.memory_reserved()") == 0
    assert "300 MiB stays parked" in kernel.run("%gpumem resume small").text
    assert kernel.value("torch.equal(small.cpu(), expected)")
    neighbour.kill()
    eventually(lambda: kernel.run("%gpumem resume", check=False).status == "ok")
    assert parked(kernel) == 0


def test_what_filled_the_card_fits_again(kernel):
    """These were cut from one segment. In segments of their own they would need half as much more."""
    kernel.run("""
        mib(140); parts = [mib(7) for _ in range(20)]
        torch.cuda.set_per_process_memory_fraction(150 * 2**20 / torch.cuda.mem_get_info()[1])
    """)
    kernel.run("%gpumem park")
    output = kernel.run("%gpumem resume", check=False)
    kernel.run("torch.cuda.set_per_process_memory_fraction(1.0)")
    assert "Brought 140 MiB back" in output.text


def test_resume_undoes_an_offload(kernel):
    kernel.run(TRAINING + "del loss; model.extra = mib(2); other = mib(4)")
    kernel.run("%gpumem offload model optimizer\n%gpumem offload other")
    kernel.run("""
        array, alias = model[0].weight.detach().numpy(), model[0].bias.detach()
        values = array.copy()
        model.zero_grad(); model(expected).sum().backward()
    """)
    output = kernel.run("model(x)", check=False)
    assert "`%gpumem offload` moved `model` and `optimizer` to the CPU" in output.text
    found = kernel.json("explain")
    assert found["family"] == "device_mismatch"
    kernel.run(found["remedies"][0]["code"])
    assert kernel.value("[model.extra.is_cuda, other.is_cuda, alias.is_cuda]") == [
        True,
        False,
        False,
    ]
    assert kernel.value("bool((array == values).all()) and model[2].weight is model[0].weight")
    kernel.run("model(x).sum().backward(); optimizer.step()")
    assert "offload" not in kernel.run("x + expected", check=False).text
    assert kernel.json("resume")["bytes"] == 4 * MIB
    assert "Nothing is parked, offloaded or spilled" in kernel.run("%gpumem resume").text


@pytest.mark.simulated
def test_each_tensor_returns_to_its_own_card(machine):
    kernel = machine.kernel(SIMGPU_MIB="2048,2048,2048")
    kernel.run("a, b, c = mib(12, 1), mib(14, 2), mib(16, 2)\n%gpumem offload c\n%gpumem park")
    assert kernel.json("resume")["bytes"] == 42 * MIB
    assert kernel.value("[each.device.index for each in (a, b, c)]") == [1, 2, 2]
    assert not kernel.value("torch._C._cuda_hasPrimaryContext(0)")


def test_a_step_on_parked_weights_is_not_counted(kernel):
    kernel.run("""
        model = nn.Linear(4, 4).cuda(); optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(4).cuda()).sum().backward(); optimizer.step()
        %gpumem park
        other = nn.Linear(4, 4); other(torch.ones(4)).sum().backward()
        torch.optim.Adam(other.parameters()).step()
    """)
    assert "%gpumem resume" in kernel.run("optimizer.step()", check=False, silent=True).error
    kernel.run("%gpumem resume\noptimizer.step()")
    assert kernel.value("optimizer.state[model.bias]['step'].item()") == 2
    assert not kernel.value("sys.modules['torch.optim.optimizer']._global_optimizer_pre_hooks")
