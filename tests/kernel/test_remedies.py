"""Each notebook runs out of memory, and runs once the first remedy has been followed."""

import pytest
from support.machine import Machine
from support.remedies import CASES, LIBRARY_SETTINGS, play

pytestmark = [pytest.mark.cuda, pytest.mark.simulated, pytest.mark.long]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """Libraries are slow to import, so a kernel serves for as long as it comes clean."""
    machine = Machine(tmp_path_factory.mktemp("remedies"), SIMGPU_MIB=3072, **LIBRARY_SETTINGS)
    kept = []

    def clean_kernel(case):
        if case.get("changes_the_process") or not (kept and kept[0].reset()):
            machine.close()
            kept[:] = [machine.kernel()]
        return kept.pop() if case.get("changes_the_process") else kept[0]

    yield clean_kernel
    machine.close()


def cases(found):
    libraries = ("transformers", "peft", "lightning", "torchmetrics")
    params = []
    for case in found:
        has_library = any(name in "".join(case["cells"]) for name in libraries)
        marks = [pytest.mark.libraries] if has_library else []
        params.append(pytest.param(case, id=case["name"], marks=marks))
    return params


@pytest.mark.parametrize("case", cases(CASES))
def test_the_first_remedy_makes_the_cell_run(kernels, case):
    shown, remedy, after = play(kernels(case), case)
    assert [word for word in case["says"] if word not in shown] == [], shown
    assert [word for word in case.get("never", []) if word in shown] == [], shown
    assert case["first"] in (remedy["code"] or remedy["text"]), shown
    assert after.status == "ok" and "OutOfMemory" not in after.error, (
        shown,
        after.text,
        after.error,
    )
