"""`park`, `resume` and `--keep`, each beside the plainest code that moves the same bytes."""

import itertools
from statistics import median

from support.kernel import Kernel
from support.machine import MIB, Machine

from .tools import Rows, fill_heap, inside_ms, round_trip_ms, verdict

SHAPES = {
    "4 of 256 MiB": (4, 256 * MIB),
    "256 of 4 MiB": (256, 4 * MIB),
    "10,000 of 4 KiB": (10_000, 4096),
}
FILL = """
import jupyter_gpumem, psutil, subprocess
jupyter_gpumem.quiet("all")
tensors = [torch.ones({1}, dtype=torch.uint8).cuda() for _ in range({0})]
"""
# Like `park`, the plain copy gives the card its memory back, and so gets new memory to return to.
PLAIN_OUT = "tensors = [each.cpu() for each in tensors]; torch.cuda.empty_cache()"
PLAIN_BACK = "tensors = [each.cuda() for each in tensors]"
SAVE = "torch.save(tensors, 'saved.pt')"
SYNC = "with open('saved.pt', 'rb') as file: os.fsync(file.fileno())\ndel file"
KEEP = "path = jupyter_gpumem.api.prepare_release(dry_run=False, keep=True).kept"
# Linux keeps the peak of a process's RAM, and a write to this file resets it.
RESET_PEAK = """
print(5, file=open("/proc/self/clear_refs", "w"), flush=True)
before = psutil.Process().memory_info().rss
"""
PEAK = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024 - before"
ROUNDS = 5
IMPORT = "subprocess.run([sys.executable, '-c', 'import os, torch; os._exit(0)'], check=True)"
VARIABLES = "globals().update({{f'v{{n}}': torch.ones(1024).cuda() for n in range({0})}})"
QUIET_CELLS = {
    "`pass`": "pass",
    "Reads a list of 200,000 records": "len(records);",
    "Calls a model on the CPU": "on_cpu(torch.ones(4));",
    "50 lines of Python": "\n".join(f"v{n} = max(len(str({n})), time.time())" for n in range(50)),
}


def run(machine: Machine) -> Rows:
    yield ["Storages", "Measure", "Result", "Against", "Target"]
    for label, (count, size) in SHAPES.items():
        kernel = machine.kernel()
        kernel.run(FILL.format(count, size))
        rounds = [_round(kernel) for _ in range(ROUNDS)]
        for command, against in rounds[0]:
            times = [each[command, against] for each in rounds]
            ms, ratio = median(ours for ours, _ in times), median(a / b for a, b in times)
            result = [f"{ms:.0f} ms", f"{ratio:.2f}× {against}", verdict(ratio, 1.5, "×")]
            yield [label, f"`{command}`", *result]
        kernel.run(f"{RESET_PEAK}\n{KEEP}")
        extra = kernel.value(PEAK)
        result = [f"{extra / MIB:.0f} MiB", f"{extra / size:.2f}× the largest storage"]
        yield [label, "`--keep`'s extra RAM", *result, verdict(extra / size, 1, "×")]
        machine.close()


def cells_while_parked(machine: Machine) -> Rows:
    """What a cell that wakes nothing pays, with 10,000 tensors parked."""
    yield ["Cell", "Not parked", "Parked, first run", "Parked", "Target for the difference"]
    kernel = machine.kernel()
    fill_heap(kernel, 400_000, 10_000)
    kernel.run("on_cpu = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))")
    for label, cell in QUIET_CELLS.items():
        plain = round_trip_ms(kernel, cell, 30, pause=0.02)
        kernel.run("%gpumem park")
        kernel.run("gc.collect();")
        first = round_trip_ms(kernel, cell, 1, pause=0.2)
        parked = round_trip_ms(kernel, cell, 30, pause=0.02)
        assert kernel.json("resume")["bytes"]
        times = [f"{ms:.1f} ms" for ms in (plain, first, parked)]
        yield [label, *times, verdict(parked - plain, 10)]


def many_variables(machine: Machine) -> Rows:
    """The cost of each further variable, since the proof's fixed cost would hide any growth."""
    yield ["Tensor variables", "`--keep`", "Against 500", "For each further one", "Target"]
    kernel = machine.kernel()
    kernel.run("import jupyter_gpumem; jupyter_gpumem.quiet('all')")
    times = {}
    for count in (500, 5000, 20_000):
        kernel.run(VARIABLES.format(count))
        times[count] = inside_ms(kernel, f"{KEEP}; os.remove(path)", times=ROUNDS)
    yield ["500", f"{times[500]:.0f} ms", "1.00×", "", ""]
    for fewer, count in itertools.pairwise(times):
        ratio = times[count] / times[500]
        further = (times[count] - times[fewer]) / (count - fewer)
        result = [f"{times[count]:.0f} ms", f"{ratio:.2f}×", f"{further:.2f} ms"]
        yield [f"{count:,}", *result, verdict(ratio, count / 500, "×")]


def _round(kernel: Kernel) -> dict[tuple[str, str], tuple[float, float]]:
    """Each of our times, with the one that it is held against."""
    search = inside_ms(kernel, "jupyter_gpumem.why()")
    out, back = inside_ms(kernel, PLAIN_OUT), inside_ms(kernel, PLAIN_BACK)
    park = inside_ms(kernel, "jupyter_gpumem.park()")
    resume = inside_ms(kernel, "jupyter_gpumem.resume()")
    save, sync = inside_ms(kernel, SAVE), inside_ms(kernel, SYNC)
    keep, importing = inside_ms(kernel, KEEP), inside_ms(kernel, IMPORT)
    kernel.run("os.remove(path); os.remove('saved.pt'); os.sync()")
    return {
        ("park", "a plain copy and a search"): (park, out + search),
        ("resume", "a plain copy and a search"): (resume, back + search),
        ("--keep", "`torch.save` and one import"): (keep, save + importing),
        ("--keep", "`torch.save`, `fsync` and one import"): (keep, save + sync + importing),
    }
