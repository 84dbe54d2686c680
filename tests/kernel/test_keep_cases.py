"""The notebooks of `keeping.toml`, through a real restart."""

import pytest
from support.keeping import restart
from support.leaks import load

pytestmark = pytest.mark.cuda


def as_parameter(case):
    marks = []
    if "RESTART" in case["cells"]:
        marks.append(pytest.mark.long)
    if case.get("libraries"):
        marks.append(pytest.mark.libraries)
    if case.get("slow"):
        marks.append(pytest.mark.slow)
    if "compile" in case["name"]:
        marks.append(pytest.mark.since_torch(2, 11))
    return pytest.param(case, id=case["name"], marks=marks)


@pytest.mark.parametrize("case", [as_parameter(case) for case in load("keeping.toml")])
def test_case(machine, case):
    machine.env["JPY_SESSION_NAME"] = "a.ipynb"
    kernel = machine.kernel()
    for cell in case["cells"]:
        if cell == "RESTART":
            kernel, text = restart(machine, kernel)
        else:
            text = kernel.run(cell).text
    assert [words for words in case.get("says", []) if words not in text] == [], text
    assert [words for words in case.get("never", []) if words in text] == [], text
    if "check" in case:
        assert kernel.value(f"bool({case['check']})")
