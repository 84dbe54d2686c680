"""JupyterLab in Chromium."""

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
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = os.environ.get("CHROMIUM") or next(filter(None, found), None)
    assert path, "Chromium is missing: install the chromium package, or set CHROMIUM"
    return playwright.chromium.launch(executable_path=path, args=QUIET)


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
        cells = [nbformat.v4.new_code_cell(each) if type(each) is str else each for each in cells]
        notebook = nbformat.v4.new_notebook(cells=cells)
        notebook.metadata.kernelspec = {
            "name": kernel,
            "display_name": kernel,
            "language": "python",
        }
        nbformat.write(notebook, lab.machine.folder / name)
        self.page = browser.new_context(viewport={"width": 1280, "height": height}).new_page()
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

    def run(self, code, wait=True):
        """In a new cell at the end."""
        self.page.evaluate(RUN if wait else f"code => void ({RUN})(code)", code)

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
        """Kept only on request, for a person to look at."""
        if folder := os.environ.get("GPUMEM_SCREENSHOTS"):
            self.page.wait_for_timeout(1500)
            self.page.screenshot(path=Path(folder) / f"{name}.png")
