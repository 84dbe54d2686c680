"""A cell never meets a parked tensor, and one that leaves them alone wakes nothing."""

import pytest
from support.machine import MIB
from support.parking import LITTLE_RAM, NO_ROOM, ROOM, parked

NOTEBOOK = """
import json, weakref, numpy as np
model, x = nn.Linear(64, 64).cuda(), torch.randn(8, 64).cuda()
expected, runs = x.cpu(), {"a": [model], "rate": 0.1}
loss = model.bias.cpu().sum()
on_cpu, records = nn.Linear(4, 4), [{"n": [n]} for n in range(5000)]
def predict(): return model(x)
def outer(): return predict()
def plain(model, x=2): return model * x
class Job:
    def run(self): return self.step()
    def step(self): return predict()
class Net(nn.Module):
    def forward(self, x): return self.model(x)
job, net, by_name = Job(), Net(), {"go": lambda: x + 1}
net.model = on_cpu
wrapped, partial = torch.no_grad()(outer), functools.partial(torch.add, x)
later = (x * n for n in range(3))
boxes = np.empty(1, dtype=object); boxes[0] = runs
deep = [[n] for n in range(5000)] + [[{"go": predict}]]
weak, proxy = weakref.ref(model), weakref.proxy(model)
everything, shell, evaluate = globals(), get_ipython(), eval
x
"""
USES = [
    "x + 1",
    "x += 1",
    "print(f'{x}')",
    "runs['a'][0].weight.cpu()",
    "loss.backward()",
    "_ + 1",
    "Out[max(Out)] + 1",
    "outer()",
    "job.run()",
    "Job().run()",
    "by_name['go']()",
    "wrapped()",
    "partial(1)",
    "next(later)",
    "boxes[0]['a'][0].bias + 1",
    "deep[-1][0]['go']()",
    "def f(): return x + 1\nf()",
    "def f(default=x + 1): ...",
    "class Config: scale = x + 1",
    "@(lambda function: function())\ndef f(): return x + 1",
    "[x + n for n in range(2)]",
    "x = x + 1",
    "if False: x = 1\nx + 1",
    "del runs[str(x.cpu().shape) and 'rate']",
    "import asyncio\nawait asyncio.sleep(0, x + 1)",
    "weak().bias + 1",
    "proxy.bias + 1",
    "for x in [x]: x + 1",
    "for x in []: pass\nx + 1",
    "if 'x' in globals(): globals()['x'] + 1",
    "eval('x + 1')",
    "evaluate('x + 1')",
    "globals()['x'] + 1",
    "everything['x'] + 1",
    "shell.user_ns['x'] + 1",
    "import __main__; __main__.x + 1",
    "sys.modules['__main__'].x + 1",
    "sys._getframe().f_globals['x'] + 1",
    "[t + 1 for t in gc.get_objects() if type(t) is torch.Tensor and t.is_cuda]",
    "%time x + 1",
    "%%time\nouter()",
    "%%capture\nouter()",
    "%timeit -n 1 -r 1 x + 1",
    "%%gpuwatch\nouter()",
    "%prun -q outer()",
    "!echo {len(str(x))}",
]
LEAVES_ALONE = [
    "total = sum(range(9))",
    "print('model x')",
    "new = torch.ones(4).cuda(); print(torch.cuda.memory_reserved())",
    "on_cpu.eval()(torch.ones(4)).sum().backward()",
    "net(torch.ones(4))",
    "plain(3)",
    "len(records)",
    "[x for x in range(3)]",
    "import json, csv; json.dumps(np.arange(3).tolist())",
    "def f(): return model(x)\nclass A:\n    def g(self): return model(x)",
    "x = torch.ones(3); print(x)",
    "del model; gc.collect(); torch.cuda.empty_cache()",
    "del runs['a'][0]",
    "del runs['rate']",
    "open(os.devnull).close()",
    "for x, model in [(1, 2)]: print(x + model)",
    "if 'model' in globals(): del model",
    "!true",
    "files = get_ipython().getoutput('ls')",
    "%pwd",
    "%%time\nlen(records)",
    "%gpumem",
    "%gpumem why model",
    "%gpumem free job",
    "import jupyter_gpumem; jupyter_gpumem.why('x')",
]


