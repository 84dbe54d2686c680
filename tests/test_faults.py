"""Whatever is wrong with the machine, cells run as without us, and figures are right or unknown."""

import pytest
from support.machine import MIB, eventually

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]

PARTS = ("allocated", "cached", "overhead", "other_processes", "driver", "unattributed", "free")
COMMANDS = (
    "",
    "cells",
    "why",
    "clean --dry-run",
    "processes",
    "doctor",
    "explain",
    "release --dry-run",
)
TRUE_MIB = {
    "allocated": 100,
    "cached": 50,
    "overhead": 300,
    "other_processes": 0,
    "driver": 256,
    "free": 7486,
}
NO_NVML = {"overhead", "other_processes", "driver", "free"}


@pytest.mark.parametrize(
    ("settings", "unknown", "notices"),
    [
        ({"SIMGPU_NVML_INIT_ERROR": 9}, NO_NVML, 1),
        ({"SIMGPU_NVML_ERROR": 15}, NO_NVML, 1),
        ({"SIMGPU_UNIFIED": 1}, {"driver", "free"}, 1),
        ({"SIMGPU_HIDE_PROCESS_BYTES": 1}, {"overhead", "other_processes"}, 0),
        ({"SIMGPU_HIDE_PROCESSES": 1}, {"overhead", "other_processes"}, 0),
        ({"SIMGPU_UNLISTED": 1}, {"overhead", "other_processes"}, 0),
        ({"SIMGPU_PID_OFFSET": 1_000_000}, set(), 0),
        ({"SIMGPU_MIB": "4096," * 7 + "8192", "SIMGPU_REVERSE_ORDER": 1}, set(), 0),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": 1}, {"allocated", "cached", "overhead"}, 1),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_the_account_is_right_or_unknown(machine, settings, unknown, notices):
    kernel = machine.kernel(load=False, **settings)
    cells = ("%load_ext jupyter_gpumem", "x = mib(100); y = mib(50)", "time.sleep(0.3); 1 + 1", "2")
    outputs = [kernel.run(cell) for cell in cells]
    assert outputs[2].result == "2" and sum(o.text.count("gpumem:") for o in outputs) == notices
    if "allocated" not in unknown:
        assert "+150 MiB" in outputs[1].text
        kernel.run("del y")
    for command in COMMANDS:
        output = kernel.run(f"%gpumem {command}", check=False)
        assert output.status == "ok" or "Cannot tell" in output.stderr, output.error
    card = kernel.json()["devices"][0]
    assert sum(card[part] or 0 for part in PARTS) == card["total"]
    expected = {part: None if part in unknown else n * MIB for part, n in TRUE_MIB.items()}
    assert {part: card[part] for part in TRUE_MIB} == expected


def test_in_a_container_the_kernel_is_told_from_a_neighbour(machine):
    kernel = machine.kernel(SIMGPU_PID_OFFSET=1_000_000)
    machine.neighbour(2000)
    kernel.run("x = mib(100)")
    assert kernel.json()["devices"][0]["overhead"] is None
    kernel.run("y = mib(500)")
    card = kernel.json()["devices"][0]
    assert (card["overhead"], card["other_processes"]) == (300 * MIB, 2300 * MIB)


def test_a_hung_nvml_is_not_waited_for(machine):
    kernel = machine.kernel(SIMGPU_NVML_DELAY_MS=1_000_000)  # longer than a test may take
    output = kernel.run("x = mib(100); torch.cuda.empty_cache()")
    assert "+100 MiB" in output.text and "free unknown" in output.text and "x: uint8" in output.text
    assert kernel.json()["devices"][0]["free"] is None


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({"SIMGPU_DRIVER": 12000, "SIMGPU_NVML_INIT_ERROR": 18}, "driver_version"),
        ({"SIMGPU_MIB": ""}, "no_device"),
    ],
)
def test_where_cuda_cannot_start(machine, settings, family):
    kernel = machine.kernel(**settings)
    assert kernel.run("mib(1)", check=False).status == "error"
    assert kernel.json("explain")["family"] == family
    for command in COMMANDS:
        kernel.json(command)


def test_a_sticky_error(machine):
    kernel = machine.kernel()
    kernel.run("x = mib(100); os.environ['SIMGPU_STICKY_ERROR'] = '710'")
    assert "%gpumem release" in kernel.run("mib(200)", check=False).text
    assert kernel.run("1 + 1").result == "2"
    for command in COMMANDS:
        kernel.json(command)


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
    assert "cannot be named" in kernel.run("del x; torch.cuda.empty_cache()").text
    assert "no map" in kernel.run("%gpumem why", check=False).stderr
    assert kernel.json("clean")["allocated_freed"] == 100 * MIB
    kernel.run(
        "%%gpuwatch --lines\nx = mib(1)\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): time.sleep(0.3)"
    )


