"""Which kept file is whose, and when each goes."""

import os
import time

import pytest

from jupyter_gpumem.keeping import files
from jupyter_gpumem.keeping.files import Identity

NOTEBOOK = Identity("a.ipynb", "kernel-1", "/work")
DAY = 24 * 3600


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_GPUMEM_DIR", str(tmp_path))


def write(identity, age, size=1, restored=False):
    path = files.new_path(identity)
    path = path.with_name(f"{age}{path.name}")
    path.write_bytes(b"x" * size)
    if restored:
        files.mark_restored(path, is_whole=restored == "all")
    for each in path.parent.glob(f"{path.name}*"):
        os.utime(each, (time.time() - age,) * 2)
    return path


def paths(found):
    return [each.path for each in found]


def test_whose_file_it_is():
    older, newer = write(NOTEBOOK, 9), write(NOTEBOOK._replace(kernel="kernel-2"), 5)
    console = write(Identity(None, "kernel-3", "/work"), 3)
    beside_it = write(Identity(None, "kernel-4", "/work"), 1)
    assert paths(files.of(Identity("/work/a.ipynb", "kernel-5", "/"))) == [newer, older]
    assert paths(files.of(NOTEBOOK._replace(notebook="renamed.ipynb"))) == [older]
    assert paths(files.of(Identity(None, "kernel-3", "/work"))) == [console]
    assert paths(files.of(Identity(None, None, "/work"))) == [beside_it, console]
    assert files.of(Identity("a.ipynb", "kernel-6", "/elsewhere")) == []


def test_old_files_expire(tmp_path):
    staying = [
        write(NOTEBOOK, 9, restored="all"),
        write(NOTEBOOK, 2 * DAY, restored="some"),
        write(NOTEBOOK, 29 * DAY),
    ]
    write(NOTEBOOK, 3 * DAY, restored="all"), write(NOTEBOOK, 31 * DAY)
    for name in ("the user's.kept", "killed.kept.unfinished"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    files.remove_expired()
    assert paths(files.everyones()) == staying and (tmp_path / "the user's.kept").exists()
    assert len(list(tmp_path.iterdir())) == 6  # with two marks


def test_a_keep_leaves_the_two_largest_that_were_not_restored():
    anothers = write(Identity("b.ipynb", "kernel-2", "/work"), 99)
    newest, restored = write(NOTEBOOK, 1), write(NOTEBOOK, 2, size=99, restored="all")
    _, large, largest = (write(NOTEBOOK, age, size=age) for age in (3, 4, 5))
    files.remove_superseded(newest, NOTEBOOK, has_all_tensors=False)
    assert paths(files.everyones()) == [newest, restored, largest, anothers] and not large.exists()
    files.remove_superseded(newest, NOTEBOOK, has_all_tensors=True)
    assert paths(files.everyones()) == [newest, largest, anothers]
