"""The sidebar, in real JupyterLab in Chromium."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect
from support import snapshots
from support.lab import Lab
from support.machine import HOLD_MEMORY, MIB, eventually, is_alive
from support.page import Page

from jupyter_gpumem.units import size

pytestmark = pytest.mark.long

LEAK = [
    "%load_ext jupyter_gpumem\nimport torch\nfrom torch import nn",
    "model = nn.Linear(8192, 16384, bias=False, device='cuda')\nmodel",
    "w = torch.ones(1024, device='cuda', requires_grad=True)\nlosses = []\n"
    "for step in range(100):\n"
    "    losses.append((torch.randn(2560, 1024, device='cuda') * w).sum())",
    "del model\ntorch.cuda.empty_cache()",
]
VARYING = {
    r"^.* \(pid \d+\)": "PROCESS (pid N)",
    r"\(\d+\)": "(N)",
    r"[\d.]+ [MG]iB": "SIZE",
}


def used(lab):
    return sum(process["bytes"] for process in lab.state()["processes"])


@pytest.mark.needs(mib=4500, pids=True)
@pytest.mark.since_torch(2, 10)
def test_from_a_leak_to_an_empty_gpu(machine, browser):
    lab = Lab(machine, base_url="/user/someone/")
    closed = lab.start_kernel("last week <b>.ipynb")
    lab.execute(closed, HOLD_MEMORY.format(mib=900, card=0, then="").rsplit("time.sleep", 1)[0])
    orphan, keeper = machine.orphan(400)
    page = Page(browser, lab, LEAK)
    page.command("gpumem:open")
    page.run_all()

    holders = page.panel.locator(".gpumem-holders > li")
    expect(holders).to_have_text([re.compile("losses1000 MiB"), re.compile(r"Out\[2\]512 MiB")])
    expect(page.panel.locator(".gpumem-warning")).to_contain_text("empty_cache() freed")
    truth = machine.on_cards()
    last_week, own = sorted(held for pid, held in truth.items() if pid != orphan)
    expect(page.page.locator("#gpumem-status")).to_have_text(f"GPU: {size(own)}")
    others = page.panel.locator(".gpumem-processes > li")
    expect(others.filter(has_text="last week <b>.ipynb")).to_contain_text("tab closed")
    page.page.evaluate("jupyterapp.shell.collapseLeft()")
    page.screenshot("sidebar")

    # A cell is found after it has moved, and a fix is inserted but not run.
    page.notebook("moveCell(2, 0)")
    page.panel.locator(".gpumem-cells button", has_text="w = torch.ones").click()
    assert page.notebook("activeCellIndex") == 0
    page.panel.get_by_role("button", name="%gpumem detach losses").press("Enter")
    assert page.notebook("widgets[1].model.sharedModel.source") == "%gpumem detach losses"

    before = used(lab)
    page.press("Clean")
    expect(page.dialog).to_contain_text("This drops Out[2].")
    dialogs = [page.dialog.inner_text()]
    page.answer("Clean")
    page.expect_report("Freed 512 MiB of GPU memory.")
    eventually(lambda: used(lab) == before - 512 * MIB)
    expect(holders).to_have_count(1)
    expect(page.panel.locator(".gpumem-warning")).to_have_count(0)

    page.press("End", within=others.filter(has_text=str(orphan)))
    expect(page.dialog).to_contain_text(f"This ends them ({keeper})")
    dialogs.append(page.dialog.inner_text())
    page.answer("End")
    page.expect_report(f"Freed {size(truth[orphan])} of GPU memory.")
    assert not is_alive(keeper) and orphan not in machine.on_cards()

    page.press("Release", within=others.filter(has_text="last week"))
    expect(page.dialog).to_contain_text("These can be kept: held")
    dialogs.append(page.dialog.inner_text())
    page.dialog.get_by_label("Keep the variables").uncheck()
    page.answer("Shut down")
    page.expect_report(f"Freed {size(last_week)} of GPU memory.")

    page.press("Release")
    expect(page.dialog).to_contain_text("losses")
    dialogs.append(page.dialog.inner_text())
    snapshots.check("sidebar-dialogs", "\n\n----\n\n".join(dialogs), VARYING)
    page.screenshot("release")
    page.answer("Cancel")
    assert len(machine.on_cards()) == 1
    page.press("Release")
    page.dialog.get_by_label("Keep the variables").uncheck()
    page.answer("Restart")
    page.expect_report(f"Freed {size(own - 512 * MIB)} of GPU memory.")
    assert machine.on_cards() == {}


@pytest.mark.needs(pids=True)
def test_a_hung_kernel_stays_live_and_is_released_with_its_children(machine, browser):
    lab = Lab(machine)
    hang = """
