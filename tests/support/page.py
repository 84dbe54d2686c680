"""Drive JupyterLab in Chromium."""

import os
import shutil
from pathlib import Path

import nbformat
from playwright.sync_api import expect

expect.set_options(timeout=30_000)
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
KERNEL = "jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
RUN = """async code => {
  const notebook = jupyterapp.shell.currentWidget.content;
  notebook.model.sharedModel.addCell({ cell_type: 'code', source: code });
  notebook.activeCellIndex = notebook.widgets.length - 1;
  await jupyterapp.commands.execute('notebook:run-cell');
}"""


def launch(playwright):
    return playwright.chromium.launch(executable_path=_chromium(), args=QUIET)


def _chromium():
    if os.environ.get("CHROMIUM"):
        return os.environ["CHROMIUM"]
    for name in ("chromium", "chromium-browser", "google-chrome"):
        path = shutil.which(name)
        if path:
            return path
    raise AssertionError("Chromium is missing: install the chromium package, or set CHROMIUM")


def _as_cell(cell):
    if isinstance(cell, str):
        return nbformat.v4.new_code_cell(cell)
    return cell


class Page:
    def __init__(
        self,
        browser,
        lab,
        cells=(),
        name="train.ipynb",
        app="lab/tree",
        kernel="python3",
        height=900,
    ):
        notebook = nbformat.v4.new_notebook(cells=[_as_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {
            "name": kernel,
            "display_name": kernel,
            "language": "python",
        }
        nbformat.write(notebook, lab.machine.folder / name)
        self.page = browser.new_context(viewport={"width": 1280, "height": height}).new_page()
        shutil.rmtree(lab.machine.folder / "config/lab/workspaces", ignore_errors=True)
        self.page.goto(f"{lab.url}{app}/{name}?token={lab.token}")
        self.wait_for_kernel()
        self.status = self.page.locator("#gpumem-status")
        self.panel = self.page.locator("#gpumem-panel")
        self.dialog = self.page.locator(".jp-Dialog")

    def wait_for_kernel(self, condition="?.status === 'idle'"):
        self.page.wait_for_function(f"window.{KERNEL}{condition}", timeout=90_000)

    @property
    def kernel(self):
        return self.page.evaluate(f"{KERNEL}.id")

    def start_kernel(self):
        context = "jupyterapp.shell.currentWidget.sessionContext"
        self.page.evaluate(f"{context}.changeKernel({{name: 'python3'}}).then(() => null)")
        self.wait_for_kernel()

    def run(self, code, wait=True):
        """Run the code in a new cell at the end."""
        if wait:
            self.page.evaluate(RUN, code)
        else:
            self.page.evaluate(f"code => void ({RUN})(code)", code)

    def command(self, name, **arguments):
        self.page.wait_for_function("name => jupyterapp.commands.hasCommand(name)", arg=name)
        self.page.evaluate(
            "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def notebook(self, expression):
        return self.page.evaluate(f"jupyterapp.shell.currentWidget.content.{expression}")

    def run_all(self):
        self.page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")

    def press(self, label, within=None):
        (within or self.panel).get_by_role("button", name=label, exact=True).first.click()

    def answer(self, label):
        self.dialog.locator("button", has_text=label).click()

    def dismiss(self):
        """A dialog takes the focus only once the browser is idle, so the key goes to a button."""
        self.dialog.locator("button").last.press("Escape")
        expect(self.dialog).to_have_count(0)

    def expect_report(self, text):
        expect(self.page.locator(".jp-toast-message", has_text=text).last).to_be_visible()

    def screenshot(self, name):
        """Save a picture in each theme, if GPUMEM_SCREENSHOTS names a folder."""
        folder = os.environ.get("GPUMEM_SCREENSHOTS")
        if not folder:
            return
        for theme in ("Dark", "Light"):
            self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            self.page.wait_for_selector(f"body[data-jp-theme-name$={theme}]", state="attached")
            self.page.wait_for_selector("#jupyterlab-splash", state="detached")
            self.page.wait_for_timeout(300)
            self.page.screenshot(path=Path(folder) / f"{name}-{theme.lower()}.png")
