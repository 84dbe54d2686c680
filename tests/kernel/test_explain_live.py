"""Errors raised in a real kernel, by the real allocator."""

import json

import pytest
from support.card import card, scaled
from support.machine import MIB

from jupyter_gpumem.units import size

pytestmark = pytest.mark.cuda

# It leaves as much of any card as the simulated one has, so that the rest fits in RAM.
BALLAST = "ballast = mib(max(0, scaled(7636) - 7636))"
DEEP = """
model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(2048, 2048, bias=False), nn.Tanh()))).cuda()
optimizer = torch.optim.Adam(model.parameters())
def step(n):
    loss = model(torch.ones(n, 2048, device="cuda")).sum()
    loss.backward(); optimizer.step()
step(1)
"""


def fail(kernel, cell):
    output = kernel.run(cell, check=False)
    assert output.status == "error" and len(output.shown[0].splitlines()) <= 26
    return output, kernel.json("explain")


@pytest.mark.since_torch(2, 10)
def test_the_split_is_from_the_moment_of_failure(kernel):
    kernel.run(DEEP)
    leftover = scaled(500) * 2
    kernel.run(f"mib({leftover})")
    # Room for the nine activations of the forward pass, and not for the first of backward.
    kernel.run("torch.cuda.empty_cache()")
    activation = int(kernel.value("torch.cuda.mem_get_info()[0]") / 9.4 / MIB) // 2 * 2
    output, found = fail(kernel, f"step({activation * 128})")
    assert "OutOfMemoryError" in output.error and "backward" in output.error
    assert (found["family"], found["cause"]) == ("cuda_oom", "tensors")
    split = {part: n // MIB for part, n in found["split"].items()}
    assert split == {"parameters": 128, "gradients": 128, "optimizer_state": 256, "leftovers": leftover,
                     "activations": pytest.approx(9 * activation, abs=card().workspaces + 3)}  # fmt: skip
    saves = [each["saves"] for each in found["remedies"]]
    advice = " ".join(found["advice"])
    assert leftover * MIB in saves and found["holders"][0]["bytes"] > 0
    assert "batch" in found["summary"] and "checkpoint" in advice and "no_grad" not in advice


@pytest.mark.since_torch(2, 10)
def test_eval_mode_with_a_graph_and_what_the_traceback_holds(kernel):
    kernel.run(DEEP)
    output, found = fail(
        kernel, "model.eval(); model(torch.ones(scaled(128_000), 2048, device='cuda'))"
    )
    assert "no_grad" in found["remedies"][0]["edits"][0]["new"] and "eval mode" in output.text
    assert "checkpoint" not in " ".join(found["advice"])
    workspaces = kernel.json("why")["unexplained"]
    assert (
        kernel.json("clean")["allocated_freed"] - workspaces
        == found["traceback_holds"]
        > scaled(5000) * MIB
    )


@pytest.mark.parametrize(
    "cell",
    [
        "model = nn.Sequential(*(nn.Linear(8192, 8192, device='meta') for _ in range(scaled(36)))).to_empty(device='cuda')",
        "model = nn.Sequential(*(nn.Linear(4096, 4096, device='cuda') for _ in range(scaled(40))))\n"
        "model(torch.ones(1, 4096, device='cuda')).sum().backward()\n"
        "torch.optim.Adam(model.parameters()).step()",
    ],
    ids=["moving", "optimizer"],
)
def test_no_batch_size_helps_where_the_weights_do_not_fit(kernel, cell):
    _, found = fail(kernel, cell)
    assert "no batch size will help" in found["summary"]
    assert "smaller batch" not in " ".join(found["advice"])


@pytest.mark.parametrize(
    ("cell", "family", "cause"),
    [
        ("mib(10**7)", "cuda_oom", "request_exceeds_card"),
        (
            "mib(scaled(7000)); a, b, c = mib(scaled(3000)), mib(2), mib(scaled(3000))\n"
            "del a, c; mib(scaled(5000))",
            "cuda_oom",
            "fragmentation",
        ),
        ("mib(1, card=99)", "invalid_device", None),
        ("torch.ones(2) + torch.ones(2).cuda()", "device_mismatch", None),
        ("nn.DataParallel(nn.Linear(2, 2)).weight", "dataparallel_attribute", None),
        ("torch.empty(2**50)", "host_oom", None),
    ],
)
def test_families(kernel, cell, family, cause):
    _, found = fail(kernel, cell)
    assert (found["family"], found["cause"]) == (family, cause)


@pytest.mark.parametrize("cell", ["1 / 0", "torch.ones(2, requires_grad=True).backward()", "x = ("])
def test_an_unrelated_error_gets_no_diagnosis(kernel, cell):
    assert kernel.run(cell, check=False).shown == []
    assert kernel.json("explain")["family"] is None


@pytest.mark.needs(mib=3000, cards=2, pids=True)
@pytest.mark.long
def test_a_neighbour_a_freer_card_and_a_limit(machine):
    machine.env["SIMGPU_MIB"] = "8192,8192"
    kernel, neighbour = machine.kernel(), machine.neighbour(scaled(5400))
    kernel.run("x = mib(10)")
    _, found = fail(kernel, "mib(scaled(3000))")
    assert found["cause"] == "outside_pytorch"
    held = size(machine.on_cards()[neighbour.pid])
    assert f"(pid {neighbour.pid}) holds {held}" in found["summary"]
    freest = max(kernel.json()["devices"], key=lambda each: each["free"])
    assert f"GPU {freest['index']} has {size(freest['free'])} free" in found["advice"][1]
    assert freest["free"] == pytest.approx(machine.nvml(freest["nvml_index"])["free"], rel=0.001)
    _, found = fail(
        kernel, "torch.cuda.set_per_process_memory_fraction(0.1, 1); mib(scaled(3000), card=1)"
    )
    assert found["cause"] == "limit"


def test_explain_says_which_cell_it_speaks_of(kernel):
    failed = kernel.run("mib(10**7)", check=False)
    kernel.run("1 / 0", check=False)
    assert kernel.json("explain")["cell"] == failed.count
    assert f"In[{failed.count}]" in kernel.run("%gpumem explain").text.splitlines()[0]
    assert kernel.run("x = 1").shown == []


@pytest.mark.needs(mib=7000)
def test_an_error_that_is_being_handled_is_diagnosed_in_full(kernel):
    kernel.run(f"old = mib(5000); {BALLAST}")
    kernel.run("""
        import jupyter_gpumem
        try: mib(5000), ballast
        except torch.OutOfMemoryError: found = jupyter_gpumem.explain()
    """)
    assert "offload old" in kernel.value("found.remedies[0].code")
    assert kernel.value("[each for each in gc.callbacks if 'Failure' in repr(each)]") == []


def test_a_second_try_does_not_blame_the_first_ones_traceback(kernel):
    kernel.run(DEEP)
    cell = "step(scaled(200_000))"
    for _ in range(2):
        _, found = fail(kernel, cell)
        assert "is too large" in found["summary"]
    assert "the first one's traceback" in kernel.run("%gpumem explain").text


@pytest.mark.parametrize(
    "use",
    [
        "def score(): return other.sum()\nx = mib(scaled(4000)); score()",
        "x = mib(scaled(4000))\nif False: other = None\nprint(other)",
        "x = mib(scaled(4000))\n%time other.sum()",
        "x = mib(scaled(4000)); other = other[:1]",
        "x = mib(scaled(4000))\ndef later(): return other\nlater()",
        "x = mib(scaled(4000))\nclass Later: other = 1\nother.sum()",
        "x = mib(scaled(4000)); steered(x)",
        "n = len(other)\nother = mib(scaled(4000))",
        "x = mib(scaled(4000))\nother[0] = x[0]",
        "x = mib(scaled(4000))\nfor other in []: pass\nother.sum()",
        "def timed(f): return lambda: f()\n@timed\ndef go(): return other\nx = mib(scaled(4000))\ngo()\nother = None",
        "x = mib(scaled(4000)); globals()['other'].sum()",
        "class Judge:\n    @torch.no_grad()\n    def __call__(self): return other\njudge = Judge()\nx = mib(scaled(4000)); judge()",
    ],
)
def test_no_remedy_takes_what_the_cell_goes_on_to_use(kernel, use):
    kernel.run("other, steered = mib(scaled(4000)), nn.Identity()")
    if "steered" in use:
        kernel.run("steered.register_forward_hook(lambda *_: other);")
    _, found = fail(kernel, use)
    assert found["remedies"]
    for number in range(len(found["remedies"])):
        preview = kernel.run(f"%gpumem fix {number + 1} --dry-run").text
        assert "other" not in preview.partition("+ %%gpuspill")[0]


@pytest.mark.needs(mib=7000)
@pytest.mark.parametrize("cell", ["kept.append(1)\nx = {}\nkept = []", "x = {}\ndel kept"])
def test_what_the_cell_only_adds_to_or_deletes_may_move_but_must_stay(kernel, cell):
    kernel.run(f"kept = [mib(500) for _ in range(8)]; {BALLAST}")
    _, found = fail(kernel, cell.format("mib(4000), ballast"))
    assert found["remedies"][0]["code"].endswith("%gpumem offload kept")


@pytest.mark.simulated
def test_what_the_cell_adds_to_is_not_deleted_where_ram_is_short(machine):
    kernel = machine.kernel(SIMGPU_RAM_MIB=2000)
    kernel.run("kept = [mib(500) for _ in range(8)]")
    _, found = fail(kernel, "kept.append(1)\nx = mib(4000)")
    assert found["remedies"] and "free" not in str([each["code"] for each in found["remedies"]])


@pytest.mark.parametrize(
    "cell",
    [
        "def run(x):\n    outs = []\n    for n in range(99): outs.append(model(x).relu())\n"
        "    return torch.stack(outs).mean()\nloss = run(rows(scaled(200)))\nloss.backward()",
        "z = torch.stack([model(rows(scaled(200))).mean(0) for n in range(99)])\nmodel(z).sum().backward()",
        "outs = [model(rows(scaled(200))) for n in range(99)]\nsum(outs).sum().backward()",
    ],
)
def test_what_training_differentiates_is_not_to_be_detached(kernel, cell):
    kernel.run("model = nn.Linear(1024, 1024).cuda()")
    output, _ = fail(kernel, cell)
    assert "detach" not in output.text and "keeps" not in output.text


def test_another_librarys_training_loop_is_not_told_no_grad(kernel):
    kernel.run(DEEP)
    kernel.run("""
        library = {}
        exec(compile("def fit(model, x): return model(x)", "site-packages/loop.py", "exec"), library)
    """)
    output, _ = fail(
        kernel, "library['fit'](model, torch.ones(scaled(128_000), 2048, device='cuda'))"
    )
    assert "no_grad" not in output.text and "is too large" in output.text


def test_a_very_deep_expression_breaks_no_later_diagnosis(kernel):
    kernel.run("for n in range(1): y = None; y = " + "+".join(["n"] * 400))
    assert fail(kernel, "mib(10**7)")[1]["remedies"]


def test_a_diagnosis_keeps_nothing_alive_and_runs_no_code(kernel):
    kernel.run("""
        calls = []
        class Watchful(nn.Linear):
            def __getattr__(self, name):
                if "gpumem" in sys._getframe(1).f_code.co_filename: calls.append(name)
                return super().__getattr__(name)
        def run():
            model, kept = Watchful(1024, 1024).cuda(), []
            while True: kept.append(model(rows(200)).detach())
        gc.disable()
    """)
    output, _ = fail(kernel, "run()")
    assert "`kept` in `run()`" in output.text and kernel.value("calls") == []
    kernel.run("%gpumem clean")
    assert kernel.allocated() == 0


def test_a_pasted_error_is_not_expanded_or_run(kernel):
    cell = "%%gpumem explain --json\n{1/0} $x RuntimeError: CUDA error: invalid device ordinal"
    assert json.loads(kernel.run(cell).stdout)["family"] == "invalid_device"


def test_explain_reads_a_file(kernel, tmp_path):
    (tmp_path / "my job.log").write_text("RuntimeError: CUDA error: out of memory")
    assert kernel.json(f"explain '{tmp_path}/my job.log'")["family"] == "driver_oom"
    assert "No such file" in kernel.run("%gpumem explain nothing.log", check=False).stderr
