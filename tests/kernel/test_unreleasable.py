"""Memory that no tensor holds: pools, fragmentation, and PyTorch's other caches."""

import pytest
from support.machine import MIB

CAPTURE = "with torch.cuda.graph({}): mib(400).add_(1)"
MULTIPLY = "a = torch.ones(64, 64, device='cuda'); a @ a; del a"


def reserved(kernel):
    return kernel.value("torch.cuda.memory_reserved()")


@pytest.mark.parametrize(
    ("cell", "reason", "held_by"),
    [
        (
            "graphs = {8: torch.cuda.CUDAGraph()}\n" + CAPTURE.format("graphs[8]"),
            "cuda_graph",
            ["graphs[8]"],
        ),
        (
            "graph = torch.cuda.CUDAGraph()\n" + CAPTURE.format("graph") + "\ndel graph",
            "unowned_pool",
            [],
        ),
        (
            "pool = torch.cuda.MemPool()\nwith torch.cuda.use_mem_pool(pool): mib(400)",
            "mem_pool",
            ["pool"],
        ),
        ("mib(420); small = [mib(2)]", "fragmentation", ["small[0]"]),
    ],
)
def test_why_names_it_and_its_fix_frees_it(kernel, cell, reason, held_by):
    kernel.run(cell)
    (entry,) = kernel.json("why")["unreleasable"]
    assert (entry["reason"], entry["held_by"]) == (reason, held_by) and entry["bytes"] >= 400 * MIB
    assert "unused but cannot be released" in kernel.run("%gpumem why").text
    kernel.run(entry["fix"])
    assert reserved(kernel) <= 22 * MIB and kernel.json("why")["unreleasable"] == []


def test_clean_clears_workspaces_plans_and_pinned_memory(kernel):
    kernel.run(f"{MULTIPLY}; torch.fft.fft(rows(1)); torch.empty(2**24, pin_memory=True);")
    (part,) = kernel.json("why")["unexplained_parts"]
    assert part["fix"] == "%gpumem clean"
    assert kernel.json("clean --dry-run")["allocated_freed"] == part["bytes"]
    assert "64.0 MiB of pinned RAM" in kernel.run("%gpumem clean").text
    assert kernel.value("torch.backends.cuda.cufft_plan_cache[0].size") == reserved(kernel) == 0
    kernel.run(MULTIPLY)


def test_workspaces_stay_while_a_graph_may_use_them(kernel):
    kernel.run("""
        a = torch.ones(64, 64, device="cuda"); a @ a; graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph): b = a @ a
    """)
    before = kernel.allocated()
    (part,) = [
        each for each in kernel.json("why")["unexplained_parts"] if each["reason"] == "cublas"
    ]
    assert part["fix"] == "" and "a CUDA graph may use them" in part["advice"]
    kernel.run("%gpumem clean\ngraph.replay()")
    assert kernel.allocated() == before


def test_workspaces_stay_while_a_thread_may_use_them(kernel):
    kernel.run(f"{MULTIPLY}; stop = threading.Event()")
    kernel.run("worker = threading.Thread(target=lambda: stop.wait()); worker.start()")
    freed = kernel.json("clean")["allocated_freed"]
    kernel.run("stop.set(); worker.join()")
    assert freed == 0 < kernel.json("clean")["allocated_freed"]


@pytest.mark.parametrize(("size", "fix"), [(4, ""), (100, "%gpumem release --keep")])
def test_release_is_offered_only_for_much_and_says_what_it_costs(kernel, size, fix):
    kernel.run(f"capsule = torch.utils.dlpack.to_dlpack(mib({size}))")
    (part,) = kernel.json("why")["unexplained_parts"]
    assert part["fix"] == fix and ("ends the kernel" in part["advice"]) == bool(fix)
