"""`%gpumem widget`, in real JupyterLab in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect
from support.lab import Lab
from support.machine import eventually, is_alive
from support.page import Page

pytestmark = [pytest.mark.long, pytest.mark.needs(pids=True, mib=2400)]

CELLS = [
    "%load_ext jupyter_gpumem\nimport os, time, torch",
    "big = torch.empty(2**27, device='cuda')\nbig",
    "%gpumem widget",
]
GRAPHS = """w = torch.ones(1024, device="cuda", requires_grad=True)
losses = [(torch.randn(2048, 1024, device="cuda") * w).sum() for _ in range(200)]"""


def saved_widget(page, machine):
    page.page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    notebook = json.loads((machine.folder / "train.ipynb").read_text())
    bundle = {}
    for output in notebook["cells"][2]["outputs"]:
        bundle.update(output["data"])
    return bundle


def test_it_follows_the_cells_and_leaves_a_plain_last_state(machine, browser):
    lab = Lab(machine)
    page = Page(browser, lab, CELLS, height=1400)
    page.run_all()
    output = page.page.locator(".jp-Cell").nth(2).locator(".jp-OutputArea")
    expect(output).to_contain_text("big: float32")
    page.run("del big")
    expect(output).to_contain_text("Out[2]: float32")
    page.press("Clean", within=output)
    expect(output).to_contain_text("Would drop Out[2].")
    page.screenshot("widget")
    output.get_by_role("button", name="Confirm").dblclick()
    expect(output).to_contain_text("Freed 512 MiB of tensors")
    expect(output.get_by_text("As of").locator("visible=true")).to_have_count(1)

    page.run(GRAPHS)
    expect(output).to_contain_text(re.compile(r"(1.56 GiB|at least [\d.]+ \w+)\s*losses"))
    assert "losses" in "".join(saved_widget(page, machine)["text/plain"])
    page.run("del losses\nwhile not os.path.exists('end'): time.sleep(0.05)", wait=False)
    expect(output).to_contain_text("the buttons wait")
    (machine.folder / "end").touch()
    expect(output).not_to_contain_text("the buttons wait")
    page.press("Park", within=output)
    expect(output).to_contain_text("4.00 KiB is parked")
    page.press("Resume", within=output)
    expect(output).to_contain_text("Brought 4.00 KiB back")

    pid = lab.state(page.kernel)["kernel"]["pid"]
    page.press("Release", within=output)
    expect(output).to_contain_text("Would keep")
    page.run("precious = 1")
    page.press("Keep and release", within=output)
    expect(output).to_contain_text("Nothing was done")
    page.press("Release", within=output)
    expect(output).to_contain_text("Would keep 5 variables")
    answers = output.locator("button.mod-primary, button.mod-danger")
    expect(answers).to_have_text(["Keep and release", "Release and lose all variables"])
    expect(output.locator("button.mod-danger")).to_have_count(1)
    page.screenshot("widget-release")
    page.press("Keep and release", within=output)
    eventually(lambda: not is_alive(pid))
    page.dialog.locator("button").last.click()
    expect(output).to_contain_text(re.compile("Kept 5 variables.*%gpumem restore", re.S))
    expect(output.locator(".jupyter-widgets")).to_have_count(0)
    expect(output.get_by_text("Kept 5 variables")).to_be_visible()
    assert saved_widget(page, machine).keys() == {"text/plain", "text/html"}
    page.screenshot("widget-released")


def test_in_a_notebook_that_is_opened_again(machine, browser):
    lab = Lab(machine)
    page = Page(browser, lab, CELLS)
    page.run_all()
    expect(page.page.locator(".jp-Cell").nth(2)).to_contain_text("big: float32")
    saved_widget(page, machine)
    lab.request(f"api/kernels/{page.kernel}/restart", {})
    page.page.reload()
    page.wait_for_kernel()
    expect(page.page.locator(".jp-Cell").nth(2).get_by_text("big: float32")).to_be_visible()
    page.screenshot("widget-reopened")
