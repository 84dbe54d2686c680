"""Footers and records: exact, and invisible to the user's own counters."""

import time

import pytest
from support import snapshots
from support.machine import MIB

pytestmark = pytest.mark.cuda


def test_a_cell_that_allocates_gets_one_line(kernel):
    output = kernel.run("x = mib(512)")
    assert output.text.startswith("GPU 0  +512 MiB → 512 MiB in tensors · peak 512 MiB · ")
    assert output.text.endswith(" free") and "\n" not in output.text
    assert "+512 MiB" in output.html[0]
    cell = kernel.last_cell()
    assert (cell["count"], cell["ok"], cell["warnings"]) == (output.count, True, [])
    (device,) = cell["devices"]
    assert device["allocated_delta"] == device["reserved_delta"] == device["peak"] == 512 * MIB


def test_a_cell_that_changes_nothing_gets_nothing(kernel):
    kernel.run("x = mib(100)")
    assert kernel.run("y = x.numel()").shown == []
    assert kernel.last_cell()["devices"] == []


def test_a_change_of_under_one_mib_is_recorded_and_gets_no_footer(kernel):
    assert kernel.run("tiny = torch.empty(1, device='cuda')").shown == []
    assert kernel.last_cell()["devices"][0]["allocated_delta"] == 512
    assert kernel.run("del tiny").shown == []
    assert "peak 1.00 MiB" in kernel.run("mib(1);").text
    assert "+1.00 MiB" in kernel.run("x = mib(1)").text
    assert "-1.00 MiB" in kernel.run("del x").text


def test_a_spike_is_exact_below_an_earlier_peak(kernel):
    kernel.run("mib(900); x = mib(100)")
    assert "peak 400 MiB" in kernel.run("mib(300);").text
    (device,) = kernel.last_cell()["devices"]
    assert (device["allocated_delta"], device["peak"]) == (0, 400 * MIB)


def test_a_failed_cell_is_measured(kernel):
    output = kernel.run("x = mib(100); mib(200); 1 / 0", check=False)
    assert output.status == "error" and "peak 300 MiB" in output.text
    assert kernel.last_cell()["ok"] is False


def test_an_interrupted_cell_is_measured(kernel):
    request = kernel.send("x = mib(100); mib(200); print('now', flush=True); time.sleep(60)")
    kernel.collect(request, until=lambda output: output.stdout)
    time.sleep(0.2)
    kernel.manager.interrupt_kernel()
    assert "+100 MiB → 100 MiB in tensors · peak 300 MiB" in kernel.collect(request).text


@pytest.mark.since_torch(2, 9)
def test_the_users_peak_counters_read_as_without_us(kernel):
    peaks = """[torch.cuda.max_memory_allocated(), torch.accelerator.max_memory_allocated(),
                torch.cuda.memory_stats()["requested_bytes.all.peak"]]"""
    kernel.run("mib(700);")
    kernel.run("x = mib(100)")
    assert kernel.value(peaks) == [700 * MIB] * 3
    kernel.run("mib(400); torch.cuda.reset_peak_memory_stats(); mib(50);")
    assert kernel.last_cell()["devices"][0]["peak"] == 500 * MIB
    assert kernel.value(peaks) == [150 * MIB] * 3
    kernel.run("torch.accelerator.reset_peak_memory_stats()")
    assert kernel.value(peaks) == [100 * MIB] * 3


def test_silent_executions_get_no_record_and_are_charged_to_no_cell(kernel):
    before = len(kernel.json("cells")["cells"])
    kernel.run("x = mib(100)", silent=True)
    assert kernel.run("pass").shown == []
    assert len(kernel.json("cells")["cells"]) == before + 2
    (holder,) = kernel.json("why")["holders"]
    assert (holder["origin"], holder["before_tracking"]) == (None, False)


def test_capture_gives_one_record(kernel):
    output = kernel.run("%%capture\nx = mib(100)")
    cells = [cell for cell in kernel.json("cells")["cells"] if cell["devices"]]
    assert [(c["count"], c["devices"][0]["allocated_delta"]) for c in cells] == [
        (output.count, 100 * MIB)
    ]


def test_host_ram_is_tracked(kernel):
    kernel.run("data = b'x' * (200 * 2**20)")
    assert kernel.last_cell()["host_delta"] == pytest.approx(200 * MIB, rel=0.1)


def test_the_history_is_bounded_and_drawn(kernel):
    kernel.run("%config GpuMem.history_length = 3")
    counts = [kernel.run(f"x{i} = mib(10)").count for i in range(5)]
    assert [cell["count"] for cell in kernel.json("cells")["cells"]] == counts[-3:]
    output = kernel.run("%gpumem cells")
    assert "x4 = mib(10)" in output.text and "█" in output.text and output.result is None


