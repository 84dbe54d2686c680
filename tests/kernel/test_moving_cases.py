"""The notebooks of `moving.toml`."""

import pytest
from support.leaks import load

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("case", load("moving.toml"), ids=lambda case: case["name"])
def test_case(machine, case):
    kernel = machine.kernel()
    for cell in case["cells"]:
        text = kernel.run(cell).text
    assert [words for words in case.get("says", []) if words not in text] == [], text
    assert kernel.value(f"bool({case['check']})")
