"""What each tool costs a training loop, and how many short spikes it sees."""

from statistics import median

from support.kernel import Kernel
from support.machine import MIB, Machine

from .tools import OURS, TOOLS, Rows, using, verdict

SET_UP = """
model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).cuda()
optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(64, 256, device="cuda")
def train(steps):
    for _ in range(steps):
        optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
def our_cpu():
    ours = (t.ident for t in threading.enumerate() if t.name.startswith("gpumem"))
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in ours)
def clocks(): return time.perf_counter(), time.process_time(), our_cpu()
train(100)
"""
TIMED = "start = clocks()\n{}\nspent = [b - a for a, b in zip(start, clocks())]"
STEPS = 1000


def _train(kernel: Kernel, steps: int) -> tuple[float, float]:
    """Seconds for each step, and our threads' percentage of the process's CPU time."""
    kernel.run(TIMED.format(f"train({steps})"))
    wall, cpu, ours = kernel.value("spent")
    return wall / steps, 100 * ours / cpu


def run(machine: Machine) -> Rows:
    yield ["Training loop", "Time against no tool", "Our share of CPU time", "Target"]
    kernel = machine.kernel(load=False)
    kernel.run(SET_UP)
    bare, _ = _train(kernel, STEPS)
    for label, tool, steps, limit in (
        ("control", "control", STEPS, None),
        ("tracking", OURS, STEPS, 1),
        ("tracking, ten times as long", OURS, 10 * STEPS, 1),
        ("stormlog", "stormlog", STEPS, None),
        ("ipyexperiments", "ipyexperiments", STEPS, None),
    ):
        rounds = []
        for _ in range(3 if steps == STEPS else 1):
            with using(kernel, tool):
                seconds, share = _train(kernel, steps)
            before, bare = bare, _train(kernel, STEPS)[0]
            rounds.append((2 * seconds / (before + bare), share))
        ratio, share = map(median, zip(*rounds, strict=True))
        judged = [f"{share:.2f}%", verdict(share, limit, "%")] if limit else ["", ""]
        yield [label, f"{ratio:.2f}×", *judged]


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
