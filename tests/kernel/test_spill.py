"""`%%gpuspill` on a GPU with little room, where any use of a stale address ends the context."""

import json
import subprocess

import pytest
from support import snapshots
from support.keeping import restart
from support.machine import MIB, Machine
from support.spilling import HELPERS, ROOM, make_tight, spill

pytestmark = [pytest.mark.cuda, pytest.mark.since_torch(2, 10)]

FILLED = 640 * MIB
SETTINGS = """[
    len(torch.utils._python_dispatch._get_current_dispatch_mode_stack()),
    torch.autograd.is_multithreading_enabled(),
    ["data_ptr" in vars(cls) for cls in (torch.Tensor, torch.UntypedStorage)],
    [type(f).__name__ for f in (torch.to_dlpack, torch._C._to_dlpack, torch.cuda.graph.__enter__)],
    ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level").value,
    len(get_ipython().ast_transformers),
    gc.isenabled(),
    sorted(os.environ),
]"""


@pytest.fixture(scope="module")
def _strict_kernel(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("spill"), SIMGPU_STALE_ADDRESSES=1)
    yield machine.kernel()
    machine.close()


@pytest.fixture
def tight(_strict_kernel):
    yield make_tight(_strict_kernel)
    _strict_kernel.run("torch.cuda.synchronize(); leave_room()")
    assert _strict_kernel.reset()


def gpu(kernel, index=0):
    return kernel.json()["devices"][index]


def test_a_cell_that_fits_moves_nothing(tight):
    report = spill(tight, "x = mib(100); y = mib(50); del y")
    assert (report["need"], report["moved"], report["spilled"]) == (150 * MIB, 0, 0)
    assert tight.last_cell()["devices"][0]["peak"] == 150 * MIB
    assert tight.value("torch.cuda.max_memory_allocated()") == 150 * MIB


def test_training_reports_its_need_and_a_batch_that_fits(tight):
    assert "OutOfMemoryError" in tight.run("train(8192)", check=False).error
    tight.run("%gpumem clean")
    report = spill(tight, "train(8192)")
    assert report["room"] <= ROOM * MIB < report["need"] and report["moved"] > 0
    assert report["spilled"] == 0 and report["seconds"] > 0
    assert spill(tight, f"train({report['batch_size']})")["moved"] == 0
    assert spill(tight, f"train({report['batch_size'] * 2})")["moved"] > 0
    tight.run("leave_room(); torch.cuda.reset_peak_memory_stats(); train(8192)")
    assert report["need"] == pytest.approx(
        tight.value("torch.cuda.max_memory_allocated()"), rel=0.02
    )


def test_the_report(tight):
    output = tight.run("%%gpuspill\nouts = fill()\nlen(outs)")
    assert (output.result, output.stderr) == ("40", "")
    later = tight.run("%gpumem why").text
    sizes = {r"[\d.]+ [MG]iB": "SIZE", r"\d+ (items|tensors)": r"N \1"}
    snapshots.check("spill", f"{output.text}\n\n{later}", sizes)


def test_what_does_not_fit_stays_usable_and_is_no_gpu_memory(tight):
    report = spill(tight, "outs = fill()")
    account = gpu(tight)
    assert account["spilled"] == report["spilled"] == FILLED - account["allocated"]
    assert (
        ROOM * MIB * 0.7
        < account["allocated"]
        <= account["allocated"] + account["cached"]
        <= ROOM * MIB
    )
    assert tight.value("intact(outs) and (outs[0] + outs[-1]).is_cuda")
    why = tight.json("why")
    assert [(h["path"], h["bytes"]) for h in why["spilled"]] == [("outs", report["spilled"])]
    assert sum(h["bytes"] for h in why["holders"]) + why["unexplained"] == account["allocated"]
    watched = json.loads(tight.run("%%gpuwatch --json\nmib(16);").stdout)
    assert watched["devices"][0]["peak"] == account["allocated"] + 16 * MIB

    tight.run("del outs")
    assert tight.value("torch.cuda.memory_reserved()") <= ROOM * MIB
    assert gpu(tight)["spilled"] == 0


@pytest.mark.parametrize("magics", ["%%gpuspill\n%%gpuwatch", "%%gpuwatch\n%%gpuspill"])
def test_a_cell_with_both_magics_is_refused(tight, magics):
    output = tight.run(f"{magics}\nhas_run = True", check=False)
    assert "Do one at a time" in str(output.error) and not tight.value("'has_run' in globals()")


