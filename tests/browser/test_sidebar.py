"""The sidebar and the widget, in real JupyterLab in Chromium."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect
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


def used(lab):
    return sum(each["bytes"] for each in lab.state()["processes"])


@pytest.mark.needs(mib=4500, pids=True)
@pytest.mark.since_torch(2, 10)
def test_from_a_leak_to_an_empty_card(machine, browser):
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
    own, last_week = sorted((n for pid, n in truth.items() if pid != orphan), reverse=True)
    expect(page.page.locator("#gpumem-status")).to_have_text(f"GPU: {size(own)}")
    others = page.panel.locator(".gpumem-processes > li")
    expect(others.filter(has_text="last week <b>.ipynb")).to_contain_text("tab closed")
    page.page.evaluate("jupyterapp.shell.collapseLeft()")
    page.screenshot("light")
    page.command("apputils:change-theme", theme="JupyterLab Dark")
    page.screenshot("dark")

    # A cell is found after it has moved, and a fix is inserted but not run.
    page.notebook("moveCell(2, 0)")
    page.panel.locator(".gpumem-cells button", has_text="w = torch.ones").click()
    assert page.notebook("activeCellIndex") == 0
    page.panel.get_by_role("button", name="%gpumem detach losses").press("Enter")
    assert page.notebook("widgets[1].model.sharedModel.source") == "%gpumem detach losses"

    before = used(lab)
    page.press("Clean")
    expect(page.dialog).to_contain_text("This drops Out[2].")
    page.answer("Clean")
    page.expect_report("The card got back 512 MiB.")
    eventually(lambda: used(lab) == before - 512 * MIB)
    expect(holders).to_have_count(1)
    expect(page.panel.locator(".gpumem-warning")).to_have_count(0)

    page.press("End", within=others.filter(has_text=str(orphan)))
    expect(page.dialog).to_contain_text(f"This ends them ({keeper})")
    page.answer("End")
    page.expect_report(f"The card got back {size(truth[orphan])}.")
    assert not is_alive(keeper) and orphan not in machine.on_cards()

    page.press("Release", within=others.filter(has_text="last week"))
    expect(page.dialog).to_contain_text("To keep them, load the extension")
    page.answer("Shut down")
    page.expect_report(f"The card got back {size(last_week)}.")

    page.press("Release")
    expect(page.dialog).to_contain_text("losses")
    page.screenshot("release")
    page.answer("Cancel")
    assert len(machine.on_cards()) == 1
    page.press("Release")
    page.dialog.get_by_label("Keep the variables").uncheck()
    page.answer("Restart")
    page.expect_report(f"The card got back {size(own - 512 * MIB)}.")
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
    expect(page.panel).to_contain_text("No tensors on a GPU.")
    page.command("notebook:run-all-cells")
    expect(page.panel.locator(".gpumem-summary")).to_contain_text(re.compile(r"Uses 1\.\d+ GiB"))
    child, job = (int((machine.folder / name).read_text()) for name in ("child", "job"))
    machine.adopt(child), machine.adopt(job)
    (kernel,) = (each["pid"] for each in lab.state()["processes"] if each["kernel"])
    page.command("gpumem:release")
    page.answer("Restart")
    page.expect_report("The card got back 1.")
    page.expect_report(f"These detached processes go on: {job} (sleep 200).")
    assert kernel not in machine.on_cards() and not is_alive(child) and is_alive(job)
    expect(page.page.locator(".jp-InputPrompt").first).not_to_contain_text("*")


@pytest.mark.cuda
def test_it_polls_only_while_visible_and_leaves_an_idle_kernel_alone(machine, browser):
    lab = Lab(machine)
    page = Page(browser, lab, LEAK[:2])
    requests = []
    page.page.on("request", lambda r: requests.append(r.url) if "/gpumem/" in r.url else None)
    page.command("gpumem:open")
    page.run_all()
    expect(page.panel.locator(".gpumem-holders[aria-busy=false]")).to_contain_text("model")

    def activity():
        return lab.request("api/kernels")[1][0]["last_activity"]

    page.page.wait_for_timeout(1000)
    last, requests[:] = activity(), []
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
    start = "import sys, runpy; sys.modules['jupyter_gpumem'] = None; runpy.run_module('ipykernel')"
    argv = [
        sys.executable,
        "-c",
        start.replace("')", "', run_name='__main__')"),
        "-f",
        "{connection_file}",
    ]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "bare", "language": "python"})
    )
    page = Page(browser, Lab(machine, SIMGPU_NVML_INIT_ERROR=9), kernel="bare")
    page.command("gpumem:open")
    expect(page.panel).to_contain_text("the NVIDIA driver is not loaded. Run gpumem doctor")
    page.press("Load the extension")
    expect(page.panel).to_contain_text("runs in another environment. Install jupyter-gpumem there")


def test_no_server_extension_gets_a_next_step(machine, browser):
    lab = Lab(machine, "--ServerApp.jpserver_extensions=jupyter_gpumem=False")
    page = Page(browser, lab)
    page.command("gpumem:open")
    expect(page.panel).to_contain_text("jupyter server extension enable jupyter_gpumem")


@pytest.mark.cuda
def test_notebook_7(machine, browser):
    pytest.importorskip("notebook")
    page = Page(browser, Lab(machine, app="notebook"), LEAK[:2], app="notebooks")
    page.run_all()
    page.command("gpumem:open")
    expect(page.panel.locator(".gpumem-holders")).to_contain_text("model")
    page.screenshot("notebook7")