def test_a_capture_and_the_users_memory_history_are_undisturbed(kernel):
    kernel.run("torch.cuda.memory._record_memory_history(); x = mib(100)")
    kernel.run(
        "%%gpuwatch --lines\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): x.add_(1); time.sleep(0.3)"
    )
    assert kernel.json("why")["holders"][0]["path"] == "x"
    sizes = kernel.value("[e['size'] for e in torch.cuda.memory._snapshot()['device_traces'][0]]")
    kernel.run("torch.cuda.memory._record_memory_history(None)")
    assert 100 * MIB in sizes


@pytest.mark.parametrize("error", ["errno.ENOSPC", "errno.EROFS"])
def test_a_runtime_folder_that_cannot_be_written(machine, error):
    kernel = machine.kernel()
    (path,) = eventually(lambda: list(machine.folder.glob("*.gpumem")))
    # Root may write anywhere, so the fault is put in at the system call.
    kernel.run(f"""
        import errno
        failures, replace = [], os.replace
        def refuse(*paths): failures.append(1); raise OSError({error}, "no")
        os.replace = refuse
    """)
    output = kernel.run("x = mib(100)")
    eventually(lambda: kernel.value("failures"))
    assert "+100 MiB" in output.text and output.stderr == ""
    kernel.run("os.replace = replace; y = mib(50)")
    eventually(lambda: str(150 * MIB) in path.read_text())
    assert not list(machine.folder.glob("*.tmp"))


def test_a_fork_a_reset_and_autoreload(machine):
    kernel = machine.kernel()
    kernel.run("%load_ext autoreload\n%autoreload 2\nx = mib(100)")
    kernel.run(
        "if not (pid := os.fork()): torch.cuda.empty_cache(); os._exit(7)\nstatus = os.wait()[1]"
    )
    assert kernel.value("os.waitstatus_to_exitcode(status)") == 7
    assert "-100 MiB" in kernel.run("%reset -f").text
    made = kernel.run("import torch; y = torch.empty(2**20, device='cuda')")
    assert [(h["path"], h["origin"]) for h in kernel.json("why")["holders"]] == [("y", made.count)]


def test_an_interrupt_inside_our_hook(kernel):
    kernel.run("""
        import signal
        def interrupt_once(message):
            publisher.unregister_hook(interrupt_once); signal.raise_signal(signal.SIGINT)
        publisher = get_ipython().display_pub; publisher.register_hook(interrupt_once)
    """)
    output = kernel.run("x = mib(100)")
    assert (output.error, output.shown) == ("", [])
    assert kernel.last_cell()["devices"][0]["allocated_delta"] == 100 * MIB
    assert "+50.0 MiB" in kernel.run("y = mib(50)").text


def test_a_thread_that_allocates_between_cells(kernel, tmp_path):
    kernel.run(f"""
        kept = []
        def later():
            while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.01)
            kept.append(mib(100)); open({str(tmp_path / "done")!r}, "w").close()
        threading.Thread(target=later).start()
    """)
    (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)
    assert "+10.0 MiB → 110 MiB" in kernel.run("x = mib(10)").text
    assert kernel.json("why")["holders"][0]["origin"] is None


def test_a_pytorch_without_its_private_calls_costs_features_only(machine):
    kernel = machine.kernel(load=False)
    kernel.run("""
        for name in ("_storage_Use_Count", "_swap_tensor_impl", "_cuda_attach_out_of_memory_observer",
                     "_cuda_hasPrimaryContext", "_cuda_getCublasWorkspaceSize", "_broadcast_coalesced",
                     "_cuda_resetPeakMemoryStats", "_accelerator_emptyCache"):
            delattr(torch._C, name)
        mib(900);
    """)
    kernel.run("%load_ext jupyter_gpumem")
    assert "+100 MiB → 100 MiB in tensors · peak unknown" in kernel.run("x = mib(100)[:9]").text
    assert "larger than the whole card" in kernel.run("mib(10**6)", check=False).text
    kernel.run(kernel.json("why")["holders"][0]["fix"])
    assert kernel.allocated() == 0


def test_snapshots_do_not_use_up_the_references_to_false(kernel):
    kernel.run("""
        from jupyter_gpumem.probes import allocator
        x, before = mib(1), sys.getrefcount(False)
        for _ in range(2000): allocator.segments()
        lost = before - sys.getrefcount(False)
    """)
    assert kernel.value("lost") < 500
