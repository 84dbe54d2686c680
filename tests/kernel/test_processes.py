"""`processes` and `kill`. Every pid aimed at here belongs to a process that the test started."""

import json
import os
import sys

import psutil
import pytest
from support.card import card
from support.machine import HOLD_MEMORY, is_alive

from jupyter_gpumem.units import size

pytestmark = pytest.mark.long


def listing(machine, **settings):
    found = json.loads(machine.gpumem("processes", "--json", **settings).stdout)["processes"]
    return {each["pid"]: each for each in found if each["pid"] not in card().strangers}


@pytest.mark.needs(mib=3000, pids=True)
def test_who_is_on_the_card_and_ending_them(machine):
    kernel = machine.kernel(JPY_SESSION_NAME="work/train.ipynb")
    kernel.run("x = mib(100)")
    fork = "import os\nif not os.fork(): time.sleep(200)"
    script = machine.neighbour(200, then=fork, arguments=["--api-key", "swordfish", "\x1b[2J"])
    orphan, keeper = machine.orphan(400)
    found, truth = listing(machine), machine.on_cards()
    assert {pid: (p["kind"], p["bytes"], p["notebook"]) for pid, p in found.items()} == {
        kernel.pid: ("kernel", truth[kernel.pid], "work/train.ipynb"),
        script.pid: ("other", truth[script.pid], None),
        orphan: ("orphan", truth[orphan], None),
    }
    assert "--api-key ***" in found[script.pid]["command"] and found[orphan]["kept_by"] == [keeper]
    assert "\x1b" not in machine.gpumem("processes").stdout
    assert f"gpumem kill {orphan}" in machine.gpumem("doctor").stdout

    assert kernel.json(f"kill {orphan} --dry-run")["ended"] == [keeper] and is_alive(keeper)
    assert kernel.json(f"kill {orphan}")["freed"] == truth[orphan] and not is_alive(keeper)
    assert f"got back {size(truth[script.pid])}" in machine.gpumem("kill", script.pid).stdout
    assert list(machine.on_cards()) == [kernel.pid]
    assert "use %gpumem release" in kernel.run(f"%gpumem kill {kernel.pid}", check=False).stderr


@pytest.mark.needs(pids=True)
def test_an_orphan_that_had_no_session_of_its_own(machine):
    orphan, keeper = machine.orphan(100, new_session=False)
    assert listing(machine)[orphan]["kept_by"] == [keeper]


@pytest.mark.cuda
@pytest.mark.simulated
def test_kill_refuses_what_it_cannot_vouch_for(machine):
    holder, bystander = machine.neighbour(100), machine.start("sleep", "200")
    refusal = machine.gpumem("kill", bystander.pid)
    assert refusal.returncode == 1 and "does not list" in refusal.stderr
    # In a container, the holder's pid on the host may be the bystander's here.
    collision = {"SIMGPU_PID_OFFSET": bystander.pid - holder.pid}
    assert "outside this container" in machine.gpumem("kill", bystander.pid, **collision).stderr
    assert listing(machine, **collision)[bystander.pid]["command"] is None

    (machine.folder / "jupyter-lab").write_text(HOLD_MEMORY.format(mib=1, card=0, then=""))
    server = machine.start(sys.executable, "jupyter-lab")
    server.stdout.readline()
    assert "Jupyter server" in machine.gpumem("kill", server.pid).stderr
    assert all(is_alive(each.pid) for each in (holder, bystander, server))


@pytest.mark.needs(pids=True)
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")
def test_another_users_process_is_neither_shown_nor_ended(machine):
    theirs = machine.neighbour(100, then="import os; os.setuid(65534)", arguments=["private"])
    assert "private" not in machine.gpumem("processes", "--json").stdout
    assert "not to you" in machine.gpumem("kill", theirs.pid).stderr and is_alive(theirs.pid)


@pytest.mark.needs(pids=True)
def test_a_live_daemons_worker_is_not_taken_for_an_orphans(machine):
    daemon = """
import os, time, torch
if os.fork(): os._exit(0)
held = torch.empty(2**20, device="cuda")
if os.fork(): print(os.getpid(), flush=True)
time.sleep(200)
"""
    machine.adopt(int(machine.start(sys.executable, "-c", daemon).stdout.readline()))
    orphan, keeper = machine.orphan(100, new_session=False)
    assert listing(machine)[orphan]["kept_by"] == [keeper]


@pytest.mark.simulated
@pytest.mark.needs(pids=True)
def test_orphans_whose_workers_have_left_them(machine):
    def orphan(name, leaving):
        forks = f"""import os
for leave in {leaving}:
    done, tell = os.pipe()
    if not os.fork():
        leave(); os.write(tell, b"."); time.sleep(200)
    os.read(done, 1)"""
        parent = machine.neighbour(100, then=forks, arguments=[name], new_session=True)
        keepers = sorted(child.pid for child in psutil.Process(parent.pid).children())
        for pid in keepers:
            machine.adopt(pid)
        parent.kill(), parent.wait()
        return parent.pid, keepers

    expected = {}
    for name, leaving in enumerate(
        ("[os.getpid, os.setsid]", "[os.setsid] * 2", "[os.setsid] * 3")
    ):
        pid, expected[pid] = orphan(name, leaving)
        found = listing(machine)
        assert {pid: found[pid]["kept_by"] for pid in expected} == expected


@pytest.mark.cuda
@pytest.mark.simulated
def test_a_dead_pid_that_nothing_explains_does_not_block_kill(machine):
    """Two forks have left their sessions, so neither can be matched with its dead parent."""
    hide = "import os\nif not os.fork(): os.setsid(); time.sleep(200)"
    dead = [machine.neighbour(100, then=hide) for _ in range(2)]
    for parent in dead:
        machine.adopt(psutil.Process(parent.pid).children()[0].pid)
        parent.kill(), parent.wait()
    holder = machine.neighbour(100)
    assert [listing(machine)[each.pid]["kept_by"] for each in dead] == [[], []]
    assert machine.gpumem("kill", holder.pid).returncode == 0 and not is_alive(holder.pid)
