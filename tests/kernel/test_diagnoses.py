"""Ordinary notebooks get the right answer."""

import pytest
from support.leaks import load
from support.remedies import LIBRARY_SETTINGS

pytestmark = [pytest.mark.cuda, pytest.mark.long]

_LIBRARIES = ("peft", "torchmetrics", "torch.compile")


def marks(case):
    found = [pytest.mark.simulated] if "cards" in case or "settings" in case else []
    if any(name in "".join(case["cells"]) for name in _LIBRARIES):
        found.append(pytest.mark.libraries)
    return found


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=c["name"], marks=marks(c)) for c in load("diagnoses.toml")]
)
def test_case(machine, case):
    settings = LIBRARY_SETTINGS | case.get("settings", {})
    kernel = machine.kernel(SIMGPU_MIB=case.get("cards", 8192), **settings)
    for cell in case["cells"]:
        if cell == "FIX":
            answer = kernel.json("why")
            entries = [*answer["holders"], *answer["unexplained_parts"], *answer["unreleasable"]]
            cell = max(entries, key=lambda each: each["bytes"])["fix"]
        output = kernel.run(cell, check=False)
    assert [word for word in case.get("says", []) if word not in output.text] == [], output.text
    assert [word for word in case.get("never", []) if word in output.text] == [], output.text
    if "check" in case:
        assert kernel.value(case["check"]) is True, output.text
    if case.get("mended"):
        kernel.run(kernel.json("explain")["remedies"][0]["code"])
        kernel.run(cell)
