"""The server's routes, and the state file that feeds them."""

import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.lab import Lab
from support.machine import MIB, eventually, is_alive

pytestmark = pytest.mark.long

ROUTES = [
    ("gpumem/state", None),
    ("gpumem/release", {"kernel": "x"}),
    ("gpumem/kill", {"pid": 0, "started": 0}),
    ("gpumem/discard", {"path": "x"}),
]
ALLOCATE = """
%load_ext jupyter_gpumem
import torch
x = torch.full([100 * 2**18], 31337.0, device="cuda")
"""


def test_every_route_needs_a_login_and_every_action_xsrf(machine):
    lab = Lab(machine)
    assert [lab.request(path, body, headers={})[0] for path, body in ROUTES] == [403] * len(ROUTES)
    lab.request("api/me")
    login = {"Cookie": "; ".join(c.split(";")[0] for c in lab.cookies if "username" in c)}
    assert [lab.request(path, body, headers=login)[0] for path, body in ROUTES] == [
        200,
        403,
        403,
        403,
    ]
    assert [lab.request(path, body)[0] for path, body in ROUTES] == [200, 404, 409, 404]
    for body in ({}, [], {"pid": "1", "started": 1}, {"pid": True, "started": 1}):
        assert lab.request("gpumem/kill", body)[0] == 400
    assert lab.request("gpumem/kill", {"pid": 0, "started": float("nan")})[0] == 400
    for route, body, cause in [
        ("gpumem/kill", {"pid": 10**400, "started": 1}, "pid"),
        ("gpumem/kill", {"pid": 1, "started": 10**400}, "started"),
        ("gpumem/release", b'{"kernel": "\xff"}', "utf-8"),
    ]:
        status, reply = lab.request(route, body)
        assert status == 400 and cause in reply["message"].lower()
    assert (
        "missing required field `started`" in lab.request("gpumem/kill", {"pid": 0})[1]["message"]
    )


def test_every_route_asks_the_authorizer(machine):
    (machine.folder / "strict.py").write_text(
        "from jupyter_server.auth import Authorizer\n"
        "class NoKernels(Authorizer):\n"
        "    def is_authorized(self, handler, user, action, resource):\n"
        "        return resource != 'kernels'\n"
    )
    lab = Lab(machine, "--ServerApp.authorizer_class=strict.NoKernels")
    assert [lab.request(path, body)[0] for path, body in ROUTES] == [403] * len(ROUTES)


@pytest.mark.simulated
def test_nvml_is_asked_once_a_second_however_many_ask(machine):
    log = machine.folder / "queries"
    lab = Lab(machine, SIMGPU_NVML_LOG=log)
    assert not log.exists()
    started = time.monotonic()
    with ThreadPoolExecutor(8) as tabs:
        list(tabs.map(lambda _: (lab.state(), time.sleep(0.1)), range(160)))
    assert 1 <= log.stat().st_size <= time.monotonic() - started + 1


@pytest.mark.cuda
def test_the_state_file_and_what_becomes_of_a_bad_one(machine):
    lab = Lab(machine)
    kernel = lab.start_kernel("a.ipynb")
    left_over = machine.folder / "runtime" / "kernel-gone.json.gpumem"
    left_over.write_text("{}")
    assert lab.state(kernel)["kernel"]["status"] == "unloaded" and not left_over.exists()
    lab.execute(kernel, ALLOCATE.replace("import torch", "import torch;"))
    (cell,) = eventually(lambda: lab.state(kernel)["kernel"]["cells"])
    assert cell["devices"][0]["allocated_delta"] == 100 * MIB
    path = lab.connection_file(kernel).with_suffix(".json.gpumem")
    time.sleep(1)  # Wait for the kernel's last write.
    text = path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and "31337" not in text

    def seen_as(contents):
        path.write_text(contents)
        state = lab.state(kernel)["kernel"]
        return state["status"], state["is_newer"], len(state["cells"])

    good = json.loads(text)
    assert seen_as(text[:50]) == ("unloaded", False, 0)
    assert seen_as(json.dumps({**good, "started": 5.0})) == ("unloaded", False, 0)
    assert seen_as(json.dumps({**good, "version": 9, "extra": 1})) == ("loaded", True, 1)
    assert seen_as(json.dumps({**good, "version": 9, "cells": {"new": 1}})) == ("loaded", True, 0)
    assert seen_as(json.dumps({**good, "version": 1})) == ("outdated", False, 1)


@pytest.mark.cuda
@pytest.mark.simulated
def test_kernels_are_named_in_a_container(machine):
    lab = Lab(machine, SIMGPU_PID_OFFSET=1_000_000)
    kernel = lab.start_kernel("a.ipynb")
    lab.execute(kernel, ALLOCATE)
    eventually(lambda: [p["notebook"] for p in lab.state()["processes"]] == ["a.ipynb"])
    assert lab.state(kernel)["cards"][0]["overhead"] == 300 * MIB


@pytest.mark.needs(pids=True)
def test_kill_checks_the_start_time_that_the_user_was_shown(machine):
    lab = Lab(machine)
    holder = machine.neighbour(10)
    status, reply = lab.request("gpumem/kill", {"pid": holder.pid, "started": 1.0})
    assert status == 409 and "replaced" in reply["message"] and is_alive(holder.pid)


def test_only_a_notebooks_own_waiting_file_can_be_deleted(machine):
    lab = Lab(machine)
    (machine.folder / "mine.ipynb").touch()
    kernel = lab.start_kernel("mine.ipynb")
    lab.execute(kernel, "precious = 1")
    lab.execute(kernel, "__import__('jupyter_gpumem')._panel('keep');")
    (file,) = lab.request("gpumem/state?notebook=mine.ipynb")[1]["kept"]
    assert file["variables"] == ["precious"]
    assert lab.request("gpumem/state?notebook=other.ipynb")[1]["kept"] == []

    bystander = machine.folder / "kept" / "notes.txt"
    bystander.touch()
    for path, notebook in ((file["path"], "other.ipynb"), (str(bystander), "mine.ipynb")):
        assert lab.request("gpumem/discard", {"path": path, "notebook": notebook})[0] == 404
    assert lab.request("gpumem/discard", {"path": file["path"], "kernel": kernel})[0] == 200
    assert list(bystander.parent.iterdir()) == [bystander]
