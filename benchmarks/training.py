"""What each tool costs a training loop, and how many short spikes it sees."""

from statistics import median

from support.machine import MIB, Machine

from .tools import OURS, TOOLS, Rows, using, verdict

SET_UP = """
model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).cuda()
optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(64, 256, device="cuda")
def train(steps):
    for _ in range(steps):
        optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
train(100)
"""
CLOCKS = """
def thread_seconds():
    tasks = os.listdir("/proc/self/task")
    return {t: int(open(f"/proc/self/task/{t}/schedstat").read().split()[0]) / 1e9 for t in tasks}
without_a_tool = set(thread_seconds())
def share_of_new_threads(steps):
    before = thread_seconds(); train(steps)
    spent = {t: seconds - before.get(t, 0) for t, seconds in thread_seconds().items()}
    return 100 * sum(spent[t] for t in spent.keys() - without_a_tool) / sum(spent.values())
"""
STEPS = 1000


def run(machine: Machine) -> Rows:
    """The wall time of a loop varies by more than these tools add to it."""
    yield ["Training loop", "Its threads' share of the CPU time", "Target"]
    for label, tool, steps in (
        ("control", "control", STEPS),
        (OURS, OURS, STEPS),
        (f"{OURS}, ten times as long", OURS, 10 * STEPS),
        ("stormlog", "stormlog", STEPS),
        ("ipyexperiments", "ipyexperiments", STEPS),
    ):
        kernel = machine.kernel(load=False)
        kernel.run(SET_UP + CLOCKS)
        with using(kernel, tool):
            cell = f"print('share', share_of_new_threads({steps}))"
            outputs = [kernel.run(cell).stdout for _ in range(3 if steps == STEPS else 1)]
        share = median(float(each.partition("share")[2].split()[0]) for each in outputs)
        yield [label, f"{share:.2f}%", verdict(share, 1, "%") if tool == OURS else ""]
        machine.close()


def spikes(machine: Machine) -> Rows:
    """Each is larger than the last, so that a tool with one peak for its whole run can see all."""
    peak_of = {
        OURS: "__import__('jupyter_gpumem').cells().cells[-1].devices[0].peak",
        "ipyexperiments": "experiment.cl.data.gpu.peaked_delta + experiment.cl.data.gpu.used_delta",
        "stormlog": "tracker.get_statistics()['peak_memory']",
    }
    yield ["Spikes of a few microseconds", "Reported exactly"]
    for tool in (each for each in TOOLS if each in peak_of):
        kernel = machine.kernel(load=False)
        kernel.run("mib(4000);" if tool != "ipyexperiments" else "mib(1);")
        with using(kernel, tool):
            seen = 0
            for n in range(100, 500, 10):
                kernel.run(f"mib({n});")
                seen += kernel.value(peak_of[tool]) == n * MIB
        yield [tool, f"{seen} of 40"]
        machine.close()
