"""What the second process finds, and which losses stop a release."""

import os
import signal

import psutil
import pytest
from support.keeping import KEEP, keep, reasons, release
from support.machine import MIB, is_alive

FAULTY = """
import ctypes, datetime, multiprocessing, tempfile, types
class Forgets(nn.Linear):
    def __getstate__(self): return {k: v for k, v in vars(self).items() if k != "history"}
forgets = Forgets(2, 2).cuda(); forgets.history = [1]
class Resets:
    def __setstate__(self, state): vars(self).update(state, seen=datetime.date(2000, 1, 1))
resets = Resets(); resets.seen = datetime.date(2001, 1, 1)
in_a_librarys = types.SimpleNamespace(inner=[resets])
class Doubles:
    def __setstate__(self, state): vars(self).update(state); self.values *= 2
doubles = Doubles(); doubles.values = torch.ones(2**20)
class LeavesTheGpu:
    def __getstate__(self): return {"values": self.values.cpu()}
leaves = LeavesTheGpu(); leaves.values = torch.ones(9).cuda()
class Fails:
    def __reduce__(self): return int, ("no number",)
fails = Fails()
class Crashes:
    def __reduce__(self): return ctypes.string_at, (1, 1)
crashes = Crashes()
open("log.txt", "w").write("precious")
class Reopens:
    def __getstate__(self): return 1
    def __setstate__(self, state): open("log.txt", "w")
reopens = Reopens()
class NeedsTheGpu:
    def __setstate__(self, state): self.values = state["values"].cuda()
needs = NeedsTheGpu(); needs.values = torch.ones(9).cuda()
class HasADescriptor:
    def close(self): os.close(self.fd)
descriptor = HasADescriptor(); descriptor.fd = os.open("log.txt", os.O_RDONLY)
pipe, scratch = multiprocessing.Pipe()[0], tempfile.TemporaryDirectory()

class Careless:
    def __getstate__(self):
        state = self.__dict__; del state["lock"]; return state
    def __setstate__(self, state): vars(self).update(state, lock=threading.Lock())
careless = Careless(); careless.lock, careless.n = threading.Lock(), 1
class Tidies:
    def __del__(self): os.remove("log.txt")
tidies = Tidies()
"""
REASONS = {
    "forgets": "without `Forgets.history`. Its `state_dict()` is kept as `forgets_state_dict`",
    "resets": "it would come back with",
    "in_a_librarys": "it would come back with",
    "doubles": "it would come back with",
    "leaves": "it would come back with",
    "fails": "it cannot be loaded again (ValueError",
    "crashes": "loading it crashes",
    "reopens": "it would overwrite",
    "needs": "it cannot be checked without a GPU",
    "descriptor": "it refers to an open file",
    "pipe": "it is a Connection from multiprocessing, which works only in this process",
    "scratch": "it is a TemporaryDirectory from tempfile, which works only in this process",
}


@pytest.mark.cuda
def test_whatever_does_not_come_back_the_same_is_named(machine):
    old = machine.kernel()
    old.run(FAULTY)
    old.run("%gpumem release --keep --dry-run")
    assert old.value("hasattr(careless, 'lock')")
    weights = old.value("forgets.weight.cpu().tolist()")
    lost = reasons(release(old, "--force")["lost"])
    assert lost.keys() == REASONS.keys()
    assert {name: lost[name] for name, words in REASONS.items() if words not in lost[name]} == {}
    assert (machine.folder / "log.txt").read_text() == "precious"

    new = machine.kernel(torch=False)
    text = new.run("%gpumem restore").text
    assert "could not be checked when they were kept: `needs`" in text
    assert [name for name in REASONS if new.value(f"{name!r} in globals()")] == ["needs"]
    assert new.value("forgets_state_dict['weight'].cpu().tolist()") == weights
    assert new.value("[careless.n, careless.lock.acquire(), needs.values.is_cuda]") == [
        1,
        True,
        True,
    ]


