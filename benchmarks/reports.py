"""How long it takes to learn what holds the memory."""

from support.machine import Machine

from .tools import Rows, fill_heap, inside_ms, round_trip_ms, verdict

WHY = "%gpumem why"
PEERS = {
    "pytorch_memlab": "from pytorch_memlab import MemReporter\n"
    "with contextlib.redirect_stdout(io.StringIO()): MemReporter().report()",
    "stormlog": "from stormlog.cuda_native_debug import build_cuda_tensor_attribution_index\n"
    "build_cuda_tensor_attribution_index()",
}
TENSORS = 'sys.last_traceback.tb_next.tb_next.tb_frame.f_locals["x"]'
HIDING_PLACES = {
    "a library's global": f"import json; json.kept = {TENSORS}\n%gpumem clean",
    "an old cycle": "json.kept.append(json.kept); gc.collect(); gc.disable(); del json.kept",
    # Nothing short of every object in the heap can show that no Python object refers to this.
    "C code": "import atexit\n"
    "def register(kept): atexit.register(lambda: kept)\n"
    "register(max((o for o in gc.get_objects() if type(o) is list and o and o[-1] is o), key=len))",
}


def run(machine: Machine) -> Rows:
    yield ["`why`", "Held by", "Time", *(f"{peer}, against ours" for peer in PEERS), "Target"]
    for scale in (1, 10):
        label = f"{10_000 * scale:,} tensors, {2 * scale} million objects"
        kernel = machine.kernel()
        kernel.run(
            "%gpumem quiet all\nimport contextlib, io, warnings; warnings.simplefilter('ignore')"
        )
        fill_heap(kernel, 2_000_000 * scale, 10_000 * scale)
        ours = inside_ms(kernel, WHY, 9 if scale == 1 else 3)
        peers = [inside_ms(kernel, code, 3 if scale == 1 else 1) for code in PEERS.values()]
        compared = [f"{ms:.0f} ms ({ms / ours:.1f}×)" for ms in peers]
        yield [label, "a variable", f"{ours:.0f} ms", *compared, verdict(ours, 100 * scale)]
        kernel.run("def fail(x): 1 / 0\nfail(globals().pop('tensors'))", check=False)
        ours = inside_ms(kernel, WHY, 9 if scale == 1 else 3)
        yield [label, "a traceback", f"{ours:.0f} ms", "", "", verdict(ours, 100 * scale)]
        for place, cell in HIDING_PLACES.items():
            kernel.run(cell)
            ours = inside_ms(kernel, WHY, 3 if scale == 1 else 1)
            yield [label, place, f"{ours:.0f} ms", "", "", verdict(ours, 2000 * scale)]
        kernel.run("weights = mib(100)")
        ours = round_trip_ms(kernel, "torch.cuda.empty_cache()", 5) - round_trip_ms(
            kernel, "pass", 5
        )
        yield [label, "the same, in a warning", f"{ours:.0f} ms", "", "", verdict(ours, 250)]
        machine.close()
