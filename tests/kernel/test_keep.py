"""`release --keep` and `restore`."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from support.keeping import KEEP, reasons, release
from support.machine import MIB, TESTS, eventually

NOTEBOOK = """
import collections, dataclasses, enum, random, sqlite3, xml.dom.minidom
import numpy as np
from os import environ
sys.path.append("mine"); import settings; from settings import options
options["changed"] = True
SCALE = 2
@dataclasses.dataclass
class Config:
    sizes: list = dataclasses.field(default_factory=list)
class Mode(enum.Enum): FAST = 1
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))
    @functools.cached_property
    def width(self): return 8
    def scale(self): return SCALE
def counter(n=0):
    def add():
        nonlocal n; n += 1
    return add, lambda: n
@functools.lru_cache(9)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@torch.no_grad()
def fails(): return 1 / 0
add, count = counter()
config, mode, model, calls = Config([1]), Mode.FAST, Net().cuda(), []
same = {"model": model, "sizes": config.sizes}
model.register_forward_hook(lambda *_: calls.append("old"))
model[0].bias.register_hook(lambda _: calls.append("gradient"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
def step():
    loss = model(x).sum(); loss.backward(); optimizer.step(); scheduler.step()
    return loss
x = torch.randn(4, 8).cuda(); expected, as_bytes = x.cpu(), x.view(torch.uint8)
loss = step()
table = np.arange(12.0).reshape(3, 4); column, on_table = table[:, 1], torch.from_numpy(table)
loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True); list(loader)
with open("closed", "w") as closed: pass
numbers, database, log = (n for n in [1]), sqlite3.connect(":memory:"), open("log", "w")
locked = nn.Linear(3, 3).cuda(); locked.lock = threading.Lock()
mixed = [model, numbers]
def draw(): return [random.random(), np.random.rand(), torch.rand(1).item(), torch.cuda.initial_seed()]
def seed(): random.seed(1), np.random.seed(2), torch.manual_seed(3)
seed(); drawn = draw(); seed()
"""
CHECKS = [
    "draw() == drawn",
    "same['model'] is model and same['sizes'] is config.sizes and type(model) is Net",
    "config == Config([1]) and mode is Mode.FAST and model.width == 8 and fib(20) == 6765",
    "(globals().update(SCALE=3), model.scale())[1] == 3",
    "(add(), count())[1] == 1",
    "environ is os.environ and options['changed'] and bool(xml.dom.minidom) and bool(settings)",
    "x.is_cuda and torch.equal(x.cpu(), expected) and as_bytes.data_ptr() == x.data_ptr()",
    "optimizer.param_groups[0]['params'][0] is model[0].weight and model[0].weight.grad.is_cuda",
    "loss.grad_fn is None and scheduler.optimizer is optimizer",
    "(table.fill(7), column.sum() == 21 and on_table.sum().item() == 84)[1]",
    "len(list(loader)) == 4 and closed.closed and closed.name == 'closed'",
    "locked_state_dict['weight'].shape == (3, 3)",
]


@pytest.mark.cuda
def test_a_notebook_goes_on_in_a_new_kernel(machine):
    (machine.folder / "mine").mkdir()
    (machine.folder / "mine/settings.py").write_text("options = {}")
    old = machine.kernel(JPY_SESSION_NAME="a b.ipynb")
    old.run(NOTEBOOK)
    forecast = old.run("%gpumem release --keep --dry-run").text
    assert "without their autograd graphs: `loss`" in forecast
    assert "`database` cannot be kept" in forecast
    assert not (machine.folder / "kept").exists()
    refusal = old.run("%gpumem release --keep", check=False).stderr
    assert "`locked`" in refusal and "`mixed`" in refusal and "`log`" not in refusal
    assert "`%gpumem release --keep --force`" in refusal and not list(machine.folder.glob("kept/*"))
    result = release(old, "--force")
    lost = reasons(result["lost"])
    assert lost.keys() == {"numbers", "database", "log", "locked", "mixed"}
    assert "generator" in lost["mixed"] and "locked_state_dict" in lost["locked"]
    assert os.stat(result["kept"]).st_mode & 0o777 == 0o600
    eventually(lambda: machine.on_cards() == {})

    other = machine.kernel(torch=False, JPY_SESSION_NAME="other.ipynb")
    assert "waiting" not in other.loaded.text
    assert "No variables of this notebook" in other.run("%gpumem restore", check=False).stderr
    new = machine.kernel(torch=False, JPY_SESSION_NAME="a b.ipynb")
    assert result["kept"] in new.loaded.text and "%gpumem restore" in new.loaded.text
    assert "model" in new.json("restore --dry-run")["restored"]
    assert not new.value("'torch' in __import__('sys').modules or 'model' in dir()")
    assert new.json("restore")["skipped"] == []
    assert [check for check in CHECKS if not new.value(f"bool({check})")] == []
    output = new.run("""
        calls.clear(); model.register_forward_hook(lambda *_: calls.append("new")); step();
    """)
    assert output.stderr == "" and new.value("calls") == ["old", "new", "gradient"]
    assert new.value("[scheduler.get_last_lr(), optimizer.state[model[0].bias]['step'].item()]") == [[0.25], 2]  # fmt: skip
    assert "return 1 / 0" in new.run("fails()", check=False).error
    assert "waiting" not in new.run("%reload_ext jupyter_gpumem").text


@pytest.mark.simulated
@pytest.mark.long
def test_a_dead_context_and_cards_that_are_full_or_missing(machine):
    old = machine.kernel(SIMGPU_MIB="2048,2048")
    old.run("safe, second = torch.ones(50 * 2**20).cuda(), mib(2, 1)")
    old.run("host = torch.ones(9); both = [safe, host]\n%gpumem park\ngone = mib(2)")
    old.run("torch._assert_async(torch.tensor(False).cuda())")
    assert "%gpumem release --keep" in old.run("mib(200)", check=False).text
    result = release(old)
    assert "device-side assert" in reasons(result["lost"])["gone"] and len(result["lost"]) == 1

    neighbour = machine.neighbour(100, SIMGPU_MIB=1024)
    new = machine.kernel(SIMGPU_MIB=1024)
    new.run("del mib, rows, scaled")
    skipped = reasons(new.json("restore")["skipped"])
    assert "cuda:1" in skipped["second"] and new.value("host.tolist()") == [1] * 9
    assert skipped.keys() == {"second"} and new.value("torch.cuda.memory_reserved()") == 0
    assert f"process {neighbour.pid}" in new.run("%gpumem resume", check=False).stderr
    neighbour.kill()
    eventually(lambda: new.run("%gpumem resume", check=False).status == "ok")
    assert new.value("both[0] is safe and safe.is_cuda and safe[-9:].cpu().tolist()") == [1] * 9


def test_a_second_restore_shares_with_the_first(kernel, folder):
    kernel.run("""
        model, big = nn.Linear(4, 4), mib(40); del mib, rows, scaled
        optimizer = torch.optim.SGD(model.parameters()); optimizer.big = big
    """)
    path = kernel.value(KEEP)
    kernel.run("""
        del model, big, optimizer; gc.collect(); torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(30 * 2**20 / torch.cuda.mem_get_info()[1])
    """)
    skipped = reasons(kernel.json("restore")["skipped"])
    kernel.run("torch.cuda.set_per_process_memory_fraction(1.0)")
    assert skipped.keys() == {"big", "optimizer"} and "is missing" in skipped["big"]
    assert os.path.exists(path) and "own copies" not in kernel.run("%gpumem restore").text
    assert kernel.value("optimizer.param_groups[0]['params'][0] is model.weight")


def test_a_second_restore_says_what_it_could_not_share(kernel, folder):
    kernel.run(f"a = [[1]]; b = [a[0]]; {KEEP}; del a, b\n%gpumem restore")
    assert "own copies of what they shared with `a`" in kernel.run("del b\n%gpumem restore").text


SURVIVORS = {
    "an alias of a __dict__": (
        "a = types.new_class('Options')(); a.lr = 1; b = vars(a)",
        "vars(a) is b",
    ),
    "argparse": ("import argparse; a = argparse.Namespace(lr=1); b = vars(a)", "vars(a) is b"),
    "a dict that is its own __dict__": (
        "class A(dict): pass\nb = [A(lr=1)]; b[0].__dict__ = b[0]",
        "vars(b[0]) is b[0] and b[0].lr == 1",
    ),
    "one state for all instances": (
        "class A: pass\na = [A(), A()]; a[0].__dict__ = a[1].__dict__",
        "vars(a[0]) is vars(a[1])",
    ),
    "a wrapper": (
        "class A:\n  def __getattr__(self, name): return getattr(self.inner, name)\n"
        "a = A(); a.inner = 'text'",
        "a.upper() == 'TEXT'",
    ),
    "an enum's members": (
        "class A(enum.Enum):\n  EARTH = 1, 2\n  def __init__(self, m, r): self.radius = r",
        "A.EARTH.radius == 2 and A((1, 2)) is A.EARTH",
    ),
    "sentinels": (
        "@dataclasses.dataclass\nclass A: n: int; sizes: list = dataclasses.field(default_factory=list)\n"
        "b = [functools._NOT_FOUND]",
        "dataclasses.fields(A)[0].default is dataclasses.MISSING and b[0] is functools._NOT_FOUND",
    ),
    "globals that loading uses": (
        "class A:\n  def __setstate__(self, state): self.n = np.sqrt(b)\n"
        "a = A(); b = 9; import numpy as np; a.n = np.sqrt(b)",
        "a.n == 3",
    ),
    "an exception": (
        "class A(Exception):\n  def __init__(self, x, y): super().__init__(f'{x}{y}'); self.y = y\n"
        "a = A(1, 2)",
        "str(a) == '12' and a.y == 2",
    ),
    "an underscore": ("for _ in [7]: pass", "_ == 7"),
    "a sparse leaf": (
        "a = torch.ones(2).to_sparse().requires_grad_(); a.grad = a.detach() * 3",
        "a.requires_grad and a.grad.to_dense().tolist() == [3, 3]",
    ),
    "big-endian views": (
        "import numpy as np; a = np.arange(4, dtype='>i4'); b = a[2:]",
        "b.tolist() == [2, 3]",
    ),
    "a parked scaler": (
        "a = torch.amp.GradScaler(); a.scale(rows(1)); get_ipython().run_cell('%gpumem park')",
        "a._scale.is_cuda and a._growth_interval == 2000",
    ),
    "frames that share a column": (
        "import pandas; a = pandas.DataFrame({'n': [1, 2]}); b = a.rename(columns=str.upper)",
        "(a.iloc.__setitem__((0, 0), 9), b.N.tolist())[1] == [1, 2] and a.n[0] == 9",
    ),
}


@pytest.mark.parametrize("case", SURVIVORS)
def test_what_plain_pickle_would_change(kernel, folder, case):
    cell, check = SURVIVORS[case]
    if "pandas" in cell:
        pytest.importorskip("pandas", minversion="3")
    kernel.run(f"import dataclasses, enum, types; del mib, scaled\n{cell}")
    result = kernel.run(f"""
        {KEEP}
        for name in ("A", "a", "b", "np", "rows"): globals().pop(name, None)
        _ = get_ipython().user_ns_hidden["_"] = ""; del name
        %gpumem restore --json
    """)
    assert json.loads(result.stdout)["skipped"] == [] and kernel.value(f"bool({check})")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("raise MemoryError", "MemoryError"),
        ("return [next(once)]", "`odd` changed while being written"),
        ("return x.cpu()", "`odd` cannot be kept while parked"),
    ],
)
def test_a_loss_that_can_be_avoided_stops_the_release(kernel, folder, state, message):
    kernel.run(f"class Odd:\n  def __getstate__(self): {state}\nodd, x = Odd(), mib(2)")
    output = kernel.run("once = iter([1])\n%gpumem park\n%gpumem release --keep", check=False)
    assert message in output.stderr and "is still running" in output.stderr


def test_no_variable_is_overwritten(kernel, folder):
    kernel.run("model = nn.Linear(4, 4); optimizer = torch.optim.SGD(model.parameters()); n = 1")
    kernel.value(KEEP)
    kernel.run("model, n = 'new', 2; del optimizer, mib, rows, scaled")
    output = kernel.run("%gpumem restore")
    assert "Skipped `model` and `n`: a variable of that name already exists" in output.text
    assert "not the tensors that it has now: `optimizer`" in output.text
    assert kernel.value("[model, n, type(optimizer).__name__]") == ["new", 2, "SGD"]


def test_a_variable_that_fails_to_load_costs_only_itself(kernel, folder):
    kernel.run("""
        class Brittle:
            def __reduce__(self): return rebuild, ()
        def rebuild():
            if os.path.exists("broken"): raise ValueError("no number")
            return Brittle()
        shared = [mib(2)]; bad, good = [shared, Brittle()], [shared]
    """)
    kernel.value(KEEP)
    kernel.run("del shared, bad, good; open('broken', 'w').close()")
    result = kernel.json("restore")
    kernel.run("os.remove('broken')")
    assert "no number" in reasons(result["skipped"])["bad"]
    assert len(kernel.json("restore --list")["files"]) == 1
    assert kernel.value("good[0] is shared and 'bad' not in dir()")


def test_offloaded_tensors_can_still_be_resumed(kernel, folder):
    kernel.run("x = mib(2)\n%gpumem offload x")
    kernel.value(KEEP)
    kernel.run("del x\n%gpumem restore")
    assert not kernel.value("x.is_cuda")
    assert kernel.json("resume")["bytes"] == 2 * MIB and kernel.value("x.is_cuda")


def test_a_full_disk_leaves_the_kernel_as_it_was(kernel, folder):
    kernel.run("import resource; x = mib(30)")
    kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, (20 * 2**20, -1))")
    output = kernel.run("%gpumem release --keep", check=False)
    kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert "File too large" in output.stderr and "is still running" in output.stderr
    assert kernel.allocated() == 30 * MIB and list(folder.iterdir()) == []


def test_a_plain_release_says_what_follows(kernel):
    text = kernel.run("%gpumem release --dry-run").text
    assert "release --keep" in text and "has died" in text and "%load_ext jupyter_gpumem" in text


def rewrite_index(path, **changes):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members["index.json"] = json.dumps(json.loads(members["index.json"]) | changes)
    with zipfile.ZipFile(path, "w") as file:
        for name, data in members.items():
            file.writestr(name, data)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: os.truncate(path, 900), "damaged or cut short"),
        (lambda path: path.write_text("a note"), "not a file of kept variables"),
        (lambda path: rewrite_index(path, version=3), "version 3 of the format"),
        (lambda path: rewrite_index(path, variables=3), "damaged"),
        (lambda path: path.chmod(0o620), "run `chmod 600 /"),
        (lambda path: path.parent.chmod(0o777), "anyone may write to its folder"),
        (lambda path: os.chown(path, os.getuid() + 1, -1), "belongs to another user"),
        (Path.unlink, "no file at"),
    ],
)
@pytest.mark.long
def test_a_file_that_is_refused(kernel, folder, harm, message):
    kernel.run("x = 1")
    path = Path(kernel.value(KEEP))
    kernel.run("del x")
    try:
        harm(path)
    except PermissionError:
        pytest.skip("only root can give a file away")
    assert message in kernel.run(f"%gpumem restore '{path}'", check=False).stderr
    assert not kernel.value("'x' in dir()")


def test_damage_costs_only_the_variables_that_it_touches(kernel, folder):
    kernel.run("x, text, fine = torch.full([99], 65, dtype=torch.uint8).cuda(), 'B' * 99, 3")
    path = Path(kernel.value(KEEP))
    path.write_bytes(path.read_bytes().replace(b"A" * 99, b"a" * 99).replace(b"B" * 99, b"b" * 99))
    kernel.run("del x, text, fine")
    result = kernel.json("restore")
    skipped = reasons(result["skipped"])
    assert result["restored"] == ["fine"] and "damaged" in skipped["x"]
    assert "damaged" in skipped["text"]


def test_code_from_another_python_is_not_run(kernel, folder):
    kernel.run("def f(): pass\nx = mib(2); from importlib.util import MAGIC_NUMBER as magic")
    path = kernel.value(KEEP)
    kernel.run("from jupyter_gpumem.keep.pickling import rebuild; rebuild.BYTECODE = b'new'")
    kernel.run("del f, x")
    rewrite_index(path, python="3.9.1")
    result = kernel.json("restore")
    kernel.run("rebuild.BYTECODE = magic")
    assert result["restored"] == ["x"] and "Python 3.9.1" in reasons(result["skipped"])["f"]


@pytest.mark.cuda
@pytest.mark.long
def test_in_a_script(machine):
    (machine.folder / "job.py").write_text(
        "import sys, torch, jupyter_gpumem\n"
        "if sys.argv[1:]: jupyter_gpumem.restore(); print(x.cpu().tolist(), double(2))\n"
        "else:\n"
        "    x, double = torch.ones(3).cuda(), lambda n: 2 * n\n"
        "    jupyter_gpumem.park(); jupyter_gpumem.release(keep=True)\n"
    )
    assert "jupyter_gpumem.restore()" in machine.run(sys.executable, "job.py").stderr
    assert machine.run(sys.executable, "job.py", "again").stdout == "[1.0, 1.0, 1.0] 4\n"


SINCE_VERSION_2 = [
    "counts.title == 'letters' and large.sum() == 2**16 and wide[-1].tolist() == [0, 1, 2]",
    "proxy.weight is model.weight and match.span() == (1, 3) and device == x.device",
    "generator.initial_seed() == 5 and default is torch.cuda.default_generators[0]",
    "suffixes is mimetypes.suffix_map and suffixes['.x'] == '.y' and environ['STAGE'] == 'kept'",
    "torch.backends.cudnn.benchmark and logging.getLogger('sample').level == 5",
]


@pytest.mark.parametrize("sample", sorted(TESTS.glob("released/*.kept")), ids=lambda p: p.stem)
@pytest.mark.cuda
def test_a_file_of_every_released_format_opens(machine, tmp_path, sample):
    """`released/README.md` has the cell that made each."""
    kernel = machine.kernel()
    path = Path(shutil.copy(sample, tmp_path))
    path.chmod(0o600)
    kernel.run("del mib, rows, scaled")
    skipped = reasons(kernel.json(f"restore '{path}'")["skipped"])
    with_code = {"Point", "point", "scaled_by", "halve"}
    if sample.stem != "version-1":
        with_code |= {"Replay", "replay"}
    assert skipped.keys() == (set() if sys.version_info[:2] == (3, 11) else with_code)
    checks = [
        "x.is_cuda and x.cpu().tolist() == [[0, 1, 2], [3, 4, 5]] and row.data_ptr() == x[1].data_ptr()",
        "model.weight.grad.cpu().tolist() == [[1, 1, 1]] * 3 and box['model'] is model",
        "optimizer.param_groups[0]['params'][0] is model.weight and scheduler.optimizer is optimizer",
        "hasattr(optimizer.step, '_wrapped_by_lr_sched') and reference() is model",
        "tail.tolist() == [2, 3] and np.shares_memory(tail, array) and sep == os.sep",
        "environ is os.environ and stdout is sys.stdout and closed.closed",
        "sparse.to_dense().tolist() == [0, 5]",
        "torch.initial_seed() == 7 and storage.data_ptr() == x.data_ptr()",
    ]
    if not skipped:
        checks.append("scaled_by(2)(point) == 60 and type(point) is Point and halve(4) == 2")
        checks.append("fields is vars(point) and Planet.EARTH.moons == 1")
    if sample.stem != "version-1":
        checks += SINCE_VERSION_2
    if "replay" not in skipped and sample.stem != "version-1":
        checks.append(
            "(list(replay), replay.maxlen, replay.slot, replay.note) == ([1, 2], 9, 3, 4)"
        )
    assert [check for check in checks if not kernel.value(f"bool({check})")] == []
