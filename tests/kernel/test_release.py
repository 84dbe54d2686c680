"""`release` ends the kernel that the test started, all that it started, and nothing else."""

import json
import shutil
from pathlib import Path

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
    assert kernel.pid not in machine.on_cards() and is_alive(neighbour.pid)
    assert not (machine.folder / "ran").exists()


def test_no_cell_runs_even_for_a_client_that_ignores_errors(machine):
    kernel = machine.kernel(torch=False)
    request = kernel.send("%gpumem release --json", stop_on_error=False)
    kernel.send("open('ran', 'w')")
    assert json.loads(kernel.collect(request).stdout)["pid"] == kernel.pid
    eventually(lambda: not is_alive(kernel.pid))
    assert not (machine.folder / "ran").exists()


def test_a_terminal_multiplexer_is_spared_with_its_sessions(machine):
    shutil.copy(shutil.which("sh"), machine.folder / "tmux")  # it is known by its name
    kernel = machine.kernel(torch=False)
    kernel.run("""
        import subprocess
        multiplexer = subprocess.Popen(["./tmux", "-c", "sleep 99; true"], start_new_session=True)
        other = subprocess.Popen(["sleep", "99"])
    """)
    multiplexer, other = kernel.value("[multiplexer.pid, other.pid]")
    machine.adopt(multiplexer), machine.adopt(other)
    assert kernel.json("release --dry-run")["descendants"] == [other]


def test_a_kernel_with_the_same_command_line_is_no_descendant(machine):
    kernel = machine.kernel(torch=False)
    words = Path(f"/proc/{kernel.pid}/cmdline").read_text().split("\0")[:-1]
    stand_in = machine.folder / "elsewhere"
    stand_in.mkdir()
    (stand_in / "sitecustomize.py").write_text("import time; print(flush=True); time.sleep(99)")
    machine.start(*words, PYTHONPATH=stand_in).stdout.readline()
    assert kernel.json("release --dry-run")["descendants"] == []
