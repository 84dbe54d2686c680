"""`fit_batch`, `BalancedDataParallel` and the warnings that lead to it."""

import re

import pytest
from support.card import scaled
from support.machine import MIB
from support.parking import LITTLE_RAM

from jupyter_gpumem.units import size as in_words

pytestmark = pytest.mark.long


def fit(kernel, arguments):
    output = kernel.run(f"import jupyter_gpumem; fit = jupyter_gpumem.fit_batch({arguments})")
    assert "Trial 1: batch size" in output.stdout
    return kernel.value("[fit.batch_size, fit.accumulation_steps, len(fit.trials)]")


@pytest.mark.parametrize(("fixed", "each"), [(1000, 20), (100, 2), (5000, 500), (10, 3000)])
def test_fit_batch_on_a_line(kernel, fixed, each):
    fixed, each = scaled(fixed), max(2, scaled(each))
    kernel.run(f"def step(n): return mib({fixed}), mib({each} * n)")
    size, _, trials = fit(kernel, "step")
    room = kernel.value("torch.cuda.mem_get_info()[0]") / MIB
    assert 0.93 * (room - fixed) / each - 8 <= size <= (room - fixed) / each and trials <= 5
    assert kernel.value("torch.cuda.memory_reserved()") == 0
    kernel.run(f"step({size});")


def test_fit_batch_on_a_curve_and_for_a_wanted_batch(kernel):
    kernel.run("def step(n): mib(scaled(n * n // 10) + 1)")
    size, steps, _ = fit(kernel, "step, 1000")
    assert 245 <= size <= 276 and steps in (4, 5)
    assert fit(kernel, "step, 48")[:2] == [48, 1]


def test_fit_batch_leaves_no_gradients_and_passes_errors_on(kernel):
    kernel.run("""
        model = nn.Linear(4096, 4096).cuda()
        def step(n): model(torch.ones(n, 4096, device="cuda")).sum().backward()
        step(1); model.zero_grad()
    """)
    before = kernel.allocated()
    fit(kernel, "step, 512")
    assert kernel.allocated() == before
    for step, problem in [
        ("1 / 0", "ZeroDivision"),
        ("mib(10**6)", "Not even"),
        ("None", "nothing on a GPU"),
    ]:
        assert (
            problem in kernel.run(f"jupyter_gpumem.fit_batch(lambda n: {step})", check=False).error
        )


@pytest.mark.parametrize(
    "step",
    [
        "backward(n); optimizer.step(); optimizer.zero_grad()",
        "optimizer.zero_grad(); backward(n); optimizer.step()",
        "backward(n); optimizer.step(); optimizer.zero_grad(set_to_none=False)",
    ],
)
@pytest.mark.slow
def test_the_accumulation_that_it_prescribes_runs_and_wastes_little(kernel, step):
    kernel.run(f"""
        model = nn.Sequential(*[nn.Linear(4096, 4096, device="cuda") for _ in range(scaled(16))])
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        def backward(n): model(torch.empty(n, 256, 4096, device="cuda")).sum().backward()
        def step(n): {step}
    """)
    size, _, _ = fit(kernel, "step, 1000")
    kernel.run(f"for part in range(3): backward({size})\noptimizer.step()")
    assert "OutOfMemory" in kernel.run(f"backward({int(size * 1.25)})", check=False).error


TRAINING = """
import copy, random, jupyter_gpumem, numpy as np
model = nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024)).cuda().eval()
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
average, plain = copy.deepcopy(model).requires_grad_(False), torch.randn(99).cuda().requires_grad_()
generators = torch.Generator(), np.random.default_rng(), random.Random()
def train(n):
    model.train()(rows(n) * plain[0]).sum().backward(); optimizer.step(); scheduler.step()
    state = [value for each in optimizer.state.values() for value in each.values()]
    # The simulator computes nothing, so this stands for what a step writes.
    for tensor in (*model.state_dict().values(), *average.parameters(), *state):
        tensor.data.copy_(torch.rand(tensor.shape))
    plain.data = torch.rand(99).cuda()
    torch.rand(9, device="cuda"), np.random.rand(), random.random()
    torch.rand(1, generator=generators[0]), generators[1].random(), generators[2].random()
def everything():
    values = [*model.state_dict().values(), *average.parameters(), plain, plain.grad]
    values += [value for each in optimizer.state.values() for value in each.values()]
    values += [torch.get_rng_state(), torch.cuda.get_rng_state(), generators[0].get_state()]
    others = np.random.get_state()[2], random.getstate(), generators[1].bit_generator.state
    others += generators[2].getstate(), scheduler.state_dict(), optimizer.param_groups[0]["lr"], model.training
    return repr([None if each is None else hash(each.detach().cpu().numpy().tobytes()) for each in values] + list(others))
"""


