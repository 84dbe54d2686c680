"""Park, Resume, and a Release that keeps the variables."""

import re

import pytest
from playwright.sync_api import expect
from support.lab import Lab
from support.machine import eventually, is_alive
from support.page import KERNEL, Page

pytestmark = [pytest.mark.long, pytest.mark.needs(pids=True)]

WORK = """%load_ext jupyter_gpumem
import torch
weights, numbers = torch.ones(2**25).cuda(), (n for n in [1])"""
CHECK = "assert weights.is_cuda and weights[-9:].cpu().tolist() == [1] * 9"


def test_this_notebook(machine, browser):
    lab = Lab(machine)
    page = Page(browser, lab, [WORK], height=1000)
    page.command("gpumem:open")
    page.run_all()
    park = page.panel.get_by_role("button", name="Park", exact=True)
    park.press("Enter")
    page.expect_report("Parked 128 MiB. Freed 128 MiB of GPU memory.")
    expect(page.status).to_contain_text("128 MiB parked")
    page.screenshot("parked")
    expect(page.panel.get_by_role("button", name="Resume")).to_be_focused()
    page.page.keyboard.press("Enter")
    page.expect_report("Brought 128 MiB back")

    page.run("too_large = torch.empty(2**40, device='cuda')")
    diagnosis = page.panel.locator(".gpumem-diagnosis")
    expect(diagnosis).to_contain_text(re.compile(r"In\[2\] failed.*4.00 TiB"))
    page.screenshot("diagnosis")
    page.notebook("activeCell.model.sharedModel.setSource('small = weights[:9] + 1')")
    page.command("notebook:run-cell")
    expect(diagnosis).to_have_count(0)
    for button in page.panel.get_by_role("button").all():
        expect(button).to_have_accessible_name(re.compile(r"\w"))

    old = lab.state(page.kernel)["kernel"]["pid"]
    # A search for holders makes the kernel busy in the same way.
    hidden = "{code: '__import__(\"time\").sleep(2)', silent: true}"
    page.page.evaluate(f"void {KERNEL}.requestExecute({hidden})")
    page.wait_for_kernel("?.status === 'busy'")
    page.press("Release")
    expect(page.dialog).to_contain_text(
        re.compile("weights.*numbers cannot be kept, because .*generator")
    )
    page.screenshot("release-keep")
    page.answer("Restart")
    expect(page.dialog).to_contain_text("Restored 3 variables")
    page.screenshot("restored")
    page.dismiss()
    expect(page.panel.locator(".gpumem-holders")).to_contain_text("weights")
    lab.execute(page.kernel, CHECK)
    assert not is_alive(old)

    page.press("Release")
    page.answer("Shut down")
    page.expect_report("The variables wait in the sidebar")
    assert machine.on_cards() == {}
    page.press("Restore")
    page.expect_report("Restored 3 variables.")
    expect(page.panel).not_to_contain_text("Kept variables")
    lab.execute(page.kernel, CHECK)


def test_a_loss_that_only_the_proof_finds_is_asked_about(machine, browser):
    lab = Lab(machine)
    cell = """%load_ext jupyter_gpumem
class Brittle:
    def __reduce__(self): return int, ("no number",)
brittle, log = Brittle(), open("log", "w"); log.write("written");"""
    page = Page(browser, lab, [cell, "%gpumem widget"], height=1000)
    page.command("gpumem:open")
    page.run_all()
    page.command("gpumem:release")
    page.answer("Restart")
    expect(page.dialog).to_contain_text("brittle cannot be kept, because it cannot be loaded again")
    page.screenshot("release-loss")
    page.answer("Cancel")
    eventually(lambda: not list(machine.folder.glob("kept/*")))
    assert (machine.folder / "log").read_text() == "written"

    pid = lab.state(page.kernel)["kernel"]["pid"]
    widget = page.page.locator(".jp-Cell").nth(1).locator(".jp-OutputArea")
    page.press("Release", within=widget)
    page.press("Keep and release", within=widget)
    expect(widget).to_contain_text("brittle cannot be kept")
    page.screenshot("widget-loss")
    assert is_alive(pid)
    page.press("Keep the rest and release", within=widget)
    eventually(lambda: not is_alive(pid))


def test_a_notebook_whose_tab_is_closed(machine, browser):
    lab = Lab(machine)
    other = lab.start_kernel("other.ipynb")
    lab.execute(other, WORK + "; del numbers")
    page = Page(browser, lab)
    page.command("gpumem:open")
    row = page.panel.locator(".gpumem-processes > li", has_text="other.ipynb")
    page.press("Park", within=row)
    expect(row).to_contain_text("128 MiB parked · tab closed")
    page.screenshot("other-parked")
    page.press("Resume", within=row)
    page.expect_report("Brought 128 MiB back")
    old = lab.state(other)["kernel"]["pid"]
    page.press("Release", within=row)
    page.answer("Restart")
    page.expect_report("Restored 2 variables.")
    lab.execute(other, CHECK)
    assert not is_alive(old)


def test_a_parked_kernel_is_still_culled(machine, browser):
    lab = Lab(
        machine,
        "--MappingKernelManager.cull_idle_timeout=20",
        "--MappingKernelManager.cull_interval=1",
        "--MappingKernelManager.cull_connected=True",
    )
    page = Page(browser, lab, [WORK + "\n%config GpuMem.park_after_minutes = 0.02"])
    page.command("gpumem:open")
    page.run_all()
    expect(page.panel.locator(".gpumem-summary")).to_contain_text("128 MiB parked")
    eventually(lambda: lab.request("api/kernels")[1] == [], 60)
