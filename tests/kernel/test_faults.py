"""Whatever is wrong with the machine, cells run as without us, and figures are right or unknown."""

import pytest
from support.machine import MIB

pytestmark = [pytest.mark.cuda, pytest.mark.simulated, pytest.mark.long]

COMMANDS = (
    "",
    "cells",
    "why",
    "clean --dry-run",
    "processes",
    "doctor",
    "explain",
    "release --dry-run",
    "release --keep --dry-run",
    "resume",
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
    # Where NVML gives no totals, the GPU's size is CUDA's, which leaves out the driver's reserve.
    assert card["unattributed"] == sum(TRUE_MIB[part] for part in unknown - {"driver"}) * MIB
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
@pytest.mark.since_torch(2, 11)
def test_where_cuda_cannot_start(machine, settings, family):
    kernel = machine.kernel(**settings)
    assert kernel.run("mib(1)", check=False).status == "error"
    assert kernel.json("explain")["family"] == family
    for command in COMMANDS:
        kernel.json(command)


def test_a_sticky_error(machine):
    kernel = machine.kernel()
    kernel.run("x = mib(100); mib(50); torch._assert_async(torch.tensor(False).cuda())")
    assert "%gpumem release" in kernel.run("mib(200)", check=False).text
    assert kernel.run("1 + 1").result == "2"
    for command in ("clean", "free x", "offload x", "park"):
        refusal = kernel.run(f"%gpumem {command}", check=False).stderr
        assert "Nothing was changed" in refusal and "%gpumem release --keep" in refusal
    assert kernel.value("[x.is_cuda, _]") == [True, 2]
    for command in COMMANDS:
        kernel.json(command)
