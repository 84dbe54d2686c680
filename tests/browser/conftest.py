import shutil

import pytest
from playwright.sync_api import sync_playwright
from support.lab import Lab
from support.machine import Machine
from support.page import launch


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture(autouse=True)
def _closing_its_pages(request):
    yield
    if "browser" in request.fixturenames:
        for context in request.getfixturevalue("browser").contexts:
            context.close()


@pytest.fixture(scope="module")
def _modules_lab(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("lab"), SIMGPU_MIB=4096)
    yield Lab(machine)
    machine.close()


@pytest.fixture
def lab(_modules_lab):
    """A server on a GPU of 4 GiB, which a file's tests share. Each starts with no kernel."""
    yield _modules_lab
    for kernel in _modules_lab.request("api/kernels")[1]:
        _modules_lab.request(f"api/kernels/{kernel['id']}", method="DELETE")
    shutil.rmtree(_modules_lab.machine.folder / "kept", ignore_errors=True)