def test_resume_brings_back_what_fits(tight):
    spilled = spill(tight, "outs = fill(); more = fill(4)")["spilled"]
    refused = tight.json("resume")
    assert refused["bytes"] == 0 and "no room" in refused["left"][0]["reason"]
    tight.run("leave_room()")
    assert tight.json("resume --dry-run")["bytes"] == gpu(tight)["spilled"] == spilled
    some = tight.json("resume more")["bytes"]
    assert some <= 64 * MIB and tight.json("resume")["bytes"] == spilled - some
    assert gpu(tight)["spilled"] == 0 and tight.value("intact(outs) and intact(more)")


def test_weights_get_the_gpu_afterwards(tight):
    made = tight.run(
        "model = nn.Sequential(*[nn.Linear(2048, 2048, device='cuda') for _ in range(4)])"
    )
    spill(tight, "outs = fill()")
    why = tight.json("why")
    assert [holder["path"] for holder in why["spilled"]] == ["outs"]
    assert {holder["path"]: holder["origin"] for holder in why["holders"]}["model"] == made.count


def test_no_batch_is_suggested_for_results_that_are_collected(tight):
    cell = """
        layer = nn.Linear(1024, 1024, device="cuda").requires_grad_(False)
        everything = torch.cat([layer(rows(16)) for _ in range(16)])
    """
    report = spill(tight, cell)
    assert report["moved"] and report["batch_size"] is None


def test_park_offload_and_free(tight):
    spilled = spill(tight, "outs = fill()")["spilled"]
    assert tight.json("park")["bytes"] == FILLED - spilled and gpu(tight)["allocated"] == 0
    assert tight.run("intact(outs)").result == "True"
    on_the_gpu = gpu(tight)["allocated"]
    assert tight.json("offload outs --dry-run")["allocated_freed"] == on_the_gpu
    assert tight.json("offload outs")["allocated_freed"] == on_the_gpu
    assert tight.value("intact(outs) and not any(t.is_cuda for t in outs)")
    assert gpu(tight)["spilled"] == 0
    spill(tight, "outs = fill()\nouts[0]")
    tight.run("%gpumem free outs")
    assert (gpu(tight)["spilled"], gpu(tight)["allocated"]) == (0, 0)


@pytest.mark.long
@pytest.mark.simulated
def test_keep_and_restore(machine):
    kernel = machine.kernel(SIMGPU_MIB=656)
    kernel.run(HELPERS)
    assert spill(kernel, "outs = fill(10)")["spilled"]
    kernel, said = restart(machine, kernel, SIMGPU_MIB=656)
    assert "Under `%%gpuspill`" in said
    assert spill(kernel, "%gpumem restore")["spilled"]
    assert kernel.value("intact(outs) and len(outs) == 10 and all(t.is_cuda for t in outs)")


@pytest.mark.parametrize(
    "earlier, inside",
    [
        ("", "x.data_ptr()"),
        ("", "x[5:].untyped_storage().data_ptr()"),
        ("", "x.__cuda_array_interface__"),
        ("from torch.utils.dlpack import to_dlpack", "capsule = to_dlpack(x)"),
        ("", "capsule = x.__dlpack__()"),
        ("capsule = torch.to_dlpack(x)", ""),
        ("arguments = {'pointer': x.data_ptr() + 64}", ""),
        ("side = torch.cuda.Stream()", "with torch.cuda.stream(side): x.add_(1)"),
        ("side = torch.cuda.Stream()", "x.record_stream(side)"),
    ],
)
def test_what_others_may_have_the_address_of_stays(tight, earlier, inside):
    tight.run(f"x, control = marked(0), marked(0)\n{earlier}")
    before = tight.value("[address(x), address(control)]")
    during = "print([address(x), address(control)])"
    output = tight.run(f"%%gpuspill\n{inside}\nouts = fill()\n{during}")
    x, control = json.loads(output.stdout)
    assert x == before[0] == tight.value("address(x)") and control != before[1]


def test_saving_and_copying_leave_a_model_free_to_move(tight):
    output = tight.run("""
        %%gpuspill
        import copy, io
        layer = nn.Linear(1024, 1024, device="cuda"); before = address(layer.weight)
        torch.save(layer.state_dict(), io.BytesIO()); copy.deepcopy(layer)
        outs = fill()
        address(layer.weight) != before
    """)
    assert output.result == "True"


