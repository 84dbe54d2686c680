"""`release` ends the kernel that the test started, all that it started, and nothing else."""

import json

import pytest
from support.machine import eventually, is_alive

pytestmark = pytest.mark.cuda

FAMILY = """
import signal, subprocess
x = mib(500)
loader = iter(torch.utils.data.DataLoader(range(9), num_workers=2, multiprocessing_context="fork"))
stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(99)"
child = subprocess.Popen([sys.executable, "-uc", stubborn], start_new_session=True, stdout=-1)
child.stdout.readline()
daemon = int(subprocess.check_output("setsid sleep 99 >/dev/null 2>&1 & echo $!", shell=True))
read, write = os.pipe()
if not (middle := os.fork()):
    os.setsid()
    if not os.fork():
        os.write(write, str(os.getpid()).encode()); time.sleep(99)
    os._exit(0)
os.waitpid(middle, 0)
family = [*(w.pid for w in loader._workers), child.pid, daemon, int(os.read(read, 20))]
"""


def test_release(machine):
    kernel, neighbour = machine.kernel(), machine.neighbour(10)
    kernel.run(FAMILY)
    family = kernel.value("family")
    for pid in family:
        machine.adopt(pid)
    plan = kernel.json("release --dry-run")
    assert sorted(plan["descendants"]) == sorted(family) and "x" in plan["variables"]
    assert all(map(is_alive, family))

    request = kernel.send("%gpumem release")
    queued = kernel.send("open('ran', 'w')")
    output = kernel.collect(request)
    assert f"Ending process {kernel.pid} and 5 descendants" in output.text
    assert "Variables lost:" in output.text and "loader" in output.text
    assert kernel.reply(queued)["status"] == "aborted"
    eventually(lambda: not any(map(is_alive, [kernel.pid, *family])))
    assert kernel.pid not in machine.pids_on_cards() and is_alive(neighbour.pid)
    assert not (machine.folder / "ran").exists()


def test_no_cell_runs_even_for_a_client_that_ignores_errors(machine):
    kernel = machine.kernel(torch=False)
    request = kernel.send("%gpumem release --json", stop_on_error=False)
    kernel.send("open('ran', 'w')")
    assert json.loads(kernel.collect(request).stdout)["pid"] == kernel.pid
    eventually(lambda: not is_alive(kernel.pid))
    assert not (machine.folder / "ran").exists()
