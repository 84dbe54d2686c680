"""What `%%gpuwatch` says of the peak."""

import json
import re
from itertools import pairwise

import pytest
from support import snapshots
from support.machine import MIB

EMPTY = "torch.empty({} * 2**20, dtype=torch.uint8, device='cuda')"
MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024)) for _ in range(2))
        self.head = nn.Linear(1024, 8192, bias=False)
    def forward(self, x):
        for block in self.blocks: x = block(x)
        return self.head(x).log_softmax(-1).sum()
def batch(n): return torch.ones(1, n, 1024, device="cuda")
"""
WEIGHTS = 64  # MiB, less the biases
# The chart and the change in CPU RAM vary. The footer and the holders have tests of their own.
VARYING = {
    r"(?s)\A.*?(?=In\[\d+\] took)": "",
    r"(?s)^  GPU 0   █ allocated.*?└.*?\n.*?\n": "  CHART\n",
    r"RAM changed by .*B": "RAM changed by SIZE",
    r"(?<=still on the GPU\n)(  .*%gpumem.*\n?)+": "  HOLDERS\n",
}


def watch(kernel, body, flags="", check=True):
    output = kernel.run(f"%%gpuwatch --json {flags}\n{body}", check=check)
    report = json.loads(output.stdout)
    for device in report["devices"]:
        if found := device["at_peak"]:
            assert sum(found["roles"].values()) == device["peak"] and not found["roles"]["unknown"]
            assert sum(each["bytes"] for each in found["lines"]) == device["peak"]
    return report


def at_peak(kernel, body, flags=""):
    return watch(kernel, body, flags)["devices"][0]["at_peak"]


def in_mib(sizes):
    return {name: round(n / MIB) for name, n in sizes.items() if n >= MIB}


def spikes(device, above):
    levels = [level for _, level in device["timeline"]]
    return [round(b / MIB) for a, b in pairwise(levels) if a <= above * MIB < b]


def test_when_where_and_by_whose_line(kernel):
    earlier = kernel.run(
        f"old = {EMPTY.format(20)}\ndef validate():\n    return {EMPTY.format(200)}"
    )
    report = watch(kernel, f"""kept = {EMPTY.format(30)}
for step in range(9):
    {EMPTY.format(40)}; time.sleep(0.01)
    if step == 4: began = time.perf_counter(); validate()
del old; ended = time.perf_counter()""")  # fmt: skip
    found = report["devices"][0]["at_peak"]
    assert (found["cell"], found["line"], found["function"]) == (earlier.count, 3, "validate")
    assert (found["called_from"]["cell"], found["called_from"]["line"]) == (report["count"], 4)
    assert 0.05 <= found["seconds"] <= report["seconds"] - 0.04
    assert [(n["cell"], n["line"], n["bytes"] // MIB) for n in found["lines"]] == [
        (earlier.count, 3, 200),
        (report["count"], 1, 30),
        (earlier.count, None, 20),
    ]
    assert in_mib(found["roles"]) == {"other": 230, "earlier": 20}
    assert spikes(report["devices"][0], 60) == [90] * 5 + [250] + [90] * 4
    assert not kernel.value("torch._C._cuda_isHistoryEnabled()")


def test_the_allocators_rounding_is_counted(kernel):
    found = at_peak(kernel, f"len([{EMPTY.format(11)} for _ in range(9)]);")
    assert found["lines"][0]["bytes"] == 9 * 12 * MIB


def test_the_text_of_a_report_by_line(kernel):
    kernel.run(f"old = {EMPTY.format(20)}\ndef validate():\n    return {EMPTY.format(200)}")
    body = f"kept = {EMPTY.format(30)}\nfor _ in range(3): validate()\ntorch.cuda.empty_cache()"
    snapshots.check("gpuwatch_lines", kernel.run(f"%%gpuwatch --lines\n{body}").text, VARYING)


def test_a_cell_that_only_frees(kernel):
    kernel.run("x = mib(20)")
    assert (
        "never rose above the 20.0 MiB that it had at the start"
        in kernel.run("%%gpuwatch\ndel x").text
    )


def test_an_early_peak_and_late_spikes_among_many_allocations(kernel):
    report = watch(kernel, f"""held = {EMPTY.format(10)}
