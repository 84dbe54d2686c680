"""Every notebook runs under nbclient, and tells the story that it says it does."""

import json

import pytest
from support.card import REAL
from support.machine import ROOT

pytestmark = pytest.mark.long

STORIES = {
    "tour": ["is growing by", "scores: 200 tensors with their autograd graphs", "Freed 1.56 GiB of tensors",
             "from the deleted big", "of tensors in host RAM", "back to GPU 0", "Would end process", "Would keep"],
    "out-of-memory": ["Live tensors fill the card", "The traceback now holds", "accumulate",
                      "By line", "2.89 GiB is held outside"],
    "several-cards": ["loads its first card most", "first_share=0.37"],
}  # fmt: skip
MARKS = {
    "tour": [pytest.mark.needs(mib=2600)],
    "out-of-memory": [pytest.mark.cuda],
    "several-cards": [pytest.mark.needs(mib=3000, cards=2)],
}


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=MARKS[path.stem])
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
)
def test_notebook(machine, path):
    result = machine.folder / "result.ipynb"
    done = machine.run("jupyter", "execute", path, "--output", result, SIMGPU_MIB="8192,8192")
    assert done.returncode == 0, done.stderr
    outputs = [
        o for cell in json.loads(result.read_text())["cells"] for o in cell.get("outputs", [])
    ]
    text = "\n".join(
        "".join(o.get("text") or o.get("data", {}).get("text/plain", "")) for o in outputs
    )
    # The figures are the simulator's; on a real card they depend on its size.
    expected = [line for line in STORIES[path.stem] if not REAL or not any(map(str.isdigit, line))]
    expected = [line for line in expected if not REAL or "growing" not in line]
    assert [line for line in expected if line not in text] == [], text
