"""`clean`, `free`, `detach`, `offload` and `compact`."""

import pytest
from support import snapshots
from support.machine import MIB

GRAPH = "w = torch.ones(1024, device='cuda', requires_grad=True)\n"


def run_after_dry_run(kernel, command):
    before = kernel.allocated()
    predicted = kernel.json(f"{command} --dry-run")
    assert kernel.allocated() == before
    done = kernel.json(command)
    assert {**predicted, "dry_run": False} == done
    assert done["allocated_freed"] == before - kernel.allocated()
    return done


def test_clean_drops_only_the_history_that_holds_gpu_memory(kernel):
    plain = kernel.run("[1, 2, 3]")
    shown = kernel.run("mib(200)")
    kernel.run("mine = mib(100)")
    done = run_after_dry_run(kernel, "clean")
    assert (done["dropped"], done["allocated_freed"]) == ([f"Out[{shown.count}]"], 200 * MIB)
    assert kernel.value(f"[Out[{plain.count}], _{plain.count}, len(Out)]") == [
        [1, 2, 3],
        [1, 2, 3],
        1,
    ]
    kernel.run("'the underscore still follows'")
    assert kernel.value("_") == "the underscore still follows"


def test_clean_says_that_debug_ends(kernel):
    kernel.run("def f(x): 1 / 0\nf(mib(100))", check=False)
    assert "%debug" in kernel.run("%gpumem clean").text
    assert kernel.allocated() == 0


def test_freed_is_less_when_a_small_block_pins_the_segment(kernel):
    kernel.run("mib(500); small = mib(2); large = mib(400)")
    done = run_after_dry_run(kernel, "free large")
    assert (done["allocated_freed"], done["freed"]) == (400 * MIB, 0)


def test_free_takes_its_own_hidden_references_and_no_others(kernel):
    other = kernel.run("mib(50)")
    kernel.run("x = mib(100)")
    view = kernel.run("x[:3]")
    done = run_after_dry_run(kernel, "free x")
    assert (done["dropped"], done["allocated_freed"]) == (["x", f"Out[{view.count}]"], 100 * MIB)
    assert kernel.value("list(Out)") == [other.count]


def test_free_names_what_else_holds_it(kernel):
    kernel.run("x = mib(100); best = {'x': x}")
    done = run_after_dry_run(kernel, "free x")
    assert (done["freed"], done["still_held_by"]) == (0, [{"path": "best", "bytes": 100 * MIB}])


def test_free_says_which_other_values_go_too(kernel):
    kernel.run("""
        import types
        def run(): return {"outputs": mib(2), "accuracy": 0.9, "best": {"w": mib(2), "epoch": 3}}
        runs, history = {"a": run(), "b": run()}, [run(), run()]
        job = types.SimpleNamespace(last=run(), name="job", _secret=1, cache=mib(2))
        model, alias = nn.Linear(1024, 1024).cuda(), runs["b"]
    """)
    shown = f"Out[{kernel.run('run()').count}]"
    for path in ("runs['a']", 'runs["a"]', "history[-1]", "history[*]", "job.last", shown):
        text = kernel.run(f"%gpumem free {path} --dry-run").text
        assert f"would also delete `{path}['accuracy']` and `{path}['best']['epoch']`.\n" in text
    # These have nothing else in them, or only a model's settings, or live on under another name.
    for path in ("runs['a']['outputs']", "job.cache", "job.name", "model", "runs['b']"):
        assert "also delete" not in kernel.run(f"%gpumem free {path} --dry-run").text
    assert (
        "also deleted `job.last['accuracy']` and `job.name`." in kernel.run("%gpumem free job").text
    )
    kernel.run("log = [mib(2), *range(5000)]")
    assert "`log[8]` and more." in kernel.run("%gpumem free log").text
    kernel.run("def fail(x): 1 / 0\nfail(mib(2))", check=False)
    assert "also delete" not in kernel.run('%gpumem free "last traceback"').text


