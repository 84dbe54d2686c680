"""`doctor` and `pick`."""

import json

import pytest
from support.card import REAL
from support.machine import MIB

pytestmark = pytest.mark.cuda


def problems(answer):
    return [f"{f['level']}: {f['message']}" for f in answer["findings"] if f["level"] != "ok"]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"SIMGPU_DRIVER": 12040}, "error: PyTorch"),
        ({"SIMGPU_NVML_INIT_ERROR": 18}, "differ in version"),
        ({"SIMGPU_NVML_ERROR": 15}, "GPU is lost"),
        ({"CUDA_VISIBLE_DEVICES": "0,7"}, "'7' is invalid"),
        ({"CUDA_VISIBLE_DEVICES": "0,0"}, "CUDA sees 0"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "hides every card"),
        ({"CUDA_VISIBLE_DEVICES": "1", "SIMGPU_MIB": "8192,4096"}, "PCI_BUS_ID"),
    ],
)
def test_one_finding_for_one_fault(machine, settings, expected):
    (problem,) = problems(json.loads(machine.gpumem("doctor", "--json", **settings).stdout))
    assert expected in problem


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("expandable_segments=True", "unknown option"), ("max_split_size_mb:8", "invalid value")],
)
def test_a_wrong_allocator_setting(machine, setting, expected):
    answer = json.loads(machine.gpumem("doctor", "--json", PYTORCH_CUDA_ALLOC_CONF=setting).stdout)
    (error,) = (each for each in problems(answer) if each.startswith("error"))
    assert expected in error and (REAL or problems(answer) == [error])


@pytest.mark.simulated
def test_in_a_kernel(machine):
    kernel = machine.kernel(SIMGPU_MIB="8192,8192")
    assert problems(kernel.json("doctor")) == [] and machine.on_cards() == {}
    kernel.run("torch.cuda.is_available(); os.environ['CUDA_VISIBLE_DEVICES'] = '1'")
    assert "too late" in problems(kernel.json("doctor"))[0]
    assert "too late" in kernel.run("%gpumem pick", check=False).stderr
    kernel.run("x = mib(10, card=1); torch.cuda.mem_get_info(0)")
    (machine.folder / "jax.py").touch()
    kernel.run("import importlib; importlib.invalidate_caches(); import jax")
    _, stray, greedy = problems(kernel.json("doctor"))
    assert "stray context on GPU 0 (300 MiB)" in stray and "JAX" in greedy


@pytest.mark.simulated
def test_pick_goes_by_uuid_whatever_the_order(machine):
    machine.env |= {"SIMGPU_MIB": "4096,16384,8192", "SIMGPU_REVERSE_ORDER": "1"}
    kernel = machine.kernel()
    assert "with 3 to choose from" in kernel.run("%gpumem pick 4", check=False).stderr
    kernel.json("pick")
    value = kernel.json("pick 2")["value"]
    assert machine.gpumem("pick", 2).stdout == value + "\n"
    kernel.run("x = mib(1)")
    cards = kernel.json()["devices"]
    assert [(c["index"], c["total"] // MIB) for c in cards] == [(0, 16384), (1, 8192), (None, 4096)]


@pytest.mark.simulated
def test_pick_stays_within_a_mask(machine):
    mask = {"SIMGPU_MIB": "4096,16384,8192", "CUDA_VISIBLE_DEVICES": "0,2"}
    assert "may not be NVML's" in machine.gpumem("pick", **mask).stderr
    assert machine.gpumem("pick", **mask, CUDA_DEVICE_ORDER="PCI_BUS_ID").stdout.endswith("02\n")