def test_each_use_wakes(kernel):
    for cell in USES:
        kernel.run(NOTEBOOK)
        kernel.run("%gpumem park")
        output = kernel.run(cell, check=False)
        assert output.status == "ok" and "is back on the GPU" in output.text, (cell, output.error)
        assert parked(kernel) == 0, cell


def test_other_cells_wake_nothing(kernel):
    for cell in LEAVES_ALONE:
        kernel.run(NOTEBOOK)
        kernel.run("%gpumem park")
        output = kernel.run(cell)
        assert "is back" not in output.text and parked(kernel) and not output.stderr, cell


def test_a_function_that_is_defined_while_parked_wakes_when_it_is_used(kernel):
    kernel.run("x = mib(2)\ndef outer(): return inner()\ndef inner(): ...\n%gpumem park")
    kernel.run("outer()")
    kernel.run("def inner(): return x + 1")
    assert parked(kernel)
    assert "is back" in kernel.run("outer();").text


def test_a_deep_expression_is_run_whole(kernel):
    kernel.run("x = mib(2)")
    output = kernel.run(f"%gpumem park\nprint({'+'.join(['1'] * 400)})\nprint(len(x))")
    assert output.stdout.split() == ["400", str(2 * MIB)] and "is back" in output.text
    kernel.run("pass")
    assert kernel.value("len(get_ipython().ast_transformers)") == 0


def test_what_came_back_is_no_part_of_the_cells_figures(kernel):
    made = kernel.run("x = mib(40)").count
    kernel.run("%gpumem park")
    output = kernel.run("y = x[:9]")
    assert output.shown == ["gpumem: This kernel was parked. Its 40.0 MiB is back on the GPU."]
    assert kernel.json("why x")["holders"][0]["origin"] == made


@pytest.mark.parametrize(
    "park",
    [
        "%gpumem park",
        "import jupyter_gpumem; jupyter_gpumem.park()",
        "if x.dim():\n    %gpumem park",
    ],
)
def test_a_cell_that_parks_wakes_at_its_first_use(kernel, park):
    output = kernel.run(
        f"x = torch.randn(99).cuda(); expected = x.cpu()\n{park}\n"
        "print(torch.cuda.memory_reserved())\nx.cpu().equal(expected)"
    )
    assert (output.stdout, output.result) == ("0\n", "True")


@pytest.mark.parametrize(
    ("holder", "use"),
    [
        ("json.cached = mib(2)", "json.cached + 1"),
        ("json.cached = mib(2)", "from json import cached; cached + 1"),
        ("import contextvars; held = contextvars.ContextVar('v'); held.set(mib(2))", "held.get() + 1; held.set(0)"),
        ("import mine; mine.table = mib(2)", "mine.double()"),
        ("import mine; mine.table = mib(2); double = mine.double", "double()"),
        ("import mine; mine.table = mib(2); del mine", "import theirs; theirs.go()"),
        ("traced = torch.jit.trace(net := nn.Linear(4, 4).cuda(), rows(1)[:1, :4], check_trace=False)", "traced(torch.ones(1, 4).cuda())"),
    ],
)  # fmt: skip
def test_what_modules_and_cpp_hold(kernel, tmp_path, holder, use):
    (tmp_path / "mine.py").write_text("def double(): return table * 2")
    (tmp_path / "theirs.py").write_text("import mine\ndef go(): return mine.double()")
    kernel.run(f"import json; sys.path.append({str(tmp_path)!r})\n{holder}\nother = mib(2)")
    kernel.run("%gpumem park")
    kernel.run("print(torch.cuda.memory_reserved(), time.time())")
    was_parked, output = parked(kernel), kernel.run(use, check=False)
    kernel.run("sys.path.pop(); json.cached = None; [sys.modules.pop(n, 0) for n in ('mine', 'theirs')];")  # fmt: skip
    assert was_parked and output.status == "ok", output.error