@pytest.mark.parametrize("earlier", ["", "train(1); model.eval()"])
@pytest.mark.parametrize(
    "step",
    ["train", "lambda n: globals()['train'](n)", "lambda n: (train(n), signal.raise_signal(2))"],
)
def test_fit_batch_leaves_no_trace(kernel, earlier, step):
    kernel.run(f"import signal\n{TRAINING}{earlier}\nbefore = everything()")
    output = kernel.run(f"jupyter_gpumem.fit_batch({step}, 8);", check=False)
    assert ("KeyboardInterrupt" in output.error) == ("signal" in step) == (output.status != "ok")
    assert kernel.value("everything() == before")
    kernel.run("train(1)")
    assert not kernel.value("everything() == before")


@pytest.mark.parametrize(
    "change",
    ["net.half()", "net.cuda()", "net.requires_grad_(False)", "net.seen.resize_(9).fill_(1)"],
)
def test_fit_batch_undoes_changes_of_type_device_and_shape(kernel, change):
    kernel.run(f"""
        import jupyter_gpumem
        net = nn.Linear(8, 8); net.register_buffer("seen", torch.empty(0))
        net(torch.ones(8)).sum().backward()
        def everything(): return repr([(t, t.grad) for t in (*net.parameters(), net.seen)])
        def step(n): mib(n); {change}; net.bias.data.copy_(torch.ones(8))
        before = everything()
    """)
    kernel.run("jupyter_gpumem.fit_batch(step, 4);")
    assert kernel.value("everything()") == kernel.value("before")


def test_fit_batch_leaves_other_models_gradients_alone(kernel):
    kernel.run("""
        import jupyter_gpumem, queue
        other, seen, asks = nn.Linear(4, 4), queue.SimpleQueue(), queue.SimpleQueue()
        other.bias.grad = torch.ones(4)
        threading.Thread(target=lambda: seen.put(asks.get() and other.bias.grad is not None)).start()
        def step(n): mib(n); asks.put(1); seen.put(seen.get())
        jupyter_gpumem.fit_batch(step, 2);
    """)
    assert kernel.value("seen.get()") is True


def test_a_graph_from_before_a_fit_can_still_run_backward(kernel):
    kernel.run(f"{TRAINING}loss = model(rows(1).requires_grad_()).sum()")
    kernel.run("jupyter_gpumem.fit_batch(train, 8); loss.backward()")


def test_fit_batch_refuses_what_it_could_not_undo(kernel):
    kernel.run(f"{TRAINING}before = everything()\n{LITTLE_RAM.format(2)}")
    output = kernel.run("jupyter_gpumem.fit_batch(train)", check=False)
    kernel.run("host_memory.available = real_room; lazy = nn.LazyLinear(4).cuda()")
    assert "of CPU RAM" in output.error and kernel.value("everything() == before")
    assert (
        "lazy" in kernel.run("jupyter_gpumem.fit_batch(lambda n: lazy(rows(n)))", check=False).error
    )


def test_fit_batch_speaks_of_accumulation_only_for_training(kernel):
    kernel.run("import jupyter_gpumem; w = torch.ones(9).cuda().requires_grad_()")
    fit = "jupyter_gpumem.fit_batch(lambda n: (mib(scaled(100) * n), {}), 1000);"
    assert "accumulate" in kernel.run(fit.format("w.sum().backward()")).stdout
    assert "1000 samples take" in kernel.run(fit.format("w.sum()")).stdout


def test_fit_batch_does_not_ask_for_a_clean_that_would_free_nothing(kernel):
    kernel.run("def step(n): mib(scaled(1000) * n)\nstep(99)", check=False)
    output = kernel.run("%gpumem clean\nimport jupyter_gpumem; jupyter_gpumem.fit_batch(step);")
    assert "clean" not in output.stdout


