"""Reading frames and the collector's list disturbs nothing."""

import gc
import sys
import threading
import weakref

import pytest

from jupyter_gpumem.interpreter import collector, libraries
from jupyter_gpumem.interpreter.frame_locals import first_argument, local_variables

pytestmark = pytest.mark.heap


class Thing: ...


def test_every_kind_of_local():
    outer = "free"

    def function(argument, captured):
        deleted = cell = "cell"
        del deleted
        yield lambda: (captured, cell, outer)
        later = 1
        yield later

    paused = function(1, 2)
    next(paused)
    expected = {"argument": 1, "captured": 2, "cell": "cell", "outer": "free"}
    assert local_variables(paused.gi_frame) == expected


def test_a_local_dies_at_its_del():
    thing = Thing()
    reference = weakref.ref(thing)
    assert local_variables(sys._getframe())["thing"] is reference()
    del thing
    assert reference() is None


def test_a_finished_frame_keeps_its_locals_until_it_is_cleared():
    def function(argument):
        return sys._getframe()

    frame = function(7)
    assert local_variables(frame) == {"argument": 7}
    frame.clear()
    assert local_variables(frame) == {}


def test_a_tuple_that_a_thread_is_filling_is_left_alone():
    inside, go, made = threading.Event(), threading.Event(), []

    def items():
        yield Thing
        inside.set()
        go.wait()

    thread = threading.Thread(target=lambda: made.append(tuple(items())))
    thread.start()
    inside.wait()
    held = collector.tracked_objects(), collector.instances(Thing)
    go.set()
    thread.join()
    assert made == [(Thing,)] and any(each is made for each in held[0])


def test_the_list_of_all_objects_is_no_cycle():
    thing = Thing()
    reference = weakref.ref(thing)
    with collector.paused():
        collector.tracked_objects()
        del thing
        assert reference() is None
    assert gc.isenabled()


def test_a_first_argument_that_a_closure_shares():
    def method(self, other):
        return first_argument(sys._getframe()), lambda: (other, self)

    assert method("mine", "other")[0] == "mine"


def test_packages_installed_into_any_folder_are_libraries(tmp_path):
    (tmp_path / "tool-1.0.dist-info").mkdir()
    (tmp_path / "tool-1.0.dist-info/RECORD").write_text("tool/deep/a.py,sha256=x,1\nsingle.py,,\n")
    files = ["tool/deep/a.py", "single.py", "train.py", "tools/a.py"]
    installed = [file for file in files if libraries.is_library_file(str(tmp_path / file))]
    assert installed == ["tool/deep/a.py", "single.py"]
