"""Which kept file is whose, and when each goes."""

import os
import time

import pytest

from jupyter_gpumem.keep import files
from jupyter_gpumem.keep.files import Identity

NOTEBOOK = Identity("a.ipynb", "kernel-1", "/project")
DAY = 24 * 3600


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_GPUMEM_DIR", str(tmp_path))


def write(identity, age, size=1, restored=False):
    path = files.new_path(identity)
    path = path.with_name(f"{age}{path.name}")
    path.write_bytes(b"x" * size)
    if restored == "all":
        files.mark_restored(path)
    elif restored:  # Version 1 left an empty mark after a partial restore.
        path.with_name(f"{path.name}.restored").touch()
    for file_or_mark in path.parent.glob(f"{path.name}*"):
        os.utime(file_or_mark, (time.time() - age,) * 2)
    return path


def paths(kept_files):
    return [file.path for file in kept_files]


def test_whose_file_it_is():
    older, newer = write(NOTEBOOK, 9), write(NOTEBOOK._replace(kernel="kernel-2"), 5)
    console = write(Identity(None, "kernel-3", "/project"), 3)
    beside_it = write(Identity(None, "kernel-4", "/project"), 1)
    assert paths(files.of(Identity("/project/a.ipynb", "kernel-5", "/"))) == [newer, older]
    assert paths(files.of(NOTEBOOK._replace(notebook="renamed.ipynb"))) == [older]
    assert paths(files.of(Identity(None, "kernel-3", "/project"))) == [console]
    assert paths(files.of(Identity(None, None, "/project"))) == [beside_it, console]
    assert files.of(Identity("a.ipynb", "kernel-6", "/elsewhere")) == []


def test_only_restored_files_expire(tmp_path):
    staying = [
        write(NOTEBOOK, 9, restored="all"),
        write(NOTEBOOK, 2 * DAY, restored="some"),
        write(NOTEBOOK, 999 * DAY),
    ]
    write(NOTEBOOK, 3 * DAY, restored="all")
    for name in ("the user's.kept", "killed.kept.unfinished", "deleted.kept.restored"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    files.remove_spent()
    assert paths(files.everyones()) == staying and (tmp_path / "the user's.kept").exists()
    assert [file.is_waiting for file in files.everyones()] == [False, True, True]
    assert len(list(tmp_path.iterdir())) == 6  # Two of these are marks.


def test_a_keep_replaces_only_what_this_notebook_has_restored():
    waiting = [write(NOTEBOOK, age) for age in range(1, 7)]
    anothers = write(Identity("b.ipynb", "kernel-2", "/project"), 99, restored="all")
    write(NOTEBOOK, 8, restored="all")
    files.remove_restored(NOTEBOOK)
    assert paths(files.everyones()) == [*waiting, anothers]


def test_two_keeps_in_one_second_get_two_files(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda pattern: "20260101-000000")
    for _ in range(2):
        with files.creating(files.new_path(NOTEBOOK)) as file:
            file.write(b"x")
    assert len(files.of(NOTEBOOK)) == 2


@pytest.mark.parametrize(("home_mode", "is_trusted"), [(0o2775, True), (0o755, False)])
def test_a_group_is_trusted_if_it_has_the_home_folder(tmp_path, monkeypatch, home_mode, is_trusted):
    """Kubernetes makes every file in a home folder 0660 at each start of the pod."""
    monkeypatch.setenv("HOME", str(tmp_path))
    path = write(NOTEBOOK, 1)
    path.chmod(0o660)
    tmp_path.chmod(home_mode)
    with path.open("rb") as file:
        doubt = files.doubt_about(file, path)
    assert doubt is None if is_trusted else doubt.command == f"chmod 600 {path}"