def test_fit_batch_names_a_traceback_that_is_in_its_way(kernel):
    kernel.run("def step(n): held = mib(scaled(4000)); mib(scaled(1000) * n)\nstep(9)", check=False)
    failed = kernel.run("import jupyter_gpumem; jupyter_gpumem.fit_batch(step)", check=False)
    assert "jupyter_gpumem.clean()" in failed.error
    kernel.run("jupyter_gpumem.clean();")
    assert "traceback" not in kernel.run("jupyter_gpumem.fit_batch(step);").stdout


@pytest.mark.simulated
def test_fit_batch_is_not_fooled_by_cudnns_search(machine):
    kernel = machine.kernel(SIMGPU_CUDNN_FFT_MIB=3000)
    kernel.run("""
        net = nn.Conv2d(16, 16, 3, padding=1).cuda()
        def step(n): net(torch.empty(n, 16, 256, 256, device="cuda")).sum().backward()
    """)
    plain = fit(kernel, "step")[0]
    kernel.run("torch.backends.cudnn.benchmark = True; step(3)")
    assert kernel.last_cell()["devices"][0]["peak"] > 3000 * MIB
    assert fit(kernel, "step")[0] == pytest.approx(plain, rel=0.03)
    assert kernel.value("fit.trials[0].peak") < 100 * MIB


@pytest.mark.simulated
def test_fit_batch_does_not_count_what_spills_into_host_ram(machine):
    kernel = machine.kernel(SIMGPU_SPILL_MIB=20_000)
    machine.neighbour(3000)
    kernel.run("def step(n): mib(n * n + 1)")
    assert 55 <= fit(kernel, "step")[0] <= 65  # the square root of 4,336 MiB


PARALLEL = """
import jupyter_gpumem
def train(wrap, outputs):
    layers = [m for _ in range(6) for m in (nn.Linear(4096 // 2, 2048), nn.Tanh())]
    model = wrap(nn.Sequential(*layers, nn.Linear(2048, outputs)).cuda())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        model(torch.ones(24_000, 2048).cuda()).square().mean().backward(); optimizer.step()
"""


def peaks_and_warning(kernel, cell):
    output = kernel.run(cell)
    record = kernel.last_cell()
    assert [w["kind"] for w in record["warnings"]] in ([], ["imbalance"])
    warning = "".join(w["message"] for w in record["warnings"])
    return [device["peak"] for device in record["devices"]], warning, output


@pytest.mark.needs(mib=7000, cards=2)
def test_the_suggested_share_lowers_the_highest_peak(machine):
    kernel = machine.kernel(SIMGPU_MIB="8192,8192")
    kernel.run(PARALLEL)
    even, warning, output = peaks_and_warning(kernel, "train(nn.DataParallel, 10)")
    assert "uses the most memory on its first GPU" in output.text
    share = re.search(r"first_share=([\d.]+)", warning)[1]
    cell = f"train(lambda m: jupyter_gpumem.BalancedDataParallel(m, {share}), 10)"
    balanced, warning, _ = peaks_and_warning(kernel, cell)
    assert max(balanced) < 0.93 * max(even) and warning == ""
    _, warning, _ = peaks_and_warning(kernel, "train(nn.DataParallel, 12_000)")
    assert "inside `forward`" in warning and "first_share" not in warning

    kernel.run("""
        class Echo(nn.Module):
            def forward(self, x, extra): return x, extra["y"], torch.tensor([len(x)] * 3).to(x.device)
        x = torch.arange(40.0).view(10, 4)
        a, b, sizes = jupyter_gpumem.BalancedDataParallel(Echo(), 0.3)(x, extra={"y": -x, "n": 1})
    """)
    assert kernel.value("[a.cpu().equal(x), b.cpu().equal(-x), sizes.cpu()[::3].tolist()]") == [
        True,
        True,
        [3, 7],
    ]


@pytest.mark.needs(mib=4000, cards=2, pids=True)
def test_data_parallel_on_a_full_gpu_0(machine):
    machine.env["SIMGPU_MIB"] = "8192,8192"
    neighbour = machine.neighbour(scaled(5000))
    _, warning, _ = peaks_and_warning(
        machine.kernel(), "nn.DataParallel(nn.Linear(8, 8).cuda())(torch.ones(8, 8));"
    )
    held, total = machine.on_cards()[neighbour.pid], machine.nvml()["total"]
    assert f"other processes hold {in_words(held)} of its {in_words(total)}" in warning
