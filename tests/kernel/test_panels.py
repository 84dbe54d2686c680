"""The kernel's side of the sidebar and the widget, with other clients at work beside them."""

import os

import pytest
from support.machine import MIB, is_alive

PANEL = "__import__('jupyter_gpumem')._panel({!r})._repr_json_()"
WIDGET = """
widget = __import__('jupyter_gpumem').widget()
def buttons(): return {b.description: b for row in widget.children for b in getattr(row, "children", ())}
x = mib(100)
"""


def test_a_keep_is_void_once_any_code_has_run(kernel, folder):
    kernel.run("x = 1")
    for options, is_kept in (
        ({"silent": True}, True),
        ({"store_history": False}, False),
        ({}, False),
    ):
        result = kernel.value(PANEL.format("keep"))
        kernel.run("pass", **options)
        assert kernel.value(PANEL.format("is_kept")) == {"is_kept": is_kept}
        assert "x" in result["variables"] and os.path.exists(result["kept"]) == is_kept


def test_the_widget_follows_the_sidebar_and_ignores_hidden_executions(kernel):
    kernel.run(WIDGET)
    assert kernel.value(PANEL.format("park"))["bytes"] == 100 * MIB
    assert not kernel.value("buttons()['Resume'].disabled")
    kernel.run("buttons()['Resume'].click(); mib(50)")
    kernel.run("buttons()['Clean'].click()", silent=True)
    kernel.run("pass", store_history=False)
    kernel.run("buttons()['Confirm'].click()", silent=True)
    assert "Freed" in kernel.value("widget.children[2].value")


def test_a_cell_that_runs_during_the_write_stops_the_release(machine):
    kernel = machine.kernel(torch=False)
    subshell = kernel.create_subshell() or pytest.skip("needs subshells")
    kernel.run("""
        import os, time
        class Slow:
            def __reduce__(self):
                print("writing", flush=True)
                while not os.path.exists("go"): time.sleep(0.01)
                return Slow, ()
        slow = Slow()
    """)
    request = kernel.send("%gpumem release --keep", subshell=subshell)
    kernel.collect(request, until=lambda output: output.stdout)
    kernel.run("precious = 42")
    (machine.folder / "go").touch()
    assert "Nothing was ended" in kernel.collect(request).stderr and is_alive(kernel.pid)
    assert list(machine.folder.glob("kept/*")) == []
