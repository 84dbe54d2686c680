"""The functions in a plain script, with no IPython."""

import json
import sys

import pytest
from support.machine import MIB

pytestmark = pytest.mark.cuda

START = """
import json, sys, torch, jupyter_gpumem
def mib(n): return torch.empty(n * 2**20, dtype=torch.uint8, device="cuda")
"""


def run(machine, code):
    done = machine.run(sys.executable, "-c", START + code)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.since_torch(2, 10)
def test_from_a_leak_to_its_fix(machine):
    found, _ = run(machine, """
w = torch.ones(1024, device="cuda", requires_grad=True)
losses = [(torch.empty(25600, 1024, device="cuda") * w).sum() for _ in range(3)]
import gc; gc.disable(); cycle = [mib(50)]; cycle.append(cycle); del cycle
top = jupyter_gpumem.why().holders[0]
cleaned = jupyter_gpumem.clean().allocated_freed
exec(top.fix)
try:
    mib(10**6)
except torch.OutOfMemoryError:
    cause = jupyter_gpumem.explain().cause
left = jupyter_gpumem.account().devices[0].allocated >> 20
untouched = "IPython" not in sys.modules and "Patch" not in repr(torch._C._cuda_emptyCache)
print(json.dumps([top.path, top.fix, cleaned, left, cause, jupyter_gpumem.cells().cells, untouched]))
""")  # fmt: skip
    fix = "import jupyter_gpumem; jupyter_gpumem.detach('losses')"
    assert found == ["losses", fix, 50 * MIB, 0, "request_exceeds_card", [], True]


def test_spans_that_overlap_each_keep_their_peak(machine):
    found, shown = run(machine, """
from jupyter_gpumem.session.script import Script
from jupyter_gpumem.session.session import Session
session = Session(Script()); session.start()
outer = session.begin("outer", 1)
mib(900); x = mib(100)
inner = session.begin("inner", 2)
mib(200); y = mib(10)
cells = [session.end(span, ok=True) for span in (inner, outer)]
origins = {each.path: each.origin for each in session.finder.find().holders}
print(json.dumps([[cell.devices[0].peak >> 20 for cell in cells], origins]))
""")  # fmt: skip
    assert found == [[300, 900], {"x": 1, "y": 2}]
    assert "+10.0 MiB → 110 MiB" in shown


def test_import_star_without_pytorch(machine):
    code = "import sys; sys.modules['torch'] = None\nfrom jupyter_gpumem import *\nwhy(); fit_batch(print)"
    assert "GpumemError: fit_batch needs PyTorch" in machine.run(sys.executable, "-c", code).stderr
