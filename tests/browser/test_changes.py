"""The sidebar stays correct while kernels, servers and GPUs change."""

import re

import pytest
from playwright.sync_api import expect
from support.lab import Lab
from support.machine import MIB, eventually, is_alive
from support.page import Page

pytestmark = [pytest.mark.long, pytest.mark.cuda]

START = """%load_ext jupyter_gpumem
import os, time, torch
def mib(n, gpu=0): return torch.empty(n * 2**20, dtype=torch.uint8, device=f"cuda:{gpu}")
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.05)
"""
OUR_ROUTES = re.compile("/gpumem/")


def open_and_run(browser, lab, more="", **options):
    page = Page(browser, lab, [START + more], **options)
    page.command("gpumem:open")
    page.run_all()
    return page


def test_restarts_and_a_server_that_cannot_be_reached(machine, browser):
    lab = Lab(machine)
    page = Page(browser, lab)
    page.command("gpumem:open")
    restarts = (
        lambda: lab.request(f"api/kernels/{page.kernel}/restart", {}),
        lambda: page.run("import os; os._exit(0)", wait=False),
    )
    for restart in restarts:
        page.press("Load the extension")
        expect(page.panel).to_contain_text("No tensors are on a GPU.")
        pid = lab.state(page.kernel)["kernel"]["pid"]
        restart()
        expect(page.panel).to_contain_text("Load the extension in this kernel")
        page.page.wait_for_timeout(5000)  # This is longer than the wait for a state file.
        expect(page.panel).not_to_contain_text("another machine")
        assert not is_alive(pid)
    page.dialog.locator("button").last.click()  # JupyterLab reports the dead kernel.

    pid = lab.state(page.kernel)["kernel"]["process"]
    for unreachable in (re.compile("/gpumem/|/restart"), re.compile("/restart")):
        page.press("Release")
        expect(page.dialog).to_contain_text("This ends its kernel")
        page.page.route(unreachable, lambda route: route.abort())
        page.answer("Restart")
        expect(page.dialog).to_contain_text(re.compile("does not answer|did not end the kernel"))
        page.page.unroute(unreachable)
        page.dismiss()
        expect(page.page.locator(".jp-toast-message", has_text="GPU")).to_have_count(0)
        assert is_alive(pid)


@pytest.mark.simulated
def test_figures_and_the_warning_while_memory_grows(machine, browser):
    lab = Lab(machine, SIMGPU_MIB=40960)
    page = open_and_run(browser, lab, "kept = [mib(2)]")
    page.run("for _ in range(16): kept.append(mib(1000)); time.sleep(0.5)", wait=False)
    seen = []
    while not seen or seen[-1]["allocated"] < 16000 * MIB:
        seen += lab.state(page.kernel)["cards"]
        page.page.wait_for_timeout(50)
    split = [gpu for gpu in seen if gpu["is_split"] and gpu["allocated"]]
    assert {(gpu["unattributed"], gpu["overhead"]) for gpu in split} == {(0, 300 * MIB)}
    assert len({gpu["allocated"] for gpu in split}) > 3
    assert all(gpu["free"] for gpu in seen)

    page.run("while True: kept.append(mib(20) + 1); time.sleep(0.03)", wait=False)
    warning = page.panel.locator(".gpumem-warning")
    expect(warning).to_contain_text("Interrupt the cell")
    page.command("notebook:interrupt-kernel")
    expect(warning).to_contain_text("Memory kept growing in In[3]")
    expect(warning).not_to_contain_text("Interrupt")


@pytest.mark.needs(pids=True)
def test_a_reload_during_a_cell_and_a_request_that_fails(machine, browser):
    page = open_and_run(browser, Lab(machine), "x = mib(100); mib(60)")
    expect(page.status).to_contain_text("MiB")
    page.run("wait_for('grow'); y = mib(1024); wait_for('end')", wait=False)
    page.wait_for_kernel("?.status === 'busy'")
    page.command("docmanager:save")
    page.page.reload()
    page.wait_for_kernel("")
    page.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseRight())")
    expect(page.status).to_contain_text("MiB")
    page.page.route(OUR_ROUTES, lambda route: route.abort())
    expect(page.status).to_be_hidden()
    page.page.wait_for_timeout(9000)
    page.page.unroute(OUR_ROUTES)
    expect(page.status).to_contain_text("MiB")
    (machine.folder / "grow").touch()
    expect(page.status).to_contain_text("GiB")

    page.command("gpumem:open")
    expect(page.panel.locator(".gpumem-timeline")).to_contain_text("no data")
    watched = page.panel.locator(".gpumem-watched").get_attribute("d")
    starts = [float(start) for start in re.findall(r"M([\d.]+) 1V0h", watched)]
    widths = [float(width) for width in re.findall(r"V0h([\d.]+)", watched)]
    assert starts[-1] - starts[0] > sum(widths[:-1]) + 3
    page.panel.get_by_role("button", name="Clean", exact=True).dblclick()
    expect(page.panel.locator(".gpumem-pending")).to_contain_text("Waiting for the cell")
    (machine.folder / "end").touch()
    expect(page.dialog).to_contain_text("This drops Out[1]")
    page.answer("Cancel")
    expect(page.panel.locator(".gpumem-pending")).to_be_empty()
    expect(page.dialog).to_have_count(0)