HANDLES = [
    "open('file', 'w')",
    "[open('a', 'w'), open('b', 'w')]",
    "open('file', 'w').write",
    "csv.writer(open('file', 'w'))",
    "sqlite3.connect('on-disk.db')",
    "socket.socket()",
    "threading.Lock()",
    "threading.Event()",
    "threading.Thread()",
    "(n for n in [1])",
    "iter(torch.utils.data.DataLoader([1]))",
    "concurrent.futures.ThreadPoolExecutor()",
    "queue.Queue()",
    "torch.cuda.Stream()",
]
DATA = [
    "{'lr': 1, 'log': open('file', 'w')}",
    "type('Run', (), {'close': print, 'lock': threading.Lock()})()",
    "(lambda q: (q.put(1), q)[1])(queue.Queue())",
    "sqlite3.connect(':memory:').executescript('CREATE TABLE t (n)').connection",
    "(lambda future: (future.set_result([1]), future)[1])(concurrent.futures.Future())",
    "torch.jit.script(nn.Linear(2, 2))",
]


@pytest.mark.long
def test_only_data_needs_force(kernel):
    kernel.run("import concurrent.futures, csv, queue, socket, sqlite3")
    found = {}
    for expression in HANDLES + DATA:
        kernel.run(f"value = {expression}")
        forecast = kernel.json("release --keep --dry-run")
        found[expression] = [*reasons(forecast["lost"])], forecast["needs_force"]
    assert found == {expression: (["value"], expression in DATA) for expression in found}


def test_force_without_keep_ends_nothing(kernel):
    assert "release --keep --force" in kernel.run("%gpumem release --force", check=False).stderr


def test_threads_that_write_do_not_damage_the_file(kernel, folder):
    kernel.run("""
        import numpy as np
        array, tensor, small, still = np.zeros(2**21), torch.zeros(2**21), np.zeros(999), [1]
        def write():
            while not os.path.exists("stop"): array[:] += 1; tensor.add_(1); small[:] += 1
        threading.Thread(target=write).start()
    """)
    lost = reasons(keep(kernel)["lost"])
    kernel.run(
        "open('stop', 'w').close(); [t.join() for t in threading.enumerate() if 'write' in t.name]; os.remove('stop')"
    )
    assert "still" not in lost and all("another thread" in reason for reason in lost.values())
    kernel.run("del array, tensor, small, still")
    assert {"array", "tensor", "small", "still"} <= set(kernel.json("restore")["restored"])


def test_one_change_during_the_write_is_not_taken_for_a_faulty_class(kernel, folder):
    kernel.run("""
        import glob
        class Changes:
            def __reduce__(self):
                if glob.glob("kept/*.unfinished"): history.append(1)
                return Changes, ()
        changes, history = Changes(), [0]
    """)
    assert "another thread" in reasons(keep(kernel)["lost"])["history"]


def test_code_in_c_cannot_overwrite_a_file_either(kernel, folder):
    if kernel.value("__import__('ctypes').CDLL(None).syscall(444, None, 0, 1)") < 3:
        pytest.skip("needs Landlock, of Linux 6.2 or later")
    kernel.run("""
        class Saves:
            def __reduce__(self): return torch.serialization.save, (0, "best.pt")
        saves = Saves(); torch.save(99, "best.pt")
    """)
    assert "saves" in reasons(keep(kernel)["lost"])
    assert kernel.value("[torch.load('best.pt'), os.remove('best.pt')]") == [99, None]


def test_no_view_is_expanded(kernel, folder):
    kernel.run("""
        import numpy as np
        from numpy.lib.stride_tricks import sliding_window_view
        class Data: pass
        def make():
            series, data = np.arange(100_000.0), Data()
            data.windows = sliding_window_view(np.arange(100_000.0), 250)[::-1]
            data.slices = [series[start : start + 50_000] for start in range(500)]
            data.grid, data.wide = np.broadcast_to(np.arange(999.0), (99_999, 999)), torch.ones(9).expand(10**7, 9)
            data.stepped, data.turned = np.arange(60_000).reshape(200, 300)[::2, ::-1], np.arange(60_000).reshape(200, 300).T
            return data
        data = make()
    """)
    assert os.path.getsize(kernel.value(KEEP)) < 3 * MIB
    kernel.run("del data\n%gpumem restore\nexpected = make()")
    for name in ("windows[::999]", "slices[-1]", "grid[-1]", "stepped", "turned"):
        assert kernel.value(f"np.array_equal(data.{name}, expected.{name})")
    assert kernel.value("np.shares_memory(*data.slices[:2])")


