import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from support.card import REAL, lacks
from support.machine import Machine

from jupyter_gpumem.machine.torch_build import installed_build

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=(1, 2), help="run only this half of the files")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if half := config.getoption("half"):
        files = list(dict.fromkeys(item.path for item in items))[half - 1 :: 2]
        items[:] = [item for item in items if item.path in files]
    build = installed_build()
    for item in items:
        needs_cuda = "kernel" in item.fixturenames or any(
            map(item.get_closest_marker, ("cuda", "needs"))
        )
        if needs_cuda and not (build and build.cuda):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA build of PyTorch"))
        for since in item.iter_markers("since_torch"):
            if build and build.is_before(since.args):
                item.add_marker(pytest.mark.skip(reason=f"needs PyTorch {since.args}"))
        if REAL and item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.skip(reason="needs the simulator"))
        for needs in item.iter_markers("needs"):
            if reason := lacks(**needs.kwargs):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def machine(tmp_path, _shared_kernel):
    if REAL:  # there is only one card, and the test expects to have it to itself
        _shared_kernel.close()
    made = Machine(tmp_path)
    yield made
    made.close()


class _SharedKernel:
    """Importing PyTorch takes seconds, so tests share a kernel for as long as it comes clean."""

    def __init__(self, machine):
        self._machine, self._kernel = machine, None

    def get(self):
        if self._kernel and self._kernel.manager.is_alive() and self._kernel.reset():
            return self._kernel
        self.close()
        self._kernel = self._machine.kernel()
        return self._kernel

    def close(self):
        self._machine.close()
        self._kernel = None


@pytest.fixture(scope="session")
def _shared_kernel(tmp_path_factory):
    made = Machine(tmp_path_factory.mktemp("shared"))
    yield _SharedKernel(made)
    made.close()


@pytest.fixture
def kernel(_shared_kernel):
    """A kernel with the extension loaded, PyTorch imported, and nothing on the card."""
    return _shared_kernel.get()


@pytest.fixture
def folder(kernel):
    """Where the shared kernel keeps its files. It is empty at the start and at the end."""
    found = Path(kernel.value("os.environ['JUPYTER_GPUMEM_DIR']"))
    shutil.rmtree(found, ignore_errors=True)
    yield found
    shutil.rmtree(found, ignore_errors=True)
