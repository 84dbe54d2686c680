"""`doctor` and `pick`."""

import json
import re

import pytest
from support import snapshots
from support.machine import MIB

from jupyter_gpumem.machine import torch_build

pytestmark = pytest.mark.cuda

CUDA, GENERAL = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
NO_NVML = {"SIMGPU_NVML_INIT_ERROR": 12}


def problems(answer):
    return [f"{f['level']}: {f['message']}" for f in answer["findings"] if f["level"] != "ok"]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"SIMGPU_DRIVER": 11080}, "error: PyTorch"),
        ({"SIMGPU_NVML_INIT_ERROR": 18}, "differ in version"),
        ({"SIMGPU_NVML_ERROR": 15}, "GPU is lost"),
        ({"CUDA_VISIBLE_DEVICES": "0,7"}, "'7' is invalid"),
        ({"CUDA_VISIBLE_DEVICES": "0,0"}, "CUDA sees 0"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "hides every GPU"),
        ({"CUDA_VISIBLE_DEVICES": "1", "SIMGPU_MIB": "8192,4096"}, "PCI_BUS_ID"),
        ({"SIMGPU_CAPABILITY": 37}, "compute capability 3.7, and this build has kernels for"),
        ({"SIMGPU_CAPABILITY": 110}, "cannot run on GPU 0"),
    ],
)
def test_one_finding_for_one_fault(machine, settings, expected):
    (problem,) = problems(json.loads(machine.gpumem("doctor", "--json", **settings).stdout))
    assert expected in problem


def about(word, answer):
    return [f"{f['level']}: {f['message']}" for f in answer["findings"] if word in f["message"]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({CUDA: "expandable_segments=True"}, ["error: .* unknown option"]),
        ({CUDA: "max_split_size_mb:19"}, ["error: .* invalid value"]),
        ({CUDA: "max_split_size_mb:20"}, ["ok: "]),
        ({CUDA: "max_split_size_mb:30,large_segment_size_mb:40"}, ["error: .* under 40"]),
        ({CUDA: "max_split_size_mb:99", GENERAL: "nonsense"}, [f"warning: {GENERAL} is ignored", "ok"]),
    ],
)  # fmt: skip
@pytest.mark.since_torch(2, 11)
def test_allocator_settings(machine, settings, expected):
    found = about("ALLOC_CONF", json.loads(machine.gpumem("doctor", "--json", **settings).stdout))
    assert all(re.match(*pair) for pair in zip(expected, found, strict=True)), found


@pytest.mark.long
@pytest.mark.since_torch(2, 11)
def test_the_setting_that_is_really_in_force(machine):
    kernel = machine.kernel(**{CUDA: "max_split_size_mb:20", GENERAL: "expandable_segments:True"})
    kernel.run("x = mib(30)")
    assert not kernel.value("torch.cuda.memory_snapshot()[0]['is_expandable']")
    assert about("ALLOC_CONF", kernel.json("doctor"))[1] == f"ok: {CUDA} is 'max_split_size_mb:20'."
    kernel.run(f"os.environ['{CUDA}'] = 'expandable_segments:True'")
    (late,) = about("ALLOC_CONF", kernel.json("doctor"))
    assert "too late" in late


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("version", "settings", "expected"),
    [
        ("__version__ = '2.4.1+cu121'\ncuda = '12.1'", {}, "error: .* too old.* autograd graphs"),
        ("__version__ = '2.9.1'\ncuda = '12.8'", {GENERAL: "backend:native"}, "warning: .* does not read"),
        ("__version__ = '2.14.0'\nxpu: str = '20250301'", NO_NVML, "warning: .* Intel's GPUs"),
        ("__version__ = '2.14.0'\nhip: str = '7.1'", NO_NVML, None),
    ],
)  # fmt: skip
def test_other_builds(machine, version, settings, expected):
    """The terminal reads only this file of PyTorch's."""
    (machine.folder / "torch").mkdir()
    (machine.folder / "torch/__init__.py").touch()
    (machine.folder / "torch/version.py").write_text(version)
    found = problems(json.loads(machine.gpumem("doctor", "--json", **settings).stdout))
    assert len(found) == bool(expected) and all(re.match(expected, each) for each in found)
    assert ("-smi" in machine.gpumem("processes", **settings).stdout) == (settings == NO_NVML)


def test_the_architectures_are_pytorchs_own(kernel):
    built_for = torch_build.architectures()
    names = [f"sm_{a}{b}" for a, b in built_for.compiled] + [
        f"compute_{a}{b}" for a, b in built_for.ptx
    ]
    assert set(names) == {name.rstrip("af") for name in kernel.value("torch.cuda.get_arch_list()")}
    assert built_for.serve(tuple(kernel.value("torch.cuda.get_device_capability()")))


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
    late, stray, greedy = problems(kernel.json("doctor"))
    snapshots.check("doctor_problems", f"{late}\n{stray}")
    assert "CUDA context on GPU 0 (300 MiB)" in stray and "JAX" in greedy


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
    assert "may number them differently" in machine.gpumem("pick", **mask).stderr
    assert machine.gpumem("pick", **mask, CUDA_DEVICE_ORDER="PCI_BUS_ID").stdout == "2\n"


@pytest.mark.simulated
def test_pick_writes_numbers_for_cards_that_are_alike(machine):
    machine.env["SIMGPU_MIB"] = "8192,8192,8192"
    machine.neighbour(100)
    assert machine.gpumem("pick", 2).stdout == "1,2\n"
