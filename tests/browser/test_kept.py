"""Kept variables in the sidebar, and what a Release says about them."""

import re

import pytest
from playwright.sync_api import expect
from support.machine import eventually
from support.page import Page

from jupyter_gpumem.units import size

pytestmark = [pytest.mark.long, pytest.mark.simulated]

WEIGHTS = "import torch\nweights, best = torch.ones(2**25).cuda(), 1"


def kept_files(lab):
    return list(lab.machine.folder.glob("kept/*.kept"))


def test_waiting_files_without_the_extension(lab, browser):
    page = Page(browser, lab, ["best = 1"], height=1000)
    page.command("gpumem:open")
    page.run_all()
    assert lab.state(page.kernel)["kernel"]["status"] == "unloaded"
    page.press("Release")
    expect(page.dialog).to_contain_text("These can be kept: best.")
    page.answer("Shut down")
    waiting = page.panel.locator(".gpumem-kept > li")
    expect(page.panel).to_contain_text("No kernel is running")
    expect(waiting).to_contain_text("best")

    page.start_kernel()
    page.run("best = 2")
    expect(page.panel).to_contain_text("Load the extension in this kernel")
    page.screenshot("kept")
    page.press("Restore")
    expect(page.dialog).to_contain_text("a variable of that name already exists")
    page.dismiss()
    page.press("Release")
    expect(page.dialog).to_contain_text(re.compile("An earlier file still waits.*: best"))
    page.screenshot("release-earlier")
    page.answer("Shut down")
    expect(waiting).to_have_count(2)

    # Replace starts a kernel, and takes the file that was clicked and not the newest.
    page.press("Replace", within=waiting.last)
    page.screenshot("replace")
    page.answer("Replace")
    page.expect_report("Restored 1 variable.")
    lab.execute(page.kernel, "assert best == 1")
    expect(waiting).to_have_count(1)

    newest = lab.state(page.kernel)["kept"][0]["path"]
    page.press("Delete")
    page.answer("Cancel")
    assert newest in map(str, kept_files(lab))
    page.press("Delete")
    page.answer("Delete")
    expect(waiting).to_have_count(0)
    assert newest not in map(str, kept_files(lab))


def test_the_files_of_a_renamed_notebook_stay_in_sight(lab, browser):
    page = Page(browser, lab, ["best = 1"], name="first try.ipynb")
    page.command("gpumem:open")
    page.run_all()
    page.press("Release")
    page.answer("Shut down")
    expect(page.panel).to_contain_text("No kernel is running")
    page.page.evaluate("jupyterapp.shell.currentWidget.context.rename('second try.ipynb')")
    expect(page.panel).to_contain_text("From first try.ipynb, which has been renamed")
    page.press("Restore")
    page.expect_report("Restored 1 variable.")


def test_a_restart_gives_the_net_figure_and_a_parked_kernel_stays_parked(lab, browser):
    page = Page(browser, lab, [f"{WEIGHTS}\ntorch.ones(2**26, device='cuda');"])
    page.command("gpumem:open")
    page.run_all()
    (before,) = lab.machine.on_cards().values()
    page.press("Release")
    page.answer("Restart")
    page.expect_report("Restored 3 variables.")
    (after,) = lab.machine.on_cards().values()
    page.expect_report(f"Freed {size(before - after)} of GPU memory.")

    page.press("Park")
    expect(page.status).to_contain_text("128 MiB parked")
    page.press("Release")
    page.answer("Restart")
    report = re.compile("No GPU memory was freed.*128.MiB is parked again")
    expect(
        page.page.locator(".jp-toast-message, .jp-Dialog").filter(has_text=report)
    ).to_be_visible()
    assert list(lab.machine.on_cards().values()) == [after - 128 * 2**20]
    lab.execute(page.kernel, "assert weights[-9:].cpu().tolist() == [1] * 9")


def test_a_kernel_that_dies_during_the_keep(lab, browser):
    cell = """import os, pathlib
class Fatal:
    def __reduce__(self):
        if list(pathlib.Path("kept").glob("*.unfinished")): os._exit(1)
        return Fatal, ()
fatal = Fatal()"""
    page = Page(browser, lab, [cell])
    page.run_all()
    page.command("gpumem:release")
    page.answer("Restart")
    expect(page.dialog).to_contain_text("Kernel Restarting")
    page.dialog.locator("button").last.click()
    expect(page.dialog).to_contain_text("before its variables had been saved, so they are lost")
    page.screenshot("died")
    assert kept_files(lab) == []


def test_when_no_variable_or_many_cannot_be_kept(lab, browser):
    cell = "globals().update({f'lost{n}': (item for item in []) for n in range(41)})"
    page = Page(browser, lab, [cell])
    page.run_all()
    page.command("gpumem:release")
    expect(page.dialog).to_contain_text("None of its variables can be kept.")
    expect(page.dialog.get_by_label("Keep the variables")).to_have_count(0)
    page.answer("Cancel")

    page.run("answer = 42")
    page.command("gpumem:release")
    expect(page.dialog).to_contain_text("These can be kept: answer.")
    losses = page.dialog.locator(".gpumem-losses")
    expect(losses).to_contain_text("41 variables will be lost")
    expect(losses.locator("p")).to_have_count(41)
    page.screenshot("release-losses")
    page.answer("Cancel")
    eventually(lambda: not list(lab.machine.folder.glob("kept/*")))