import ctypes, signal, subprocess, torch
open("child", "w").write(str(subprocess.Popen(["sleep", "200"]).pid))
open("job", "w").write(str(subprocess.Popen(["sleep", "200"], start_new_session=True).pid))
x = torch.empty(2**30, dtype=torch.uint8, device="cuda")
signal.signal(signal.SIGINT, signal.SIG_IGN)
ctypes.PyDLL(None).sleep(200)  # holds the GIL
"""
    page = Page(browser, lab, [hang])
    page.command("gpumem:open")
    page.press("Load the extension")
    expect(page.panel).to_contain_text("No tensors are on a GPU.")
    page.command("notebook:run-all-cells")
    expect(page.panel.locator(".gpumem-summary")).to_contain_text(re.compile(r"Uses 1\.\d+ GiB"))
    child = int((machine.folder / "child").read_text())
    job = int((machine.folder / "job").read_text())
    machine.adopt(child)
    machine.adopt(job)
    (kernel,) = [process["pid"] for process in lab.state()["processes"] if process["kernel"]]
    page.command("gpumem:release")
    page.answer("Restart")
    page.expect_report("Freed 1.")
    page.expect_report(f"These detached processes keep running: {job} (sleep 200).")
    assert kernel not in machine.on_cards() and not is_alive(child) and is_alive(job)
    expect(page.page.locator(".jp-InputPrompt").first).not_to_contain_text("*")


@pytest.mark.cuda
def test_it_polls_only_while_visible_and_leaves_an_idle_kernel_alone(machine, browser):
    lab = Lab(machine)
    page = Page(browser, lab, LEAK[:2])
    requests = []

    def note_request(request):
        if "/gpumem/" in request.url:
            requests.append(request.url)

    page.page.on("request", note_request)
    page.command("gpumem:open")
    page.run_all()
    expect(page.panel.locator(".gpumem-holders[aria-busy=false]")).to_contain_text("model")

    def activity():
        return lab.request("api/kernels")[1][0]["last_activity"]

    page.page.wait_for_timeout(1000)
    last = activity()
    requests.clear()
    page.page.wait_for_timeout(3000)
    assert activity() == last and requests
    assert all("no_track_activity=1" in url for url in requests)
    page.page.evaluate("jupyterapp.shell.collapseRight()")
    page.page.wait_for_timeout(1000)
    requests.clear()
    page.page.wait_for_timeout(2500)
    assert requests == []


@pytest.mark.simulated
def test_no_driver_and_another_environment_each_get_a_next_step(machine, browser):
    spec = machine.folder / "data" / "kernels" / "bare"
    spec.mkdir(parents=True)
    start = (
        "import sys, runpy; sys.modules['jupyter_gpumem'] = None; "
        "runpy.run_module('ipykernel', run_name='__main__')"
    )
    argv = [sys.executable, "-c", start, "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "bare", "language": "python"})
    )
    page = Page(browser, Lab(machine, SIMGPU_NVML_INIT_ERROR=9), kernel="bare")
    page.command("gpumem:open")
    expect(page.panel).to_contain_text("the NVIDIA driver is not loaded. Run gpumem doctor")
    page.press("Load the extension")
    expect(page.panel).to_contain_text(
        "not installed in this kernel's environment. Install it there"
    )


def test_a_kernel_of_an_earlier_release_is_told_to_upgrade(machine, browser):
    earlier = "from jupyter_gpumem.frontends import state_file\nstate_file.VERSION -= 1\n"
    page = Page(browser, Lab(machine), [earlier + "%load_ext jupyter_gpumem"])
    page.command("gpumem:open")
    page.run_all()
    expect(page.panel).to_contain_text("too old for the sidebar. Upgrade it")
    expect(page.panel.get_by_role("button", name="Park")).to_have_count(0)
    page.press("Release")
    expect(page.dialog).to_contain_text(re.compile("variables will be lost.*too old"))
    page.screenshot("outdated")


def test_no_server_extension_gets_a_next_step(machine, browser):
    lab = Lab(machine, "--ServerApp.jpserver_extensions=jupyter_gpumem=False")
    page = Page(browser, lab)
    page.command("gpumem:open")
    expect(page.panel).to_contain_text("jupyter server extension enable jupyter_gpumem")