@pytest.mark.simulated
def test_two_gpus_a_job_and_a_console(machine, browser):
    lab = Lab(machine, SIMGPU_MIB="8192,8192", SIMGPU_REVERSE_ORDER=1)
    (machine.folder / "train.py").write_text(
        "import time, torch; x = torch.empty(2**27, device='cuda'); time.sleep(200)"
    )
    page = open_and_run(browser, lab, "first, second = mib(100), mib(200, 1)", height=1100)
    page.run("import subprocess; job = subprocess.Popen(['python', 'train.py'])")
    row = page.panel.locator(".gpumem-processes > li")
    expect(row.locator(".gpumem-jobs")).to_contain_text("python train.py812 MiB")
    expect(row).to_contain_text("GPU 0 (cuda:1): 500 MiB · GPU 1 (cuda:0): 400 MiB")
    expect(page.panel.locator(".gpumem-legend").first).to_contain_text("Subprocesses812 MiB")
    expect(page.panel).not_to_contain_text(re.compile(r"Others|[Cc]ard \d"))
    expect(page.panel.locator(".gpumem-holders > li").first).to_contain_text("GPU 0 (cuda:1)")
    expect(page.page.locator(".jp-OutputArea").first).to_contain_text("GPU 1 (cuda:0)  +100 MiB")
    kernel = lab.state(page.kernel)["kernel"]["pid"]
    job = lab.state()["processes"][1]
    machine.adopt(job["pid"])
    assert job["started_by"] == kernel
    assert (
        "↳ python train.py, started by"
        in machine.gpumem("processes", SIMGPU_MIB="8192,8192").stdout
    )
    assert page.panel.locator(".gpumem-cells code").first.bounding_box()["width"] > 120
    page.screenshot("two-gpus")

    page.command("console:create", kernelPreference={"name": "python3"})
    expect(page.status).to_have_text("GPU: 0 B")
    console = page.page.locator(".jp-ConsolePanel")
    expect(console).to_be_visible()
    lab.execute(page.kernel, "import torch; x = torch.empty(2**20, device='cuda')")
    expect(page.status).to_have_text("GPU: 320 MiB")
    expect(row.filter(has_text="Console 1")).to_contain_text("320 MiB")
    expect(page.panel.get_by_role("heading", name="Console 1")).to_be_visible()


@pytest.mark.simulated
def test_a_container_without_the_extension(machine, browser):
    page = Page(browser, Lab(machine, SIMGPU_PID_OFFSET=100_000))
    page.command("gpumem:open")
    page.run("import torch; x = torch.empty(2**27, device='cuda')")
    summary = page.panel.locator(".gpumem-summary")
    expect(summary).to_contain_text(
        "GPU memory unknownThe GPU driver does not list this kernel's pid"
    )
    expect(page.status).to_have_text("GPU: unknown")
    expect(page.panel.locator(".gpumem-legend")).to_contain_text("Unattributed812 MiB")
    page.screenshot("container")


@pytest.mark.simulated
def test_a_lost_gpu(machine, browser):
    page = Page(browser, Lab(machine, SIMGPU_NVML_ERROR=15))
    page.command("gpumem:open")
    page.press("Load the extension")
    expect(page.panel).to_contain_text("No tensors are on a GPU.")
    assert page.panel.inner_text().count("the GPU is lost") == 1
    expect(page.panel).not_to_contain_text("lists no process")
    page.press("Clean")
    page.expect_report("Nothing to clean: the NVIDIA driver reports that the GPU is lost")
    page.screenshot("lost")


@pytest.mark.needs(pids=True)
def test_which_orphan(machine, browser):
    machine.env["JPY_SESSION_NAME"] = "/home/someone/old run.ipynb"
    first, _ = machine.orphan(100, arguments=["ipykernel"])
    second, keeper = machine.orphan(200, arguments=["ipykernel"])
    page = Page(browser, Lab(machine))
    page.command("gpumem:open")
    expect(page.panel.get_by_role("button", name="End")).to_have_count(2)  # Both have been seen.
    page.command("gpumem:end-orphan")
    options = page.dialog.locator("option")
    labels = [re.compile(rf"^old run.ipynb · \d+ MiB · pid {pid}$") for pid in (second, first)]
    expect(options).to_have_text(labels)
    page.dialog.locator("button.jp-mod-accept").click()
    page.answer("End")
    eventually(lambda: not is_alive(keeper))
