"""The warning for an `empty_cache()` that gave nothing back."""

import pytest
from support import snapshots
from support.machine import MIB


def warnings_in(output):
    return [text for text in output.shown if "empty_cache()" in text]


@pytest.mark.parametrize(
    "call",
    [
        "torch.cuda.empty_cache()",
        pytest.param("torch.accelerator.empty_cache()", marks=pytest.mark.since_torch(2, 9)),
        "tidy = torch.cuda.memory.empty_cache; tidy()",
        "for _ in range(1000): torch.cuda.empty_cache()",
        "t = threading.Thread(target=lambda: torch.cuda.empty_cache()); t.start(); t.join()",
        "torch.compile(lambda: torch.cuda.empty_cache(), backend='eager')()",
    ],
)
def test_one_warning_names_the_live_tensors(kernel, call):
    made = kernel.run("weights = mib(500)")
    output = kernel.run(call)
    (warning,) = warnings_in(output)
    assert "freed nothing: 500 MiB on GPU 0 is still held" in warning
    assert "weights" in warning and f"In[{made.count}]" in warning and "%gpumem" in warning
    assert output.stderr == ""
    assert [each["kind"] for each in kernel.last_cell()["warnings"]] == ["empty_cache"]


@pytest.mark.parametrize(
    "cell",
    [
        "x = mib(500); del x; torch.cuda.empty_cache()",
        "kept = mib(500); mib(100); torch.cuda.empty_cache()",
        "small = mib(60); torch.cuda.empty_cache()",
        "torch.cuda.empty_cache(); x = mib(500)",
        "x = mib(500)\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): y = x[:9] + 1",
    ],
)
def test_no_warning(kernel, cell):
    assert warnings_in(kernel.run(cell)) == []


def test_it_is_not_repeated_until_the_cause_changes(kernel):
    kernel.run("first = mib(500)")
    assert warnings_in(kernel.run("torch.cuda.empty_cache()"))
    assert not warnings_in(kernel.run("torch.cuda.empty_cache()"))
    assert [each["shown"] for each in kernel.last_cell()["warnings"]] == [False]
    assert warnings_in(kernel.run("second = mib(900); torch.cuda.empty_cache()"))


def test_hidden_references_draw_it_even_when_the_call_freed_much(kernel):
    shown = kernel.run("mib(100)")
    (warning,) = warnings_in(kernel.run("mib(900); torch.cuda.empty_cache()"))
    assert f"Out[{shown.count}]" in warning and "%gpumem clean" in warning


def test_it_leads_with_what_keeps_the_deleted_model(kernel):
    kernel.run("data = mib(600)")
    kernel.run("model = nn.Linear(4096, 8192, device='cuda')")
    kernel.run("optimizer = torch.optim.SGD(model.parameters(), lr=1)")
    (warning,) = warnings_in(kernel.run("del model; torch.cuda.empty_cache()"))
    first, second = warning.splitlines()[1:3]
    assert "optimizer" in first and "deleted model" in first and "data" in second
    snapshots.check("warning_deleted", warning.splitlines()[0], {r"\d+ MiB": "SIZE"})


TRAINED = """
model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048)).cuda()
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(8, 2048, device="cuda")).sum().backward(); optimizer.step()
"""


@pytest.mark.parametrize(
    ("made", "deletion", "holder"),
    [
        (TRAINED, "del model", "optimizer"),
        (TRAINED, "model = None", "optimizer"),
        (TRAINED, "here = %pwd\ndel model; model = nn.Linear(2, 2)", "optimizer"),
        (TRAINED, "for name in ['model']: globals().pop(name)", "optimizer"),
        ("pass", TRAINED + "del model", "optimizer"),
        ("pass", "x = mib(30); kept = [x]; del x", "kept"),
        ("x = mib(30); best = x", "del best", "x"),
        ("runs = {'a': mib(30), 'b': 1}; x = runs['a']", "del runs['a']", "x"),
        (
            "import argparse; job = argparse.Namespace(data=mib(30)); queue = [job]",
            "del job",
            "queue",
        ),
    ],
)
def test_what_was_just_deleted_draws_it_whatever_the_call_freed(kernel, made, deletion, holder):
    kernel.run(made)
    (warning,) = warnings_in(kernel.run(f"{deletion}\nmib(900); torch.cuda.empty_cache()"))
    assert "You deleted `" in warning and f"  {holder}" in warning.splitlines()[1]
    assert not warnings_in(kernel.run("mib(900); torch.cuda.empty_cache()"))


@pytest.mark.parametrize(
    ("made", "deletion"),
    [
        (TRAINED, "del model, optimizer; gc.collect()"),
        (TRAINED, "del optimizer; gc.collect()"),
        (TRAINED + "state = model.state_dict()", "del state"),
        ("pass", "x = mib(30); kept = [x]; kept.clear(); kept.append(mib(30)); del x"),
        (
            "class Job:\n    def __init__(self, x): self.net = nn.Linear(2048, 2048).cuda()",
            "x = mib(30); job = Job(x); del x",
        ),
        ("data = mib(300); batch = data[:2**25]", "del batch"),
        (TRAINED + "out = model(torch.ones(9000, 2048, device='cuda'))", "del out"),
        (
            "pass",
            TRAINED
            + "import copy; twin = copy.deepcopy(model); del model, optimizer; gc.collect()",
        ),
    ],
)
def test_a_deletion_that_worked_draws_none(kernel, made, deletion):
    kernel.run(made)
    assert not warnings_in(kernel.run(f"{deletion}\nmib(900); torch.cuda.empty_cache()"))


def test_it_has_at_most_ten_lines(kernel):
    kernel.run("\n".join(f"v{i} = mib(30)" for i in range(20)))
    (warning,) = warnings_in(kernel.run("torch.cuda.empty_cache()"))
    assert len(warning.splitlines()) <= 10 and "%gpumem why" in warning


def test_fragmentation_and_its_next_step(kernel):
    kernel.run("mib(1000); small = torch.arange(2**19, dtype=torch.int32).cuda()")
    (warning,) = warnings_in(kernel.run("torch.cuda.empty_cache()"))
    assert "998 MiB is lost to fragmentation" in warning and "%gpumem compact small" in warning
    predicted = kernel.json("compact small --dry-run")["freed"]
    assert kernel.json("compact small")["freed"] == predicted == 980 * MIB
    assert kernel.value("[small.is_cuda, small.cpu()[-1].item()]") == [True, 2**19 - 1]


def test_graph_pools(kernel):
    kernel.run("graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): mib(400).add_(1)")
    (warning,) = warnings_in(kernel.run("torch.cuda.empty_cache()"))
    assert "400 MiB is in the private pool of the CUDA graph `graph`" in warning
    assert "`graph.reset()`" in warning


def test_only_the_context_is_left(kernel):
    kernel.run("mib(500); torch.cuda.empty_cache()")
    (warning,) = warnings_in(kernel.run("torch.cuda.empty_cache()"))
    assert "only the CUDA context" in warning and "%gpumem release" in warning
    snapshots.check("warning_context", warning, {r" \([\d.]+ [MG]iB\)": ""})


def test_a_call_that_came_before_the_del(kernel):
    (warning,) = warnings_in(kernel.run("x = mib(500); torch.cuda.empty_cache(); del x"))
    assert "500 MiB was still in use during the call" in warning
