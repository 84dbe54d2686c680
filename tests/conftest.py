import pytest
from hypothesis import settings
from support.machine import REAL, Machine

from jupyter_gpumem.probes.pytorch import installed_build

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    build = installed_build()
    for item in items:
        needs_cuda = item.get_closest_marker("cuda") or "kernel" in item.fixturenames
        if needs_cuda and not (build and build.cuda):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA build of PyTorch"))
        if REAL and item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.skip(reason="needs the simulator"))


@pytest.fixture
def machine(tmp_path):
    made = Machine(tmp_path)
    yield made
    made.close()


class _SharedKernel:
    """Importing PyTorch takes seconds, so tests share a kernel for as long as it comes clean."""

    def __init__(self, machine):
        self._machine, self._kernel = machine, None

    def get(self):
        if self._kernel and self._kernel.reset():
            return self._kernel
        self._machine.close()
        self._kernel = self._machine.kernel()
        return self._kernel


@pytest.fixture(scope="session")
def _shared_kernel(tmp_path_factory):
    made = Machine(tmp_path_factory.mktemp("shared"))
    yield _SharedKernel(made)
    made.close()


@pytest.fixture
def kernel(_shared_kernel):
    """A kernel with the extension loaded, PyTorch imported, and nothing on the card."""
    return _shared_kernel.get()
