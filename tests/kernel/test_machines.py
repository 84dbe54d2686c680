"""Where the machines and front ends that people have differ from the plainest one."""

import json
import shutil
import sys

import pytest
from support.machine import MIB, eventually, is_alive

pytestmark = [pytest.mark.cuda, pytest.mark.simulated, pytest.mark.long]

PARTS = ("allocated", "overhead", "other_processes", "driver", "unattributed", "free")
THREE_WORKSPACES = """
a = torch.ones(8, 8, device="cuda", requires_grad=True); (a @ a).sum().backward()
worker = threading.Thread(target=lambda: a @ a); worker.start(); worker.join()
with torch.cuda.stream(torch.cuda.Stream()): a @ a
del a
"""


def in_mib(card):
    return [card[part] and card[part] // MIB for part in PARTS]


def processes(machine, **settings):
    return json.loads(machine.gpumem("processes", "--json", **settings).stdout)


def test_hoppers_workspaces_and_tensors_of_their_size(machine):
    kernel = machine.kernel(SIMGPU_CAPABILITY=90)
    kernel.run(THREE_WORKSPACES)
    (part,) = kernel.json("why")["unexplained_parts"]
    assert (part["reason"], part["bytes"]) == ("cublas", 128 * MIB)
    assert "C++" not in kernel.run("torch.cuda.empty_cache()").text
    kernel.run("import json; json.large, json.small = mib(32), mib(1)")
    answer = kernel.json("why")
    assert sum(each["bytes"] for each in answer["holders"]) == 33 * MIB
    assert answer["unexplained"] == kernel.json("clean")["allocated_freed"] == 128 * MIB
    assert "context" not in kernel.run("torch.cuda.empty_cache(); torch.cuda.empty_cache()").text


@pytest.mark.parametrize("offset", [0, 5_000_000])
def test_a_context_that_grows(machine, offset):
    kernel = machine.kernel(SIMGPU_CUDNN_MIB=400, SIMGPU_PID_OFFSET=offset)
    kernel.run("x = mib(100)")
    machine.neighbour(1000)
    kernel.json()
    kernel.run("y = mib(600); nn.Conv2d(2, 2, 3).cuda()(torch.ones(1, 2, 8, 8, device='cuda'));")
    card = kernel.json()["devices"][0]
    assert in_mib(card)[1:3] == [700, 1300] and card["notes"] == []


@pytest.mark.since_torch(2, 11)
def test_a_card_that_the_build_has_no_kernels_for(machine):
    output = machine.kernel(SIMGPU_CAPABILITY=60).run("mib(1) + 1", check=False)
    assert "no kernel image" in output.error and "%gpumem doctor" in output.text


def test_a_card_that_spills_into_host_ram(machine):
    kernel = machine.kernel(SIMGPU_PRESET="wsl2")
    kernel.run("torch.ones(99, device='cuda').cumsum(0);")
    assert "has spilled into CPU RAM" in kernel.run("x = mib(9000)").text
    assert (
        "the CPU RAM that it had spilled into, got back 8.79" in kernel.run("%gpumem free x").text
    )


def test_mig(machine):
    machine.env |= {"SIMGPU_MIG": "1", "SIMGPU_MIB": "4096,9728"}
    assert "only one" in machine.gpumem("pick", 2).stderr
    kernel = machine.kernel()
    assert kernel.json("pick")["value"].startswith("MIG-")
    assert kernel.run("x = mib(100)").text.endswith("8.86 GiB free")
    ours, other = kernel.json()["devices"]
    assert in_mib(ours) == [100, 300, 0, 256, 0, 9072] and other["free"] == 3840 * MIB
    assert [each["uuid"] for each in kernel.json("processes")["processes"]] == [ours["uuid"]]
    assert {each["level"] for each in kernel.json("doctor")["findings"]} == {"ok"}


def test_kept_tensors_return_to_the_card_that_a_cell_had_picked(machine):
    machine.env |= {"SIMGPU_MIB": "4096,8192", "SIMGPU_REVERSE_ORDER": "1"}
    old = machine.kernel()
    old.run("os.environ['CUDA_DEVICE_ORDER'] = 'PCI_BUS_ID'")
    assert old.json("pick")["value"] == "1"
    old.run("x = mib(1)\n%gpumem release --keep", check=False)
    new = machine.kernel(torch=False)
    new.run("%gpumem restore")
    assert new.json()["devices"][0]["nvml_index"] == 1


def test_faulty_drivers(machine):
    pids = {machine.neighbour(100).pid for _ in range(2)}
    for version in ("535.43.02", "535.54.03", "535.85"):
        found = processes(machine, SIMGPU_DRIVER_VERSION=version)
        assert found["processes"] == [] and f"driver {version} garbles" in found["notes"][0]
    for settings in ({"SIMGPU_DRIVER_VERSION": "535.104.05"}, {"SIMGPU_NVML_NAME": "\udcf8\udc95"}):
        assert {each["pid"] for each in processes(machine, **settings)["processes"]} == pids


def test_someone_else_shuts_nvml_down(machine):
    kernel = machine.kernel()
    kernel.run("x = mib(100)")
    kernel.run("import pynvml; pynvml.nvmlShutdown()")
    assert in_mib(kernel.json()["devices"][0]) == [100, 300, 0, 256, 0, 7536]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "cell", "expected"),
    [
        (["gpustat", "blessed", "jinxed"], "import gpustat", [100, 300, 0, 256, 0, 7536]),
        (["nvidia-ml-py3"], "", [100, 300, 0, None, 256, 7536]),
    ],
)
def test_other_peoples_pynvml(machine, packages, cell, expected):
    site = machine.folder / "site"
    done = machine.run(sys.executable, "-m", "pip", "install", "--no-deps", "-t", site, *packages)
    assert done.returncode == 0, done.stderr
    kernel = machine.kernel(PYTHONPATH=f"{site}:{machine.env.get('PYTHONPATH', '')}")
    kernel.run(f"x = mib(100); {cell}")
    assert in_mib(kernel.json()["devices"][0]) == expected
    assert ("nvidia-ml-py3" in kernel.run("%gpumem doctor").text) == (not cell)