def test_the_wording_of_the_reports(kernel):
    kernel.run("""
        runs = {"a": {"outputs": mib(100), "accuracy": 0.9}}
        x = mib(60); best = [x]; part = mib(200)[: 20 * 2**20]
        net = nn.Sequential(nn.Linear(2048, 2048, False), nn.Linear(2048, 2048, False)).cuda()
        w = rows(12).requires_grad_(); w.grad = gradient = rows(12)
        pair = (mib(12),)
    """)
    kernel.run("iter([mib(40)])")  # Printing a tensor itself would allocate more.
    transcript = []
    for command in (
        *("clean --dry-run", "clean", "free runs['a']", "free x", "free pair[0]", "compact part"),
        *("offload net[0]", "offload gradient", "resume", "park", "park", "resume part", "resume"),
    ):
        output = kernel.run(f"%gpumem {command}", check=False)
        # A slow machine shows a line of progress before the report.
        reports = [text for text in output.shown if not text.endswith("…")] or [output.stderr]
        transcript.append(f"> %gpumem {command}\n{reports[0].strip()}\n")
    varying = {r"GPU \d+( \(cuda:\d\))?": "GPU N", r"(?<=unchanged: ).*": "REASON"}
    snapshots.check("moves", "\n".join(transcript), varying)


def test_a_wrong_name_deletes_nothing(kernel):
    kernel.run("model = mib(100); other = 1")
    assert "Did you mean model?" in kernel.run("%gpumem free other modle", check=False).stderr
    assert kernel.value("other") == 1


@pytest.mark.since_torch(2, 10)
def test_detach_keeps_values_and_identity(kernel):
    kernel.run(GRAPH + "losses = [(rows(100) * w).sum(0) for _ in range(2)]; last = losses[-1]")
    kernel.run("with torch.no_grad(): last.copy_(torch.arange(1024.0))")
    assert run_after_dry_run(kernel, "detach losses")["allocated_freed"] == 200 * MIB
    checks = (
        "[last is losses[1], last.grad_fn, last.is_cuda, last.cpu()[7].item(), w.requires_grad]"
    )
    assert kernel.value(checks) == [True, None, True, 7, True]


@pytest.mark.since_torch(2, 10)
def test_detach_names_another_output_of_the_same_graph(kernel):
    kernel.run(GRAPH + "loss = (rows(100) * w).sum(); double = loss * 2")
    assert [h["path"] for h in run_after_dry_run(kernel, "detach loss")["still_held_by"]] == [
        "double"
    ]
    assert kernel.json("why")["holders"][0]["fix"] == "%gpumem detach double"


def test_offload_keeps_values_aliasing_and_training(kernel):
    kernel.run("""
        base = torch.arange(2.0**20).cuda(); both = [base, base[8:16]]
        model = nn.Linear(2048, 2048).cuda()
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        model.weight.sum().backward(); optimizer.step()
    """)
    run_after_dry_run(kernel, "offload both model optimizer")
    assert kernel.allocated() == 0
    kernel.run("both[1][0] = -1; model(torch.ones(2048)).sum().backward(); optimizer.step()")
    assert kernel.value("base[7:10].tolist()") == [7, -1, 9]


def test_compact_needs_no_room_on_a_full_card(kernel):
    room = (kernel.value("torch.cuda.mem_get_info()[0]") // MIB - 130) // 2 * 2
    kernel.run(f"big = mib({room}); part = big[: 200 * 2**20]; del big")
    kernel.run("part[:16] = torch.arange(16, dtype=torch.uint8)")
    assert run_after_dry_run(kernel, "compact part")["freed"] == (room - 200) * MIB
    assert kernel.value("[part.is_cuda, part[:16].cpu().tolist()]") == [True, list(range(16))]


def test_compact_keeps_a_views_gradient(kernel):
    kernel.run("x = rows(100)[0].requires_grad_(); x.grad = torch.arange(1024.0).cuda()")
    assert kernel.json("compact x")["allocated_freed"] > 99 * MIB
    assert kernel.value("[x.requires_grad, x.grad.cpu()[5].item()]") == [True, 5]
