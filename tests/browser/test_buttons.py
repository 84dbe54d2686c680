"""The sidebar's buttons and figures when the kernel or the GPU is not at rest."""

import re
import sys

import psutil
import pytest
from playwright.sync_api import expect
from support.lab import Lab
from support.machine import eventually, is_alive
from support.page import Page

pytestmark = [pytest.mark.long, pytest.mark.simulated]

START = """import time, torch
def mib(n): return torch.empty(n * 2**20, dtype=torch.uint8, device="cuda")
weights = mib(1000)"""
LOADED = f"%load_ext jupyter_gpumem\n{START}"
UNITS = {"B": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}


def mib_after(label, text):
    number, unit = re.search(rf"{label}\s*([\d.]+) (\w+)", text).groups()
    return float(number) * UNITS[unit]


def test_a_double_click_and_a_resume_that_is_refused(lab, browser):
    page = Page(browser, lab, [START])
    page.command("gpumem:open")
    page.run_all()
    park = page.panel.get_by_role("button", name="Park", exact=True)
    park.click()  # This also loads the extension.
    page.expect_report("Parked 1000 MiB")
    # The second click of a slow double click finds Resume under the pointer.
    resume = page.panel.get_by_role("button", name="Resume")
    expect(resume).to_be_enabled()
    page.page.mouse.down(click_count=2)
    page.page.mouse.up(click_count=2)

    other = lab.start_kernel("other.ipynb")
    lab.execute(other, START.replace("1000", "2600"))
    assert lab.state(page.kernel)["kernel"]["parked"] == 1000 * 2**20
    resume.click()
    expect(page.dialog).to_contain_text(
        re.compile(r"Could not resume train.ipynb.*\(other.ipynb\)")
    )
    expect(page.dialog).not_to_contain_text(re.compile("[`/]"))
    page.screenshot("resume-refused")


def test_an_endless_cell_can_be_released_while_park_waits(lab, browser):
    page = Page(browser, lab, [LOADED])
    page.command("gpumem:open")
    page.run_all()
    page.run("while True: time.sleep(0.05)", wait=False)
    page.wait_for_kernel("?.status === 'busy'")
    pending = page.panel.locator(".gpumem-pending")
    page.press("Park")
    page.screenshot("waiting")
    page.press("Cancel", within=pending)
    expect(pending).to_be_empty()

    pid = lab.state(page.kernel)["kernel"]["pid"]
    page.press("Park")
    expect(pending).to_contain_text("Waiting for the cell")
    page.press("Release")
    expect(page.dialog.locator(".gpumem-losses")).to_contain_text("All of its variables")
    page.screenshot("release-busy")
    page.answer("Restart")
    page.expect_report("Freed 1.")
    expect(pending).to_be_empty()
    expect(page.dialog).to_have_count(0)
    assert not is_alive(pid)


def test_all_figures_are_from_one_moment(lab, browser):
    page = Page(browser, lab, [LOADED], height=1200)
    page.command("gpumem:open")
    page.run_all()
    expect(page.panel).to_contain_text("Uses 1.")
    page.run("more = [(mib(50), time.sleep(0.25)) for _ in range(40)]", wait=False)
    seen = set()
    while max(seen, default=0) < 3200:
        text = page.panel.inner_text()
        uses = mib_after("Uses", text)
        # Each of the three figures is rounded to three digits.
        assert uses + mib_after("Free", text) + mib_after("Driver", text) == pytest.approx(
            4096, abs=12
        )
        assert mib_after("GPU PROCESSES\ntrain.ipynb", text) == uses
        seen.add(uses)
        page.page.wait_for_timeout(100)
    assert len(seen) > 2


def test_an_orphan_whose_workers_have_left_its_session(lab, browser):
    workers = """import os
for _ in range(2):
    if not os.fork():
        os.setsid()
        os.write(1, b"left\\n")
        time.sleep(200)
os.read(os.pipe()[0], 1)"""
    code = f"{START}\n{workers}"
    parent = lab.machine.start(sys.executable, "-c", code, new_session=True)
    assert [parent.stdout.readline(), parent.stdout.readline()] == ["left\n"] * 2
    forks = [child.pid for child in psutil.Process(parent.pid).children()]
    for pid in forks:
        lab.machine.adopt(pid)
    parent.kill()
    parent.wait()

    page = Page(browser, lab)
    page.command("gpumem:open")
    expect(page.panel.locator(".gpumem-processes")).to_contain_text("orphan")
    page.press("End")
    page.answer("End")
    page.expect_report("Freed 1.")
    eventually(lambda: not any(map(is_alive, forks)))

    title = page.panel.get_by_role("button", name="GPU usage")
    title.press("Enter")
    expect(title).to_have_attribute("aria-expanded", "false")
    expect(page.panel.locator(".gpumem-bar")).to_be_hidden()


def test_the_widget_follows_the_kernel(lab, browser):
    page = Page(browser, lab, [LOADED, "%gpumem widget"], height=1400)
    page.run_all()
    widget = page.page.locator(".jp-Cell").nth(1).locator(".jp-OutputArea")
    resume = widget.get_by_role("button", name="Resume")
    page.press("Park", within=widget)
    expect(resume).to_be_enabled()
    page.run("%gpumem resume")
    expect(resume).to_be_disabled()
    expect(widget).not_to_contain_text(re.compile("parked", re.IGNORECASE))

    page.run("%gpumem offload weights")
    resume.click()
    expect(widget).to_contain_text("Brought 1000 MiB back")

    page.run("%config GpuMem.park_after_minutes = 0.02")
    expect(resume).to_be_enabled()
    expect(widget).to_contain_text("parked")


def test_reports_under_cells_fit_between_both_sidebars(lab, browser):
    long_line = "a_rather_long_name_for_a_list = [mib(100) for a_long_loop_variable in range(3)]"
    failing = "kept = mib(300); torch.cuda.empty_cache(); mib(9000)"
    page = Page(browser, lab, [LOADED, long_line, failing], height=1400)
    page.command("gpumem:open")
    page.run_all()
    for command in ("cells", "why"):
        page.run(f"%gpumem {command}")
        output = page.page.locator(".jp-Cell").last.locator(".jp-OutputArea-output")
        output.scroll_into_view_if_needed()
        page.screenshot(command)
        assert output.evaluate("node => node.scrollWidth <= node.clientWidth")

    page.run("%%gpuspill\nlarge = [mib(500).zero_() for _ in range(7)]")
    expect(page.panel.locator(".gpumem-summary")).to_contain_text("spilled into CPU RAM")
    page.screenshot("spilled")


def test_without_a_driver_that_is_said_once(machine, browser):
    page = Page(browser, Lab(machine, SIMGPU_NVML_INIT_ERROR=9), [LOADED])
    page.command("gpumem:open")
    page.run_all()
    expect(page.panel.locator(".gpumem-holders")).to_contain_text("weights")
    assert page.panel.inner_text().count("driver is not loaded") == 1
    bar = page.panel.locator(".gpumem-bar")
    unknown = bar.locator("[data-part=unknown]")
    assert unknown.bounding_box()["width"] > 0.8 * bar.bounding_box()["width"]
    page.command("gpumem:end-orphan")
    page.expect_report("Whether there are orphaned processes is unknown")
    page.screenshot("no-driver")