@pytest.mark.long
def test_large_data_is_not_copied_in_the_second_process(kernel, folder):
    """Loading `peak` starts a thread in the second process, which logs that process's peak RAM."""
    kernel.run("""
        import numpy as np
        class Peak(Exception):
            def __reduce__(self): return note_the_peak, ()
        def note_the_peak():
            def watch():
                while True:
                    peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
                    print(peak, file=open("peaks", "a")); time.sleep(0.005)
            threading.Thread(target=watch, daemon=True).start()
            return Peak()
        peak = Peak(); open("peaks", "w").close()
        on_gpu, array = [mib(64) for _ in range(4)], np.ones(2**25)
    """)
    assert keep(kernel)["lost"] == []
    peaks = kernel.value("[int(line) * 1024 for line in open('peaks')]")
    kernel.run("os.remove('peaks')")
    assert len(peaks) > 1 and peaks[-1] - peaks[0] < 128 * MIB


def test_an_interrupt_ends_the_second_process_and_leaves_no_file(kernel, folder):
    kernel.run("class Hangs:\n  def __reduce__(self): return time.sleep, (99,)\nhangs = Hangs()")
    request = kernel.send("%gpumem release --keep")
    kernel.collect(
        request, until=lambda output: any("`hangs`" in str(m["content"]) for m in output.messages)
    )
    (second,) = psutil.Process(kernel.pid).children()
    assert (
        "CUDA_VISIBLE_DEVICES" in second.environ()
        and second.environ()["CUDA_VISIBLE_DEVICES"] == ""
    )
    os.kill(kernel.pid, signal.SIGINT)
    assert "is still running" in kernel.collect(request).error
    assert not is_alive(second.pid) and list(folder.iterdir()) == []


@pytest.mark.simulated
def test_with_too_little_ram_for_the_proof_it_asks(machine):
    kernel = machine.kernel(torch=False, SIMGPU_RAM_MIB=200)
    kernel.run("x = [1]")
    assert (
        "`x` cannot be kept, because there is too little RAM"
        in kernel.run("%gpumem release --keep", check=False).stderr
    )
    release(kernel, "--force")
    assert machine.kernel(torch=False).json("restore")["restored"] == ["x"]


@pytest.mark.simulated
@pytest.mark.cuda
@pytest.mark.long
def test_tensors_return_to_the_same_physical_gpu(machine):
    machine.env["SIMGPU_MIB"] = "2048,2048"
    old = machine.kernel(CUDA_VISIBLE_DEVICES="0,1")
    old.run("device = torch.device('cuda:1'); torch.manual_seed(5); x = mib(100, 1)")
    uuid = old.value("str(torch.cuda.get_device_properties(1).uuid)")
    assert old.value(f"[{KEEP}, torch._C._cuda_hasPrimaryContext(0)][1]") is False
    machine.close()

    new = machine.kernel(torch=False, CUDA_VISIBLE_DEVICES="1,0")
    assert "`cuda:1` is `cuda:0` now" in new.run("%gpumem restore").text
    assert new.value("str(torch.cuda.get_device_properties(x.device).uuid)") == uuid
    assert new.value("[device == x.device, torch._C._cuda_hasPrimaryContext(1)]") == [True, False]
    assert new.value("torch.cuda.initial_seed()") == 5


@pytest.mark.simulated
@pytest.mark.cuda
@pytest.mark.parametrize(("is_late", "expected"), [(False, "1"), (True, "0,1")])
@pytest.mark.slow
def test_a_mask_comes_back_only_if_it_was_in_force(machine, is_late, expected):
    machine.env |= {"SIMGPU_MIB": "2048,2048", "CUDA_VISIBLE_DEVICES": "0,1"}
    old = machine.kernel()
    steps = ["os.environ['CUDA_VISIBLE_DEVICES'] = '1'", "x = mib(2)"]
    old.run("\n".join(reversed(steps) if is_late else steps))
    uuid = old.json()["devices"][0]["uuid"]
    release(old)
    new = machine.kernel(torch=False)
    new.run("%gpumem restore")
    assert new.value("os.environ['CUDA_VISIBLE_DEVICES']") == expected
    assert new.value("f'GPU-{torch.cuda.get_device_properties(x.device).uuid}'") == uuid