for n in range(250_000):
    torch.empty(9, device="cuda")
    if n == 99: {EMPTY.format(300)}; del held
    if n in (100_000, 200_000): {EMPTY.format(100)}""")  # fmt: skip
    (device,) = report["devices"]
    assert [(n["line"], n["bytes"] // MIB) for n in device["at_peak"]["lines"]] == [
        (4, 300),
        (1, 10),
    ]
    assert spikes(device, 50) == [310, 100, 100] and len(device["timeline"]) < 700


def test_sampling_costs_no_spike_its_peak(kernel):
    """Nor the user theirs, although the sampler resets the counter."""
    kernel.run("""%%gpuwatch
missed = 0
for n in range(1, 20_000):
    torch.empty(n * 512, dtype=torch.uint8, device="cuda")
    missed += torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]["peak"] != n * 512
""")
    assert kernel.value("missed") == 0


@pytest.mark.parametrize(
    ("optimizer", "rows", "expected"),
    [
        (
            "Adam(model.parameters())",
            8,
            {"optimizer_state": 2, "optimizer_step": 1, "gradients": 1},
        ),
        ("SGD(model.parameters(), momentum=0.9)", 8, {"optimizer_state": 1, "gradients": 1}),
        ("Adam(model.parameters())", 2048, {"optimizer_state": 2, "gradients": 0}),
    ],
)
def test_roles_in_a_function_that_leaves_nothing(kernel, optimizer, rows, expected):
    kernel.run(f"""{MODEL}
def train():
    model = Net().cuda(); optimizer = torch.optim.{optimizer}
    for _ in range(3):
        model(batch({rows})).backward(); optimizer.step(); optimizer.zero_grad()
""")
    roles = at_peak(kernel, "train()")["roles"]
    for role, copies in {"parameters": 1, "optimizer_step": 0, **expected}.items():
        assert roles[role] / MIB == pytest.approx(copies * WEIGHTS, abs=2), role
    if rows > 8:  # the log-probabilities, the layers' inputs, and two gradients like the first
        assert in_mib(roles)["activations"] == 64 + 80 and in_mib(roles)["backward"] == 128


def test_roles_of_what_earlier_cells_made(kernel):
    kernel.run(f"""{MODEL}
