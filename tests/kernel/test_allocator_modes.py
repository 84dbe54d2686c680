"""Every mode of PyTorch's allocator, and a PyTorch that has changed under us."""

import pytest
from support.machine import MIB

pytestmark = [pytest.mark.cuda, pytest.mark.long]


def test_expandable_segments(machine):
    kernel = machine.kernel(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    kernel.run("a, b, c = mib(33), mib(500), mib(7)")
    predicted = kernel.json("free b --dry-run")
    assert predicted["freed"] == kernel.json("free b")["freed"] == 480 * MIB


def test_cuda_malloc_async(machine):
    kernel = machine.kernel(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert (
        "+100 MiB → 100 MiB in tensors · peak 300 MiB"
        in kernel.run("x = mib(100); mib(200); x").text
    )
    kernel.run("torch.cuda.empty_cache()")
    assert kernel.value("torch.cuda.memory_reserved()") == 128 * MIB
    assert "cannot be named" in kernel.run("del x; torch.cuda.empty_cache()").text
    assert "does not list its allocations" in kernel.run("%gpumem why", check=False).stderr
    assert kernel.json("clean")["allocated_freed"] == 100 * MIB
    # The first cell has the state file written during the second's capture.
    kernel.run("x = mib(1)")
    capture = "with torch.cuda.graph(torch.cuda.CUDAGraph()): x.add_(1); time.sleep(1); "
    kernel.run(f"%%gpuwatch --lines\n{capture}pass")
    assert "capture" in kernel.run(f"{capture}torch.cuda.memory_allocated()", check=False).error


def test_a_capture_and_the_users_memory_history_are_undisturbed(kernel):
    kernel.run("torch.cuda.memory._record_memory_history(); x = mib(100)")
    kernel.run(
        "%%gpuwatch --lines\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): x.add_(1); time.sleep(0.3)"
    )
    assert kernel.json("why")["holders"][0]["path"] == "x"
    sizes = kernel.value("[e['size'] for e in torch.cuda.memory._snapshot()['device_traces'][0]]")
    kernel.run("torch.cuda.memory._record_memory_history(None)")
    assert 100 * MIB in sizes


def test_no_caching(machine):
    kernel = machine.kernel(PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    assert "the GPU memory of each cell is unknown" in kernel.run("x = mib(100)").text
    assert kernel.run("y = mib(100); torch.cuda.empty_cache()").shown == []
    assert kernel.json()["devices"][0]["allocated"] is None
    assert "Cannot tell" in kernel.run("%gpumem why", check=False).stderr


def test_a_pytorch_that_the_search_cannot_use_still_gets_footers(machine):
    kernel = machine.kernel(load=False)
    kernel.run("""
        for name in ("_storage_Use_Count", "_swap_tensor_impl", "_cuda_attach_out_of_memory_observer",
                     "_cuda_getCublasWorkspaceSize", "_broadcast_coalesced", "_host_emptyCache",
                     "_accelerator_emptyCache"):
            vars(torch._C).pop(name, None)
    """)
    kernel.run("%load_ext jupyter_gpumem")
    missing = (
        "lacks `torch._C._host_emptyCache`, `torch._C._storage_Use_Count`, "
        "`torch._C._swap_tensor_impl`"
    )
    footer, notice = kernel.run("x = mib(100)[:9]").shown
    assert "+100 MiB → 100 MiB in tensors · peak 100 MiB" in footer and missing in notice
    assert "larger than the whole GPU" in kernel.run("mib(10**6)", check=False).text
    for command in ("why", "compact x", "park"):
        assert missing in kernel.run(f"%gpumem {command}", check=False).stderr
    assert kernel.json("free x")["allocated_freed"] == 100 * MIB


def test_a_pytorch_whose_counters_cannot_be_read_says_so_once(machine):
    kernel = machine.kernel(load=False)
    kernel.run("del torch._C._cuda_resetPeakMemoryStats")
    kernel.run("%load_ext jupyter_gpumem")
    (notice,) = kernel.run("x = mib(100)").shown
    assert "lacks `torch._C._cuda_resetPeakMemoryStats`" in notice
    assert kernel.run("mib(200); torch.cuda.empty_cache()").shown == []
    assert kernel.json()["devices"][0]["allocated"] is None


def test_snapshots_do_not_use_up_the_references_to_false(kernel):
    kernel.run("""
        from jupyter_gpumem.pytorch import memory_map
        x, before = mib(1), sys.getrefcount(False)
        for _ in range(2000): memory_map.read()
        lost = before - sys.getrefcount(False)
    """)
    assert kernel.value("lost") < 500
