"""Each random variable either returns equal, or was named before the kernel ended."""

import pytest
from support.keeping import reasons, release
from support.random_classes import DESCRIBE, Notebook


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.long
def test_equal_or_named(machine, seed):
    notebook = Notebook(seed, variables=250)
    descriptions = f"{{name: str(describe(globals()[name])) for name in {notebook.names} if name in globals()}}"
    old = machine.kernel(torch=False)
    old.run(notebook.source + DESCRIBE)
    before = old.value(descriptions)
    lost = reasons(release(old, "--force")["lost"])

    new = machine.kernel(torch=False)
    assert new.json("restore")["skipped"] == []
    assert new.value(descriptions) == {name: before[name] for name in before if name not in lost}
    assert {name: lost[name] for name in notebook.sound & lost.keys()} == {}
    assert len(notebook.sound) > 100 and len(lost) > 30