def test_kill_refuses_the_desktop_and_not_a_script_that_draws(machine):
    screen = machine.neighbour(100, SIMGPU_PROCESS_TYPE="G")
    draw = (
        "import ctypes, time; ctypes.CDLL(None).cudaFree(None); print(flush=True); time.sleep(200)"
    )
    as_chrome = ("bash", "-c", 'exec -a chrome "$@"', "bash", sys.executable, "-c", draw)
    browser = machine.start(*as_chrome, SIMGPU_PROCESS_TYPE="C+G")
    assert browser.stdout.readline() == "\n"
    rename = "open('/proc/self/comm', 'w').write('render.py')"
    script = machine.neighbour(100, then=rename, SIMGPU_PROCESS_TYPE="C+G")
    assert "desktop" not in machine.gpumem("processes", SIMGPU_PID_OFFSET=5_000_000).stdout
    assert machine.gpumem("processes").stdout.count("(part of the desktop)") == 2
    for each in (screen, browser):
        assert "draws on the screen" in machine.gpumem("kill", each.pid).stderr
        assert is_alive(each.pid)
    assert machine.gpumem("kill", script.pid).returncode == 0 and not is_alive(script.pid)


def test_an_orphan_under_gvisor(machine):
    machine.env["SIMGPU_GVISOR"] = "1"
    kernel = machine.kernel()
    kernel.run("""
        import subprocess
        x = mib(100)
        loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, worker_init_fn=lambda _: time.sleep(200)))
        job = subprocess.Popen(["sleep", "200"])
    """)  # fmt: skip
    worker, job = kernel.value("[loader._workers[0].pid, job.pid]")
    machine.adopt(worker), machine.adopt(job)
    assert kernel.value("open('/proc/self/stat').read().split()[8]") == "0"
    kernel.manager.provisioner.process.kill()
    eventually(lambda: not is_alive(kernel.pid))
    (orphan,) = processes(machine)["processes"]
    assert (orphan["kind"], orphan["kept_by"]) == ("orphan", [worker])
    assert machine.gpumem("kill", kernel.pid).returncode == 0
    assert machine.on_cards() == {} and is_alive(job)


def test_colabs_kernel_and_its_limit_on_ram(machine):
    (machine.folder / "colab_kernel_launcher.py").write_text("from ipykernel import kernelapp; kernelapp.launch_new_instance()")  # fmt: skip
    kernel = machine.kernel(launcher="colab_kernel_launcher", SIMGPU_RAM_MIB=2000)
    kernel.run("x = mib(3000)")
    assert [each["kind"] for each in processes(machine)["processes"]] == ["kernel"]
    assert "cgroup's memory limit" in kernel.run("%gpumem offload x", check=False).stderr
    assert kernel.json("park --dry-run")["on_disk"]


def test_vs_codes_hidden_executions_are_not_cells(kernel):
    kernel.run("x = mib(10)")
    before = kernel.json("cells")["cells"]
    assert kernel.run("hidden = mib(20)", store_history=False).shown == []
    assert kernel.run("y = mib(30)").text.startswith("GPU 0  +30.0 MiB")
    assert len(kernel.json("cells")["cells"]) == len(before) + 2
    assert kernel.json("why hidden")["holders"][0]["origin"] is None
    assert "Allocated by" in kernel.run("%%gpuwatch\nmib(40);", store_history=False).text


def test_a_state_file_that_cannot_be_replaced_for_a_while(machine):
    """As on Windows while the server reads it."""
    kernel = machine.kernel()
    path = machine.folder / f"{kernel.manager.connection_file}.gpumem"
    eventually(path.is_file)
    kernel.run(f"""
        tries = []
        sys.addaudithook(lambda event, _: event == "os.rename" and tries.append(1))
        os.remove({str(path)!r}); os.mkdir({str(path)!r}); x = mib(100)
    """)
    eventually(lambda: kernel.value("len(tries)") >= 3)
    shutil.rmtree(path)
    eventually(path.is_file)
    assert json.loads(path.read_text())["uses"][0]["allocated"] == 100 * MIB