def test_a_widget_wakes_only_if_its_handlers_may_use_what_is_parked(kernel):
    kernel.run("""
        import ipywidgets, jupyter_gpumem
        x, seen, ours = torch.ones(9).cuda(), [], jupyter_gpumem.widget()
        harmless, user = ipywidgets.Button(), ipywidgets.Button()
        harmless.on_click(lambda _: seen.append(0))
        user.on_click(lambda _: seen.append(x.cpu().sum().item()))
        %gpumem park
    """)
    for button in ("ours.children[0].children[-1]", "harmless", "user"):
        assert parked(kernel)
        data = {"method": "custom", "content": {"event": "click"}}
        click = {"comm_id": kernel.value(f"{button}.model_id"), "data": data}
        kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", click))
    assert kernel.value("seen") == [0, 9]
    kernel.run("harmless.close(); user.close()")


def test_a_librarys_own_table_comes_back_alone(kernel):
    kernel.run(
        "import psutil, zmq; psutil.table, x = torch.ones(256).cuda(), mib(40)\n%gpumem park"
    )
    assert "1.00 KiB that a library may need" in kernel.run("zmq.zmq_version();").text
    assert (
        kernel.run("zmq.zmq_version(); del psutil.table").error == "" and parked(kernel) == 40 * MIB
    )


def test_an_offload_names_what_is_tied_and_what_stays_parked(kernel):
    kernel.run("""
        model = nn.Linear(512, 512).cuda(); best, loss = model.state_dict(), model.bias.sum()
        odd = mib(2).as_subclass(type("Odd", (torch.Tensor,), {})).detach()
        %gpumem park
    """)
    assert "`%gpumem offload model best`" in kernel.run("%gpumem offload model").text
    assert "Moved `model` and `best` to the CPU" in kernel.run("%gpumem offload model best").text
    assert "stays parked until the GPU has room" in kernel.run("%gpumem offload odd").text


@pytest.fixture
def without_room(kernel):
    kernel.run("""
        model = nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024)).cuda()
        optimizer, other = torch.optim.Adam(model.parameters()), mib(30)
        loss = model(rows(1)).sum(); loss.backward(); optimizer.step()
        expected, row = model[0].weight.detach().cpu(), torch.arange(2.0**20).cuda()[5:50]
    """)
    yield kernel
    kernel.run(ROOM, silent=True)


def test_without_room_the_cell_does_not_start(without_room, tmp_path):
    kernel, file = without_room, tmp_path / "best.pt"
    kernel.run(f"%gpumem park\n{NO_ROOM}")
    file.write_text("the old checkpoint")
    save = f"print('started'); torch.save(model.state_dict(), {str(file)!r})"
    first = kernel.send(save, stop_on_error=True)
    queued = kernel.send("print('queued')")
    output = kernel.collect(first)
    assert output.status == "error" and output.stdout == kernel.collect(queued).stdout == ""
    assert output.error.startswith("This cell was not run") and "is missing" in output.error
    assert "`%gpumem offload NAME`" in output.error and file.read_text() == "the old checkpoint"


@pytest.mark.parametrize("ram", [20_000, 20])
def test_offload_makes_a_parked_variable_usable_on_the_cpu(without_room, ram):
    kernel = without_room
    kernel.run(
        f"{LITTLE_RAM.format(ram)}\n%gpumem park\nhost_memory.available = real_room\n{NO_ROOM}"
    )
    output = kernel.run(
        "%gpumem offload model optimizer row\nmodel(torch.ones(2, 1024)).sum().backward()"
    )
    assert "Moved `model`, `optimizer` and `row` to the CPU" in output.text
    assert kernel.run("print(model[0].weight.equal(expected), int(row[0]))").stdout == "True 5\n"
    kernel.run("optimizer.step()")
    assert 30 * MIB <= parked(kernel) < 31 * MIB and kernel.allocated() == 0
    kernel.run(f"{ROOM}\n%gpumem resume\nmodel(rows(1)).sum().backward(); optimizer.step()")
    assert kernel.value("row.is_cuda and row.cpu().tolist()") == list(range(5, 50))


def test_an_offload_of_what_is_parked_needs_no_more_ram(kernel):
    kernel.run(f"x = mib(100)\n%gpumem park\n{LITTLE_RAM.format(20)}")
    output = kernel.run("%gpumem offload x", check=False)
    kernel.run("host_memory.available = real_room")
    assert output.status == "ok" and not kernel.value("x.is_cuda")
