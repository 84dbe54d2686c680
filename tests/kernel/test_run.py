"""`gpumem run`, and `watch()` outside IPython."""

import json
import signal
import sys

import pytest
from support.machine import MIB

pytestmark = pytest.mark.long

ON_THE_GPU = "del sys.path[0]; import torch; x = torch.cuda.is_available() and torch.ones(9).cuda(); time.sleep(0.3)"
ITSELF = """
import atexit, sys, threading, time
print(__name__, sys.argv, sys.path[0], __file__, __package__, sorted(globals()), sys.stdin.read())
print(sys.stdout.errors, type(__loader__).__name__, sys.modules["__main__"].__dict__ is globals())
atexit.register(print, "at exit")
threading.Thread(target=lambda: (time.sleep(0.1), print("a thread"))).start()
"""


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        (["job/train.py", "--json", "-m", "a b"], ""),
        (["job/train.py"], "sys.exit(3)"),
        (["job/train.py"], "sys.exit('a message')"),
        (["job/train.py"], "def f(): 1 / 0\nf()"),
        (["job/train.py"], "x = ("),
        (["job/train.py"], "import signal; signal.raise_signal(signal.SIGINT)"),
        (["job/train.py"], "import os; time.sleep(0.5); os.kill(os.getpid(), 15)"),
        (["-m", "job.train", "--help"], ""),
        (["job"], ""),
        (["-mjob.train"], ""),
        (
            ["job/train.py"],
            "def f():\n  out = open(1, 'w', closefd=False); out.write('x'); sys.exit()\nf()",
        ),
        (["job/train.py"], f"{ON_THE_GPU}\nfor thread in threading.enumerate()[1:]: thread.join()"),
        (["job/train.py"], f"{ON_THE_GPU}\nwhile threading.active_count() > 1: time.sleep(0.01)"),
        (["job/train.py"], "sys.stderr = open('log.txt', 'w')"),
        (["job/train.py"], "sys.stderr = sys.stdout"),
        (["job/train.py"], "import io; sys.stderr = io.TextIOWrapper(sys.stderr.detach())"),
        (["job/train.py"], "sys.stderr.close()"),
        (["job/train.py"], "import tempfile; print(tempfile.MINE)"),
    ],
)
def test_as_python_would(machine, words, ending):
    (machine.folder / "job").mkdir()
    for name in ("train.py", "__main__.py"):
        (machine.folder / "job" / name).write_text(ITSELF + ending)
    (machine.folder / "job/tempfile.py").write_text("MINE = 1")
    plain = machine.run(sys.executable, *words, input="typed")
    ours = machine.gpumem("run", *words, input="typed")
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.startswith(plain.stderr)
    assert ("The script took" in ours.stderr) == (plain.returncode != -signal.SIGTERM)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "SCRIPT"),
        (["run", "absent.py"], "No such file"),
        (["run", "--layer", "a.py"], "Did you mean --layers"),
        (["run", "-m", "absent"], "No module named absent"),
    ],
)
def test_what_cannot_be_run(machine, words, message):
    done = machine.gpumem(*words)
    assert done.returncode and message in done.stderr


@pytest.mark.cuda
def test_the_report_with_spawned_workers(machine):
    (machine.folder / "train.py").write_text(
        "import torch\n"
        "class Data(list): pass\n"
        "if __name__ == '__main__':\n"
        "    loader = torch.utils.data.DataLoader(Data([8, 40, 4]), num_workers=1, multiprocessing_context='spawn')\n"
        "    for n in loader: torch.empty(int(n) * 2**20, dtype=torch.uint8, device='cuda')\n"
    )
    done = machine.gpumem("run", "--json", "train.py")
    found = json.loads(done.stderr)["devices"][0]["at_peak"]
    assert (found["file"], found["line"]) == (str(machine.folder / "train.py"), 5)
    assert found["lines"][0]["bytes"] == 40 * MIB and done.returncode == 0


@pytest.mark.simulated
def test_a_script_that_grows_and_dies(machine):
    (machine.folder / "train.py").write_text(
        "import time, torch\n"
        "kept = []\n"
        "while True:\n"
        "    kept.append(torch.ones(2**18, device='cuda') * 2); time.sleep(0.01)\n"
    )
    done = machine.gpumem("run", "train.py", SIMGPU_MIB=900)
    before, after = done.stderr.split("Traceback")
    assert "is growing" in before and "Interrupt the script" in before and done.returncode == 1
    assert "`kept`" in after and "What held the memory" in after and "train.py, line 4" in after
    assert "%gpumem" not in done.stderr and "cell" not in done.stderr


@pytest.mark.cuda
def test_a_test_can_assert_on_a_block(machine):
    (machine.folder / "test_memory.py").write_text(
        "import pytest, threading, torch, jupyter_gpumem\n"
        "@pytest.mark.parametrize('n', [40, 20])\n"
        "def test_it(n):\n"
        "    with jupyter_gpumem.watch() as w:\n"
        "        torch.empty(n * 2**20, dtype=torch.uint8, device='cuda')\n"
        "        pytest.raises(jupyter_gpumem.GpumemError, lambda: w.result)\n"
        "    (device,) = w.result.devices\n"
        "    assert device.peak == n * 2**20 and device.at_peak.line == 5\n"
        "    assert device.at_peak.called_from is None and not torch._C._cuda_isHistoryEnabled()\n"
        "    assert torch.cuda.max_memory_allocated() == 40 * 2**20\n"
    )
    done = machine.run("pytest", "-p", "no:cacheprovider", "test_memory.py")
    assert "2 passed" in done.stdout, done.stdout


def test_a_function_with_the_name_of_pytorchs(machine):
    (machine.folder / "job.py").write_text("def _call_impl(): print(1)\n_call_impl()")
    assert machine.gpumem("run", "--layers", "--", "job.py").stdout == "1\n"
