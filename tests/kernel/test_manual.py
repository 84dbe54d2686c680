"""The manual's examples run, and print what their pages show.

With GPUMEM_UPDATE_SNAPSHOTS=1, the pages get the output that the test sees.
"""

import os
from pathlib import Path

import pytest
from support.machine import ROOT, Machine
from support.manual import Reader, examples_in

DOCS = ROOT / "docs"
PAGES = [page for page in sorted(DOCS.rglob("*.md")) if "```text" in page.read_text("utf-8")]
GPUS = {"spilling.md": "2048", "several-gpus.md": "8192,8192"}

# Another version of PyTorch allocates other amounts.
pytestmark = [
    pytest.mark.long,
    pytest.mark.cuda,
    pytest.mark.simulated,
    pytest.mark.since_torch(2, 14),
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(machine: Machine, page: Path) -> None:
    machine.env["SIMGPU_MIB"] = GPUS.get(page.name, "4096")
    machine.env["JPY_SESSION_NAME"] = str(machine.folder / "train.ipynb")
    if page.name == "shared-servers.md":
        machine.orphan(1024)
    shown = page.read_text("utf-8")
    outputs = [example for example in examples_in(shown) if example.output is not None]
    assert len(outputs) == shown.count("```text"), "an output follows no example"

    real = Reader(machine).rewritten(shown)
    if os.environ.get("GPUMEM_UPDATE_SNAPSHOTS"):
        page.write_text(real, "utf-8")
    assert real == page.read_text("utf-8")