def test_the_wording_of_footers_and_of_the_history(kernel):
    kernel.run("%config GpuMem.history_length = 5")
    cells = (
        "x = mib(100); mib(200);",
        "y = mib(20); 1 / 0",
        "try: mib(10**6)\nexcept torch.OutOfMemoryError: pass",
        "del x",
        "total = 1 + 1",
    )
    footers = []
    for cell in cells:
        footers += kernel.run(cell, check=False).shown
    table = kernel.run("%gpumem cells").text.splitlines()[: len(cells) + 2]
    varying = {
        r"[\d.]+ .iB free": "SIZE free",
        r"[-+]?[\d.]+ (.i)?B(?=  +[a-z])": "RAM",
        r"GPU \d+": "GPU N",
        r"(?<=\])  +\d+(?=  )": "  N",
        r"^ +(?=#)": "    ",
    }
    snapshots.check("cells", "\n".join([*footers, "", *table]), varying)


def test_quiet_hides_footers_then_warnings_and_keeps_the_record(kernel):
    kernel.run("%gpumem quiet")
    (warning,) = kernel.run("x = mib(200); torch.cuda.empty_cache()").shown
    assert warning.startswith("empty_cache() freed nothing")
    kernel.run("%gpumem quiet all")
    assert kernel.run("y = mib(300); torch.cuda.empty_cache()").shown == []
    assert [(w["kind"], w["shown"]) for w in kernel.last_cell()["warnings"]] == [
        ("empty_cache", False)
    ]
    kernel.run("%gpumem quiet off")
    assert "+10.0 MiB" in kernel.run("z = mib(10)").text


def test_quiet_leaves_warnings_off(kernel):
    kernel.run("%config GpuMem.warnings = False")
    assert kernel.json("quiet") == {"footers": False, "warnings": False}


def test_a_patched_function_can_be_copied_and_pickled(kernel):
    kernel.run("import copy, pickle; patched = torch._C._cuda_emptyCache")
    copies = "copy.copy(patched), copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))"
    assert kernel.value(f"[each is patched for each in ({copies})]") == [True] * 3


@pytest.mark.needs(pids=True)
@pytest.mark.long
def test_the_account_explains_the_gpu_and_a_neighbour_is_never_charged(machine):
    kernel = machine.kernel()
    kernel.run("x = mib(100); mib(200);")
    others_before = kernel.json()["devices"][0]["other_processes"]
    request = kernel.send("while not os.path.exists('go'): time.sleep(0.05)")
    neighbour = machine.neighbour(200)
    (machine.folder / "go").touch()
    assert kernel.collect(request).shown == []
    account, truth = kernel.json(), machine.on_cards()
    card = account["devices"][0]
    assert account["pid"] == kernel.pid
    assert 0 <= card["unattributed"] <= card["total"] / 200
    assert [card[part] for part in ("allocated", "cached", "overhead", "other_processes")] == [
        100 * MIB,
        200 * MIB,
        truth[kernel.pid] - 300 * MIB,
        truth[neighbour.pid] + others_before,
    ]
    nvml = machine.nvml(card["nvml_index"])
    assert [card["driver"], card["free"]] == pytest.approx(
        [nvml["reserved"], nvml["free"]], rel=0.001
    )
    report = kernel.run("%gpumem").text
    assert "200 MiB can be released" in report and "cannot be released" not in report


@pytest.mark.needs(cards=2)
def test_each_card_has_its_footer_and_its_account(machine):
    machine.env["SIMGPU_MIB"] = "8192,4096"
    kernel = machine.kernel()
    kernel.run("x = mib(100)")
    unused = kernel.json()["devices"][1]
    assert (unused["allocated"], unused["cached"], unused["overhead"]) == (0, 0, 0)
    nvml = machine.nvml(unused["nvml_index"])
    assert [unused["total"], unused["free"]] == pytest.approx(
        [nvml["total"], nvml["free"]], rel=0.001
    )
    footers = kernel.run("a, b = mib(20), mib(30, card=1)").text.splitlines()
    assert [line[:16] for line in footers] == ["GPU 0  +20.0 MiB", "GPU 1  +30.0 MiB"]


@pytest.mark.simulated
@pytest.mark.long
def test_the_free_memory_in_a_footer_follows_a_neighbour_and_the_cache(machine):
    kernel = machine.kernel()
    assert kernel.run("mib(1000);").text.endswith("6.48 GiB free")
    assert kernel.run("x = mib(2000)").text.endswith("4.53 GiB free")
    machine.neighbour(724)
    assert kernel.run("y = mib(10)").text.endswith("3.53 GiB free")
