"""Snapshots of the reports of `release` and `restore`."""

import pytest
from support import snapshots

VARYING = {
    r"process \d+": "process PID",
    r"/[^`'\n]*\.kept": "PATH",
    r"\b\d+(\.\d+)? (B|KiB|MiB|GiB)\b": "SIZE",
}

NOTEBOOK = """
import sqlite3, threading
class Run: pass
history, run, lock, other_lock = [1, 2], Run(), threading.Lock(), threading.Lock()
run.losses, run.batches = history, (n for n in history)
batches, database = (n for n in history), sqlite3.connect(":memory:")
%load_ext storemagic
"""


@pytest.mark.simulated
def test_the_reports_from_a_release_to_its_restore(machine):
    """The kernels are new ones without PyTorch, so that no earlier test shows in a report."""
    machine.env["JPY_SESSION_NAME"] = "train.ipynb"
    old = machine.kernel(torch=False)
    old.run(NOTEBOOK)
    snapshots.check("keep-release-dry-run", old.run("%gpumem release --dry-run").text, VARYING)
    snapshots.check("keep-dry-run", old.run("%gpumem release --keep --dry-run").text, VARYING)
    snapshots.check("keep-refusal", old.run("%gpumem release --keep", check=False).stderr, VARYING)
    kept = old.run("%gpumem release --keep --force", check=False)
    snapshots.check("keep-release", kept.text, VARYING)

    new = machine.kernel(torch=False)
    snapshots.check("keep-waiting", new.loaded.text, VARYING)
    snapshots.check("keep-list", new.run("%gpumem restore --list").text, VARYING)
    snapshots.check("keep-restore", new.run("history = []\n%gpumem restore").text, VARYING)