def test_nothing_moves_while_an_extension_is_calling(tight, tmp_path):
    (tmp_path / "extension.c").write_text("int call(int (*back)(void)) { return back() + 1; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "extension.so", "extension.c"], cwd=tmp_path, check=True)  # fmt: skip
    output = tight.run(f"""
        %%gpuspill
        x, outs = marked(0), []
        before = address(x)
        def allocate(): outs.extend(fill()); return 0
        ctypes.PyDLL("{tmp_path}/extension.so").call(ctypes.PYFUNCTYPE(ctypes.c_int)(allocate))
        len(outs), address(x) == before, intact(outs)
    """)
    assert output.result == "(40, True, True)"


def test_a_data_loaders_workers_stay_off_the_gpu(tight):
    report = spill(
        tight,
        """
        class Noise(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, _): return torch.rand(3, 256, 256)
        loader = torch.utils.data.DataLoader(Noise(), 2, num_workers=1, pin_memory=True)
        for batch in loader: batch.cuda(non_blocking=True); fill()
        """,
    )
    assert report["moved"]


def test_a_side_stream_gets_room(tight):
    spill(tight, "outs = fill()\nwith torch.cuda.stream(torch.cuda.Stream()): batch = marked(0)")
    assert tight.value("intact(outs) and intact([batch])")


def test_operations_that_write_and_operations_larger_than_the_gpu(tight):
    report = spill(
        tight,
        """
        norm = nn.BatchNorm2d(64, device="cuda")
        x = torch.empty(160, 64, 128, 128, device="cuda", requires_grad=True)
        norm(x).relu().sum().backward()
        x.grad.index_add_(0, torch.zeros(80, dtype=torch.long, device="cuda"), x[::2].detach())
        """,
    )
    assert report["need"] > 4 * report["room"]


@pytest.mark.parametrize(
    "cell, undo, cause",
    [
        ("graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): x.add_(1)", "del graph", "CUDA graph"),
        ("stop = threading.Event()\ndef work():\n    while not stop.wait(0.01): x.add_(1)\nworker = threading.Thread(target=work, name='trainer'); worker.start()", "stop.set(); worker.join()", "'trainer'"),
        ("torch.cuda.set_per_process_memory_fraction(0.9)", "torch.cuda.set_per_process_memory_fraction(1.0)", "memory_fraction"),
    ],
)  # fmt: skip
def test_refusals_come_before_the_cell(tight, cell, undo, cause):
    tight.run(f"x = mib(1)\n{cell}")
    before = tight.value(SETTINGS)
    refusal = tight.run("%%gpuspill\nhas_run = True", check=False).error
    tight.run(undo)
    assert "This cell was not run" in refusal and cause in refusal
    assert tight.value("'has_run' not in globals()") and tight.value(SETTINGS) == before
    tight.run("%%gpuspill\npass")


def test_a_thread_that_only_waits_is_no_obstacle(tight):
    tight.run("""
        stop, log = threading.Event(), []
        def tick():
            while not stop.wait(0.01): log.append(time.time())
        threading.Thread(target=tick).start()
    """)
    assert spill(tight, "fill(); stop.set()")["moved"]


def test_a_thread_or_a_capture_that_starts_inside_is_refused(tight):
    started = tight.run(
        """
        %%gpuspill
        x, stop = marked(0), threading.Event()
        worker = threading.Thread(target=lambda: stop.wait() and x.sum()); worker.start()
        before = address(x)
        try: fill()
        finally: stop.set(); worker.join()
        """,
        check=False,
    )
    assert "may be using the GPU" in started.error and tight.value("address(x) == before")
    tight.run("%gpumem clean")
    captured = tight.run("%%gpuspill\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): pass", check=False)  # fmt: skip
    assert "cannot be captured while spilling" in captured.error


@pytest.mark.parametrize("ending", ["signal.raise_signal(signal.SIGINT)", "1 / 0", "pass"])
def test_every_setting_is_put_back(tight, ending):
    before = tight.value(SETTINGS)
    output = tight.run(f"%%gpuspill\nimport signal\nouts = fill()\n{ending}", check=False)
    assert "needed 640 MiB" in output.text
    assert ("until it stopped" in output.text) == (ending != "pass")
    assert tight.value(SETTINGS) == before and tight.value("intact(outs)")
    assert "OutOfMemoryError" in tight.run("mib(300)", check=False).error
    assert tight.json("explain")["facts"]["reserved"] <= (ROOM + 10) * MIB


def test_a_request_that_no_ram_can_meet(tight):
    error = tight.run("%%gpuspill\nx = marked(0)\nmib(2**24)", check=False).error
    assert "Out of CPU RAM" in error and tight.value("intact([x])")
    assert tight.json("explain")["family"] == "host_oom"


@pytest.mark.long
@pytest.mark.simulated
def test_at_the_cap_the_kernel_lives(machine):
    kernel = make_tight(machine.kernel())
    kernel.run("""
        %%gpuspill
        import psutil, resource
        marked(0);
    """)
    kernel.run("resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, -1))")  # fmt: skip
    output = kernel.run("%%gpuspill\nouts = []\nwhile True: outs.append(marked(len(outs)))", check=False)  # fmt: skip
    assert "Out of CPU RAM" in output.error and "RLIMIT_AS" in output.error
    assert 500 * MIB < gpu(kernel)["spilled"] < 1536 * MIB and kernel.value("intact(outs)")


@pytest.mark.parametrize(
    "cell",
    [
        "%%time\n%%gpuspill\nouts = fill()",
        "%%gpuspill  # slowly\n%%time\nouts = fill()",
        "%%capture\n%%gpuspill\nouts = fill()",
        "\n%%gpuspill\nimport asyncio\nawait asyncio.sleep(0)\nouts = fill()",
        "get_ipython().run_cell_magic('gpuspill', '', 'outs = fill()')",
        "import jupyter_gpumem\nwith jupyter_gpumem.spill() as s: outs = fill()\nassert s.result.spilled",
        "%%gpuspill\nimport jupyter_gpumem\nwith jupyter_gpumem.spill(): pass\nouts = fill()",
    ],
)
def test_other_ways_to_ask(tight, cell):
    before = tight.value(SETTINGS)
    tight.run(cell)
    assert gpu(tight)["spilled"] and tight.value(SETTINGS) == before


def test_a_wrong_flag(tight):
    assert "unknown flag '--fast'" in tight.run("%%gpuspill --fast\npass", check=False).stderr


@pytest.mark.long
def test_a_context_that_dies_meanwhile(machine):
    kernel = make_tight(machine.kernel())
    failing = "torch._assert_async(torch.tensor(False).cuda()); torch.cuda.synchronize()"
    output = kernel.run(f"%%gpuspill\nouts = fill()\n{failing}", check=False)
    assert "device-side assert" in output.error and "until it stopped" in output.text
    assert kernel.value("gc.collect() >= 0")


@pytest.mark.simulated
@pytest.mark.long
def test_a_script_on_the_second_gpu(machine):
    script = machine.folder / "job.py"
    script.write_text(
        f"import torch\nfrom torch import nn\n{HELPERS}torch.cuda.set_device(1)\n"
        "print(intact(fill()), torch._C._cuda_hasPrimaryContext(0))"
    )
    done = machine.gpumem("run", "--spill", "--json", script, SIMGPU_MIB="8192,1000")
    assert (done.returncode, done.stdout) == (0, "True False\n"), done.stderr
    report = json.loads(done.stderr)
    assert (report["device"], report["need"]) == (1, FILLED)


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"SIMGPU_HOST_MAPPING": 0}, "gives no CPU RAM"),
        ({"SIMGPU_HOST_MAPPING": 2}, "at other addresses"),
        ({"SIMGPU_HOST_MAPPING": 3}, "changed on its way"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "native allocator"),
    ],
)
def test_a_machine_that_cannot_spill(machine, settings, cause):
    kernel = machine.kernel(**settings)
    kernel.run(f"{HELPERS}x = marked(0)")
    refusal = kernel.run("%%gpuspill\nhas_run = True", check=False).error
    assert "This cell was not run" in refusal and cause in refusal
    assert kernel.value("intact([x]) and 'has_run' not in globals()")


@pytest.mark.long
def test_expandable_segments(machine):
    kernel = make_tight(machine.kernel(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"))
    assert spill(kernel, "train(8192); outs = fill()")["spilled"] and kernel.value("intact(outs)")
