"""The Fix button: under the cell, in the sidebar and in the widget."""

import pytest
from playwright.sync_api import expect
from support.lab import Lab
from support.page import Page

pytestmark = [pytest.mark.long, pytest.mark.simulated, pytest.mark.since_torch(2, 10)]

START = "%load_ext jupyter_gpumem\nimport torch\nfrom torch import nn"
MODEL = "net = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1)).cuda()"
GRAPHS = """losses = []
for step in range(60):
    loss = net(torch.randn(8192, 1024, device="cuda")).mean()
    losses.append(loss)"""
BATCHES = """for step in range(2):
    net(torch.randn(batch_size, 1024, device="cuda")).mean().backward()"""


def source(page, index):
    return page.notebook(f"widgets[{index}].model.sharedModel.source")


def run_cell(page, index):
    page.notebook(f"activeCellIndex = {index}")
    return page.page.evaluate("jupyterapp.commands.execute('notebook:run-cell')")


def has_failed(page, index):
    outputs = page.notebook(f"widgets[{index}].model.outputs.toJSON()")
    return any(output["output_type"] == "error" for output in outputs)


def test_under_the_cell_with_undo_and_a_refusal(lab, browser):
    page = Page(browser, lab, [f"{START}\n%xmode Minimal", MODEL, GRAPHS], height=1000)
    page.command("gpumem:open")
    page.page.evaluate("jupyterapp.shell.collapseLeft()")
    page.run_all()
    bar = page.page.locator(".gpumem-fix-bar")
    diagnosis = page.panel.locator(".gpumem-diagnosis")
    expect(diagnosis).to_contain_text("In[3] failed")
    full = lab.state(page.kernel)["kernel"]["bytes"]

    page.notebook("moveCell(2, 1)")
    page.notebook("moveCell(1, 2)")
    expect(bar).to_have_count(1)

    # The diagnosis outlasts other work, and leads back to its cell.
    page.run("small = torch.ones(9, device='cuda')")
    page.press("In[3] failed", within=diagnosis)
    assert page.notebook("activeCellIndex") == 2

    page.notebook("widgets[2].model.sharedModel.updateSource(0, 0, '# mine\\n')")
    page.press("Fix", within=bar)
    expect(page.dialog).to_contain_text("In[3] has been edited or deleted since it ran")
    page.screenshot("fix-refused")
    page.dismiss()
    assert lab.state(page.kernel)["kernel"]["bytes"] >= full
    page.notebook("widgets[2].model.sharedModel.updateSource(0, 7, '')")

    page.press("Fix", within=bar)
    expect(page.dialog.locator(".gpumem-added")).to_contain_text("losses.append(loss.")
    page.screenshot("fix")
    assert source(page, 2) == GRAPHS
    page.answer("Fix")
    expect(bar).to_contain_text("Changed In[3]. Now run In[3] again.")
    expect(diagnosis).to_contain_text("Now run In[3] again.")
    page.screenshot("fixed")
    corrected = source(page, 2)
    assert corrected != GRAPHS and page.notebook("widgets.length") == 4

    editor = page.page.locator(".jp-Cell").nth(2).locator(".cm-content")
    editor.press("Control+z")
    expect(bar.get_by_role("button", name="Fix")).to_be_visible()
    assert source(page, 2) == GRAPHS
    editor.press("Control+Shift+z")
    assert source(page, 2) == corrected

    run_cell(page, 2)
    assert not has_failed(page, 2)
    expect(bar).to_have_count(0)
    expect(diagnosis).to_have_count(0)


def test_in_the_sidebar_a_measured_batch_goes_into_an_earlier_cell(lab, browser):
    page = Page(browser, lab, ["batch_size = 131072", START, MODEL, BATCHES], height=1000)
    page.command("gpumem:open")
    page.run_all()
    page.press("Fix")
    expect(page.dialog).to_contain_text("measures the largest batch")
    page.answer("Fix")
    expect(page.dialog.locator(".gpumem-removed")).to_contain_text("batch_size = 131072")
    page.screenshot("fix-batch")
    assert source(page, 0) == "batch_size = 131072"
    page.answer("Change the code")
    expect(page.panel).to_contain_text("Changed In[1]. Now run In[1], In[4] again.")
    assert int(source(page, 0).split()[-1]) < 131072
    run_cell(page, 0)
    run_cell(page, 3)
    assert not has_failed(page, 3)


def test_work_that_is_done_is_not_offered_again(lab, browser):
    cell = f"runs.append('trained')\n{GRAPHS}"
    page = Page(browser, lab, [START, f"{MODEL}\nruns = []", cell], height=1000)
    page.run_all()
    bar = page.page.locator(".gpumem-fix-bar")
    page.press("Fix", within=bar)
    expect(page.dialog).to_contain_text("It adds a cell")
    page.answer("Fix")
    next_step = "This time, run the new cell under In[3] instead."
    expect(bar).to_contain_text(next_step)
    page.page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    page.page.reload()
    page.wait_for_kernel()
    page.notebook("scrollToItem(3).then(() => null)")
    expect(bar).to_contain_text(next_step)
    assert source(page, 3).startswith("# Run this once in place of In[3]")
    page.screenshot("fixed-partly")
    assert source(page, 2).startswith("runs.append") and source(page, 2) != cell
    run_cell(page, 3)
    assert not has_failed(page, 3)
    lab.execute(page.kernel, "assert runs == ['trained']")
    expect(bar).to_have_count(0)


def test_in_the_widget(lab, browser):
    page = Page(browser, lab, [f"{START}\n%gpumem widget", MODEL, GRAPHS], height=1400)
    page.run_all()
    widget = page.page.locator(".jp-Cell").first.locator(".jp-OutputArea")
    widget.get_by_role("button", name="Fix").dblclick()
    corrected = widget.locator("pre:visible", has_text="losses = []")
    expect(corrected).to_have_count(1)
    page.screenshot("widget-fixed")
    page.run(corrected.inner_text())
    assert not has_failed(page, 3) and page.notebook("widgets.length") == 4
    expect(widget).not_to_contain_text("Out of GPU memory")


def test_notebook_7_folds_the_traceback_and_not_the_diagnosis(machine, browser):
    pytest.importorskip("notebook")
    cell = f"print('step\\n' * 150)\n{GRAPHS}"
    lab = Lab(machine, app="notebook", SIMGPU_MIB=4096)
    page = Page(browser, lab, [START, MODEL, cell], app="notebooks", height=1400)
    page.run_all()
    failed = page.page.locator(".jp-Cell").nth(2)
    expect(failed.locator(".gpumem-alert")).to_be_in_viewport(ratio=0.99)
    page.screenshot("notebook7-diagnosis")
    assert failed.locator(".jp-OutputArea-child").first.bounding_box()["height"] < 300
    page.press("Fix", within=failed)
    page.answer("Fix")
    expect(failed).to_contain_text("Changed In[3].")

    page.command("gpumem:open")
    expect(page.panel.locator(".gpumem-holders")).to_contain_text("net")
    page.screenshot("notebook7")
