"""Every notebook runs under nbclient, and tells the story that it says it does."""

import json
import sys
import urllib.request

import psutil
import pytest
from support.machine import ROOT, TESTS, eventually

OF_A_FULL_GPU = [
    "`losses` keeps the autograd graph of every step",
    "Run the new cell below",
    "Spilled into CPU RAM",
    "back to GPU 0",
]
STORIES = {
    "tour": ["is growing by", "scores: 200 tensors with their autograd graphs", "GiB of tensors. The GPU got back",
             "deleted big, but", *OF_A_FULL_GPU, "of tensors in CPU RAM", "is back on the GPU", "Would keep"],
    "out-of-memory": ["is too large", "The largest batch that fits is", "accumulate",
                      "Allocated by", "2.89 GiB is held outside"],
    "several-cards": ["uses the most memory on its first GPU", "first_share=0.3"],
}  # fmt: skip
MARKS = {
    "tour": [pytest.mark.needs(mib=2600), pytest.mark.since_torch(2, 10)],
    "out-of-memory": [pytest.mark.cuda],
    "several-cards": [pytest.mark.needs(mib=3000, cards=2)],
}
NOTEBOOKS = [path.stem for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
PRESETS = [path.stem for path in sorted(TESTS.glob("simgpu/presets/*.env"))]


def untold(machine, notebook):
    """The parts of its story that it does not show."""
    result = machine.folder / "result.ipynb"
    done = machine.run(
        "jupyter", "execute", ROOT / f"notebooks/{notebook}.ipynb", "--output", result
    )
    assert done.returncode == 0, done.stderr
    outputs = [
        o for cell in json.loads(result.read_text())["cells"] for o in cell.get("outputs", [])
    ]
    text = "\n".join(
        "".join(o.get("text") or o.get("data", {}).get("text/plain", "")) for o in outputs
    )
    print(text)
    return [line for line in STORIES[notebook] if line not in text]


@pytest.mark.long
@pytest.mark.parametrize("notebook", [pytest.param(n, marks=MARKS[n]) for n in NOTEBOOKS])
def test_notebook(machine, notebook):
    machine.env["SIMGPU_MIB"] = "8192,8192"
    assert untold(machine, notebook) == []


@pytest.mark.long
def test_the_demo_serves_the_tour(machine):
    with open(machine.folder / "demo.log", "w") as log:
        settings = {"JUPYTER_PORT": 0, "JUPYTER_TOKEN": "demo", "BROWSER": "true"}
        demo = machine.start(sys.executable, ROOT / "scripts/demo.py", stdout=log, **settings)

    def ports():
        connections = psutil.Process(demo.pid).net_connections()
        return [each.laddr.port for each in connections if each.status == "LISTEN"]

    url = f"http://localhost:{eventually(ports, 60)[0]}/api/contents/tour.ipynb?token=demo"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=60) as reply:
        assert json.load(reply)["type"] == "notebook"


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.parametrize("preset", PRESETS)
def test_on_the_machines_that_people_have(machine, preset):
    machine.env["SIMGPU_PRESET"] = preset
    if preset == "desktop":
        machine.neighbour(400, SIMGPU_PROCESS_TYPE="G")
    spills = preset == "wsl2"  # so there is no error to tell of
    assert untold(machine, "tour") == (OF_A_FULL_GPU if spills else [])
    assert untold(machine, "out-of-memory") == (STORIES["out-of-memory"][:2] if spills else [])
    if preset == "h100":  # the others have one card
        assert untold(machine, "several-cards") == []
