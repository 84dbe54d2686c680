"""The kernel's side of the sidebar and the widget, with other clients at work beside them."""

import html
import json
import os
import re
from pathlib import Path

import pytest
from support import snapshots
from support.machine import MIB, eventually, is_alive
from support.released import RECORDS

PANEL = "__import__('jupyter_gpumem')._panel({!r})._repr_json_()"
WIDGET = """
widget = __import__('jupyter_gpumem').widget()
def buttons(): return {b.description: b for row in widget.children for b in getattr(row, "children", ())}
x = mib(100)
"""


def published_state(kernel):
    """Return the kernel's state file, or None until it has been written."""
    path = Path(f"{kernel.manager.connection_file}.gpumem")
    if not path.exists():
        return None
    return json.loads(path.read_text())


def widget_text(kernel, child):
    markup = kernel.value(f"widget.children[{child}].value")
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", markup, flags=re.S)).strip()


def test_both_panels_list_only_the_cells_that_got_a_footer(kernel):
    kernel.run("tiny = torch.empty(9, device='cuda')")
    kernel.run("mib(20);")
    kernel.run("last = mib(30)")
    eventually(lambda: "last = mib" in str(published_state(kernel)))
    titles = [cell["title"] for cell in published_state(kernel)["cells"]]
    assert titles == ["mib(20);", "last = mib(30)"]
    kernel.run("widget = __import__('jupyter_gpumem').widget()")
    report = widget_text(kernel, -1)
    assert "mib(20);" in report and "tiny = torch" not in report


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.stem)
def test_a_released_sidebar_is_answered_or_told_to_upgrade(kernel, record):
    kernel.run("x = mib(100)")
    for request, keys in json.loads(record.read_text())["panel_requests"].items():
        answer = kernel.value(PANEL.format(request))
        if request == "variables":
            assert "Upgrade" in answer["error"]
        elif request == "holders":  # The sidebar takes the holders from the state file.
            eventually(lambda: (published_state(kernel) or {}).get("holders"))
            assert set(keys) <= published_state(kernel)["holders"].keys()
        else:
            assert set(keys) <= answer.keys()
    # A released server says to upgrade when the version is higher than its own.
    released = json.loads(record.with_suffix(".gpumem").read_text())
    assert published_state(kernel)["version"] > released["version"]


def test_the_wording_of_refusals(kernel):
    kernel.run(WIDGET)
    kernel.run("buttons()['Park'].click()")
    refusals = [widget_text(kernel, 2)]
    kernel.run("buttons()['Clean'].click()", silent=True)
    kernel.run("pass")
    kernel.run("buttons()['Confirm'].click()", silent=True)
    refusals.append(widget_text(kernel, 2))
    refusals.append(kernel.value(PANEL.format("unknown"))["error"])
    snapshots.check("panel-refusals", "\n".join(refusals))


@pytest.mark.long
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
    subshell = kernel.create_subshell()
    if subshell is None:
        pytest.skip("needs subshells")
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


@pytest.mark.simulated
def test_without_cell_ids_a_diagnosis_stays_until_its_cell_has_run(kernel):
    kernel.run(WIDGET)
    kernel.run("old = mib(5000)")
    kernel.run("# Train\nnew = mib(5000)", check=False)
    kernel.run("other = mib(2)")
    assert "Out of GPU memory" in widget_text(kernel, -1)
    kernel.run("buttons()['Fix'].click()", silent=True)
    assert "Out of GPU memory" in widget_text(kernel, -1)
    kernel.run("# Train\nnew = mib(5000)")
    assert "Out of GPU memory" not in widget_text(kernel, -1)
    stale = "__import__('jupyter_gpumem')._panel('fix', '1')._repr_json_()"
    assert "out of date" in kernel.value(stale)["error"]
