"""The wording of `%gpumem`, `processes`, `kill` and `pick`, for made-up GPUs."""

from support import snapshots
from support.machine import GIB, MIB

from jupyter_gpumem.display import text
from jupyter_gpumem.results.accounts import Account, DeviceAccount, Resident, Residents
from jupyter_gpumem.results.actions import Killed, Picked, PickedCard
from jupyter_gpumem.session.views import document_for
from jupyter_gpumem.session.wording import MAGICS


def test_the_reports():
    own = (3 * GIB, GIB, 512 * MIB)
    in_use = DeviceAccount(
        0, 0, "GPU-0", "A10", 8 * GIB, *own, GIB, 256 * MIB, 0, 2304 * MIB, 768 * MIB, parked=GIB
    )
    unused = DeviceAccount(None, 1, "GPU-1", "A10", 8 * GIB, 0, 0, 0, 0, 256 * MIB, GIB, 6912 * MIB)
    processes = (
        Resident(12, "GPU-0", 0, GIB, local_pid=12, command="python train.py", started_by=11),
        Resident(11, "GPU-0", 0, 4 * GIB, "kernel", "work/a.ipynb", 11, user="ada"),
        Resident(20, "GPU-1", 1, GIB, "orphan", name="python", user="ada", kept_by=(21, 22)),
    )
    results = [
        Account(11, (in_use, unused), 2 * GIB, 30 * GIB),
        Residents(processes),
        Killed(20, True, (21, 22), GIB, "python"),
        Killed(20, False, (21, 22), GIB, "python"),
        Picked("1", (PickedCard(1, "GPU-1", "A10", 6912 * MIB),), True),
    ]
    reports = [text.render(document_for(result, MAGICS)) for result in results]
    snapshots.check("gpu_reports", "\n\n".join(reports))