model, data = Net().cuda(), mib(10); optimizer = torch.optim.Adam(model.parameters())
model(batch(8)).backward(); optimizer.step()
""")
    roles = in_mib(
        at_peak(kernel, "model(batch(512)); del model, optimizer; gc.collect();")["roles"]
    )
    expected = {"parameters": WEIGHTS, "gradients": WEIGHTS, "optimizer_state": 2 * WEIGHTS}
    assert roles.items() >= (expected | {"earlier": 10}).items()


@pytest.mark.parametrize("call", ["y.sum().backward()", "y.backward(g)"])
def test_the_backward_pass_has_the_line_that_called_it(kernel, call):
    kernel.run("w, g = rows(30).requires_grad_(), rows(30)")
    found = at_peak(kernel, f"y = w.sin()\n{call}\ndel y")
    assert found["source"] == call and found["lines"][0]["bytes"] >= 60 * MIB


@pytest.mark.since_torch(2, 10)
def test_layers(kernel):
    kernel.run(f"{MODEL}\nmodel = Net().cuda()")
    layers = at_peak(kernel, "model(batch(2048)).backward()", "--layers")["layers"]
    assert [(n["name"], n["count"], round(n["bytes"] / MIB), round(n["weights"] / MIB)) for n in layers] == [
        ("", 1, 64, 0),  # The model's own forward() made the log-probabilities.
        ("blocks.*.0", 2, 16 + 32, 16),
        ("blocks.*.2", 2, 16 + 16, 16),
        ("blocks.*.1", 2, 32, 0),
        ("head", 1, 32, 32),
    ]  # fmt: skip
    assert kernel.value("[sys.getprofile(), threading.getprofile()]") == [None, None]


@pytest.mark.since_torch(2, 10)
def test_the_text_of_a_report_by_layer(kernel):
    """The model multiplies no matrices, because the size of cuBLAS's workspaces varies."""
    kernel.run("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                pairs = [(nn.Tanh(), nn.ReLU()) for _ in range(10)]
                self.body = nn.Sequential(nn.Embedding(8192, 1024), *sum(pairs, ()))
            def forward(self, x):
                return self.body(x).log_softmax(-1).sum()
        model = Net().cuda(); optimizer = torch.optim.Adam(model.parameters())
    """)
    output = kernel.run("""
        %%gpuwatch --layers
        x = torch.ones(4096, dtype=torch.long, device="cuda")
        for _ in range(3):
            model(x).backward()
            optimizer.step(); optimizer.zero_grad()
    """)
    snapshots.check("gpuwatch_layers", output.text, VARYING)


def test_the_state_of_an_optimizer_that_is_not_pytorchs(kernel):
    """The input and the copy of the weights have the weights' sizes too, but are not state."""
    kernel.run("""
        class Momentum:
            def __init__(self, model): self.model, self.state = model, {}
            def step(self):
                x, y = torch.ones(2048, 1024, device="cuda"), torch.ones(2048, device="cuda")
                (self.model(x).detach().sum() + self.model(x).sum() + y.sum()).backward()
                for weight in self.model.parameters():
                    if weight not in self.state:
                        self.state[weight] = {"average": torch.zeros_like(weight)}
        def train(optimizer):
            best = [weight.detach().clone() for weight in optimizer.model.parameters()]
            for _ in range(4): optimizer.step()
        model = nn.Linear(1024, 2048).cuda()
    """)
    for body in ("train(Momentum(model))", "kept = Momentum(model); train(kept)", "train(kept)"):
        assert in_mib(at_peak(kernel, body)["roles"])["optimizer_state"] == 8, body


def test_layers_that_a_method_calls_in_a_thread(kernel):
    kernel.run("""
        class Task(nn.Module):
            def __init__(self): super().__init__(); self.encoder = nn.Linear(1024, 4096)
            def step(self): return self.encoder(rows(4))
    """)
    body = "thread = threading.Thread(target=Task().cuda().step); thread.start(); thread.join()"
    found = at_peak(kernel, body, "--layers")
    assert [(n["name"], round(n["bytes"] / MIB)) for n in found["layers"]] == [("encoder", 32)]
    assert found["function"] == "step"


@pytest.mark.parametrize("ending", ["1 / 0", "raise KeyboardInterrupt"])
def test_a_cell_that_stops(kernel, ending):
    report = watch(kernel, f"{EMPTY.format(50)}\n{ending}", "--layers --lines", check=False)
    assert not report["ok"] and report["devices"][0]["at_peak"]["line"] == 1
    assert not kernel.value("torch._C._cuda_isHistoryEnabled()")


HISTORY = "[[e['action'], e['size']] for e in torch.cuda.memory._snapshot()['device_traces'][0] if e['action'] == 'alloc']"
RECORD = "torch.cuda.memory._record_memory_history"


@pytest.mark.since_torch(2, 10)
def test_the_users_own_history_is_left_as_it_was(kernel):
    kernel.run(f"{RECORD}(stacks='python'); mib(300);")
    try:
        assert at_peak(kernel, f"{EMPTY.format(50)};", "--layers")["lines"][0]["bytes"] == 50 * MIB
        assert kernel.value(HISTORY) == [["alloc", 300 * MIB], ["alloc", 50 * MIB]]
        kernel.run(f"{RECORD}('state', stacks='python', clear_history=True)")
        report = watch(kernel, "mib(50); mib(2);")
        assert report["devices"][0]["at_peak"] is None and "max_entries" in report["notes"][0]
    finally:
        kernel.run(f"{RECORD}(None)")


def test_a_history_that_the_watched_cell_starts_and_ends(kernel):
    found = at_peak(kernel, f"{EMPTY.format(90)}\n{RECORD}(stacks='python'); mib(2);")
    assert found["line"] == 1 and kernel.value(HISTORY) == [["alloc", 2 * MIB]]
    assert at_peak(kernel, f"mib(4); {RECORD}(None)\n{EMPTY.format(90)};")["line"] == 2
    assert not kernel.value("torch._C._cuda_isHistoryEnabled()")


@pytest.mark.simulated
def test_two_cards_and_a_failure_in_a_kernel_that_has_yet_to_import_pytorch(machine):
    kernel = machine.kernel(torch=False, SIMGPU_MIB="1024,1024")
    assert (
        "did not allocate or free any GPU" in kernel.run("%%gpuwatch --layers\nimport torch").text
    )
    assert not kernel.value("torch.cuda.is_initialized()")
    on_the_second = EMPTY.replace("cuda", "cuda:1")
    assert watch(kernel, f"{on_the_second.format(30)};")["devices"][0]["at_peak"]["line"] == 1
    assert not kernel.value(
        "torch._C._cuda_hasPrimaryContext(0) or 'torch._dynamo' in __import__('sys').modules"
    )
    report = watch(kernel, f"{on_the_second.format(30)}\n{EMPTY.format(50)};")
    assert [device["at_peak"]["line"] for device in report["devices"]] == [2, 1]
    body = f"def f():\n    return {EMPTY.format(300)}, {EMPTY.format(300)}\nf()"
    output = kernel.run(f"%%gpuwatch\n{body}", check=False)
    assert "300 MiB from line 2 in f()" in output.text and "limit, 468 MiB" in output.text
    assert kernel.json("explain")["at_failure"]["lines"][0]["bytes"] == 300 * MIB


def test_a_reset_of_the_counts_and_a_function_named_like_pytorchs(kernel):
    kernel.run(f"for _ in range(5): mib(1)\ndef replicate(): {EMPTY.format(90)}")
    body = "torch.cuda.reset_accumulated_memory_stats(); replicate()\nfor _ in range(6): mib(2)"
    found = at_peak(kernel, body)
    assert found["function"] == "replicate" and in_mib(found["roles"]) == {"other": 90}


@pytest.mark.since_torch(2, 10)
def test_the_shapes_are_those_of_the_peak(kernel):
    kernel.run(f"{MODEL}\nmodel = Net().cuda()")
    body = """torch._C._cuda_setMemoryMetadata("mine"); model(batch(3000))
spare = mib(200); model(batch(2048)).backward()"""
    found = at_peak(kernel, body, "--layers")
    assert {n["name"]: n["output"] for n in found["layers"]}["head"] == [1, 2048, 8192]
    assert kernel.value("torch._C._cuda_getMemoryMetadata()") == "mine"
    kernel.run("torch._C._cuda_setMemoryMetadata('')")


@pytest.mark.simulated
def test_workspaces_that_the_cell_clears_are_known_by_their_odd_size(kernel):
    found = at_peak(kernel, "rows(4) @ rows(4); torch._C._cuda_clearCublasWorkspaces()")
    assert in_mib(found["roles"])["workspaces"] == 8


@pytest.mark.since_torch(2, 10)
def test_what_it_says_of_a_caught_error_and_another_profiler(kernel):
    body = "sys.setprofile(None); mib(2)\ntry: mib(2**20)\nexcept RuntimeError: pass"
    layers, failure = watch(kernel, body, "--layers")["notes"]
    assert "Layers may be incomplete" in layers and "gave up" in failure


def test_a_block_that_is_entered_indirectly_and_reuses_an_address(kernel):
    kernel.run(f"""
        import contextlib, jupyter_gpumem
        a = mib(30)
        with contextlib.ExitStack() as stack:
            w = stack.enter_context(jupyter_gpumem.watch(lines=True))
            del a
            b = {EMPTY.format(30)}
    """)
    assert kernel.value("[w.result.left_behind[0].path, w.result.lines[0].line]") == ["b", 6]


def test_the_users_text_stays_text(kernel):
    output = kernel.run(f"%%gpuwatch --lines\n'<img src=x>' and {EMPTY.format(9)};")
    assert "&lt;img src=x&gt;" in output.html[0] and "<img" not in output.html[0]


def test_a_block_in_a_cell(kernel):
    output = kernel.run(f"""
        import jupyter_gpumem
        {EMPTY.format(90)}
        with jupyter_gpumem.watch(lines=True) as w:
            x = {EMPTY.format(30)}
    """)
    assert kernel.value("[w.result.devices[0].peak, w.result.lines[0].line]") == [30 * MIB, 4]
    assert re.search(r"The block took.*GPU 0  \+30.0 MiB → 30.0 MiB in tensors · peak 90", output.text, re.S)  # fmt: skip
    assert [c["count"] for c in kernel.json("cells")["cells"]].count(output.count) == 1
    assert kernel.json("why")["holders"][0]["origin"] == output.count


@pytest.mark.simulated
def test_cudnns_search_is_named(machine):
    kernel = machine.kernel(SIMGPU_CUDNN_FFT_MIB=1500)
    kernel.run("torch.backends.cudnn.benchmark = True; net = nn.Conv2d(16, 16, 3).cuda()")
    step = "net(torch.empty({}, 16, 128, 128, device='cuda')).sum().backward()"
    roles = in_mib(at_peak(kernel, step.format(4))["roles"])
    assert roles["workspaces"] >= 1500 and roles.get("backward", 0) < 30
    assert "1.46 GiB of that was a workspace" in kernel.run(f"%%gpuwatch\n{step.format(5)}").text
    assert "cudnn.benchmark" not in kernel.run(f"%%gpuwatch\n{step.format(5)}").text
