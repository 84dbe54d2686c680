"""A file that has not been restored is never hidden, and never deleted."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from support.keeping import KEEP, keep, reasons, release
from support.lab import Lab
from support.machine import MIB, eventually, is_alive


@pytest.mark.long
def test_run_all_hides_no_file(machine):
    machine.env["JPY_SESSION_NAME"] = "it's a.ipynb"
    paths = []
    for run in range(5):
        kernel = machine.kernel(torch=False)
        assert all(path in kernel.loaded.text for path in paths)
        kernel.run(f"result = {run}")
        report = release(kernel)
        assert [file["path"] for file in report["waiting"]] == paths
        paths.insert(0, report["kept"])
    long_ago = time.time() - 31 * 24 * 3600
    os.utime(paths[-1], (long_ago, long_ago))

    kernel = machine.kernel(torch=False)
    assert re.search("31 days ago.*The files take .* of disk.*!rm", kernel.loaded.text, re.DOTALL)
    text = kernel.run("%gpumem restore").text
    assert kernel.value("result") == 4 and all(path in text for path in paths)
    oldest = re.findall("%gpumem restore '.*", text)[-1]
    offer = re.search("%gpumem restore --replace.*", kernel.run(oldest).text)[0]
    kernel.run(offer)
    assert kernel.value("result") == 0

    other = machine.kernel(torch=False, JPY_SESSION_NAME="other.ipynb")
    files = other.json("restore --list")["files"]
    assert [file["path"] for file in files] == paths[1:4] and other.loaded.text == ""
    assert files[0]["notebook"] == "it's a.ipynb" and files[0]["variables"] == ["result"]
    assert (files[0]["bytes"], files[0]["time"]) == (
        os.path.getsize(paths[1]),
        os.path.getmtime(paths[1]),
    )


def test_a_folder_that_a_cell_chose_is_in_the_next_step(machine):
    old = machine.kernel(torch=False)
    old.run("import os; os.environ['JUPYTER_GPUMEM_DIR'] = 'big disk'; x = 1")
    step = re.search(
        "`(%gpumem restore[^`]*)`", old.run("%gpumem release --keep", check=False).text
    )[1]
    new = machine.kernel(torch=False)
    new.run(step)
    assert new.value("x") == 1


SET_UP = """
open("options.py", "w").write("CFG = {'lr': 1}")
import os, options
epochs, model = 3, ["untrained"]
"""


def test_after_the_set_up_cell_it_offers_to_replace(machine):
    old = machine.kernel(torch=False, JPY_SESSION_NAME="a.ipynb")
    old.run(
        SET_UP
        + "model[0], options.CFG['lr'], os.environ['STAGE'], losses = 'trained', 2, 'old', [model]"
    )
    path = release(old)["kept"]

    new = machine.kernel(torch=False, JPY_SESSION_NAME="a.ipynb")
    new.run(SET_UP + "options.CFG['lr'], os.environ['STAGE'] = 3, 'new'")
    for _ in range(2):
        assert "%gpumem restore --replace\n" in new.run("%gpumem restore").text
    assert reasons(new.json("restore")["skipped"]).keys() == {"epochs", "model", "options.CFG"}
    state = "[model[0], options.CFG['lr'], os.environ['STAGE'], losses[0] is model]"
    assert new.value(state) == ["untrained", 3, "new", False]
    assert path in machine.kernel(torch=False, JPY_SESSION_NAME="a.ipynb").loaded.text

    assert new.json("restore --replace")["skipped"] == []
    assert new.value(state) == ["trained", 2, "old", True]
    assert new.json("restore --list") == {"files": []}


@pytest.mark.parametrize("flags", ["", "--replace"])
def test_an_interrupted_restore_leaves_nothing(kernel, folder, flags):
    kernel.run("""
        class Slow:
            def __reduce__(self): return wait, (self.values,)
        def wait(values):
            print("loading", flush=True)
            while os.path.exists("wait"): time.sleep(0.01)
            made = Slow(); made.values = values
            return made
        first, slow, last = nn.Linear(999, 999).cuda(), Slow(), mib(30)
        first.itself, slow.values = [first], mib(20)
        os.environ["STAGE"] = "kept"
    """)
    path = kernel.value(KEEP)
    kernel.run(
        "del first, slow, os.environ['STAGE']; last = 'mine'; gc.collect(); torch.cuda.empty_cache()"
    )
    waiting = Path(kernel.value("os.getcwd()"), "wait")
    waiting.touch()
    request = kernel.send(f"%gpumem restore {flags}")
    kernel.collect(request, until=lambda output: output.stdout)
    os.kill(kernel.pid, signal.SIGINT)
    assert "has changed nothing" in kernel.collect(request).error
    waiting.unlink()
    assert kernel.value("[torch.cuda.memory_reserved(), last, 'first' in dir(), os.getenv('STAGE')]") == [0, "mine", False, None]  # fmt: skip
    assert [file["path"] for file in kernel.json("restore --list")["files"]] == [path]


def test_replace_gives_back_what_it_overwrites(kernel, folder):
    kernel.run("x = mib(30)")
    keep(kernel)
    kernel.run("x = mib(200)\n%gpumem restore --replace")
    assert (
        kernel.allocated() == 30 * MIB and kernel.value("torch.cuda.memory_reserved()") < 200 * MIB
    )


@pytest.mark.long
def test_the_variables_follow_a_notebook_that_was_renamed(machine):
    lab = Lab(machine)
    first = lab.start_kernel("Untitled.ipynb")
    lab.execute(first, "%load_ext jupyter_gpumem\nprecious = 1")
    (session,) = lab.request("api/sessions")[1]
    lab.request(
        f"api/sessions/{session['id']}",
        {"path": "named.ipynb", "name": "named.ipynb"},
        method="PATCH",
    )
    pid = eventually(lambda: lab.state(first)["kernel"]["pid"])
    lab.execute(first, "%gpumem release --keep", wait=False)
    eventually(lambda: not is_alive(pid), 60)
    lab.request(f"api/sessions/{session['id']}", method="DELETE")

    is_offered = "%load_ext jupyter_gpumem\nassert bool(__import__('jupyter_gpumem').api.current_session().waiting_files().files) is "
    lab.execute(lab.start_kernel("Untitled.ipynb"), is_offered + "False")
    lab.execute(
        lab.start_kernel("named.ipynb"), is_offered + "True\n%gpumem restore\nassert precious == 1"
    )
