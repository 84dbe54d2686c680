"""`%gpumem fix`, and errors that do not end their cell."""

import itertools
import json

import pytest
from support import snapshots
from support.remedies import follow

pytestmark = [pytest.mark.cuda, pytest.mark.simulated, pytest.mark.since_torch(2, 10)]

MODEL = """
import collections, heapq, queue, types
model = nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()).cuda()
def keep(bag, value): bag.append(value)
"""
# Each has a way to make `kept`, and a way to put `y` into it.
CONTAINERS = [
    ("[]", "kept.append(y)"),
    ("[]", "kept.insert(0, y)"),
    ("[]", "kept += [y]"),
    ("[]", "kept = [*kept, y]"),
    ("[]", "kept.extend([y])"),
    ("[]", "kept.append((n, y))"),
    ("[]", "kept.append({'n': n, 'y': y})"),
    ("[]", "heapq.heappush(kept, (n, y))"),
    ("[]", "keep(kept, y)"),
    ("{}", "kept[n] = y"),
    ("{}", "kept.setdefault(n % 2, []).append(y)"),
    ("collections.defaultdict(list)", "kept['val'].append(y)"),
    ("collections.deque()", "kept.appendleft(y)"),
    ("queue.Queue()", "kept.put(y)"),
    ("types.SimpleNamespace(items=[])", "kept.items.append(y)"),
]
SUMS = [
    ("0", "kept += y"),
    ("0", "kept = kept + y"),
    ("0.0", "kept = 0.9 * kept + 0.1 * y"),
    ("{'loss': 0}", "kept['loss'] += y"),
    ("types.SimpleNamespace(sum=0)", "kept.sum += y * 2"),
]
IN_A_CELL = "kept = {start}\nfor n in range(12):\n    y = {value}\n    {store}"
IN_A_FUNCTION = (
    "def run():\n    kept = {start}\n    for n in range(12):\n        y = {value}\n        {store}\n"
    "run()"
)
SPELLINGS = [
    pytest.param(layout, *spelling, id=spelling[1])
    for spelling, layout in zip(CONTAINERS + SUMS, itertools.cycle([IN_A_CELL, IN_A_FUNCTION]))
]
TRAINING = """
layers = [m for _ in range(12) for m in (nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.Dropout())]
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.Adam(model.parameters())
"""
LOOP = """
batch_size = 2**17
for step in range(2):
    optimizer.zero_grad()
    model(torch.zeros(batch_size, 1024, device="cuda")).sum().backward()
    optimizer.step()
"""


def offered_cells(kernel, cell):
    request = kernel.send(cell)
    payloads = kernel.reply(request)["payload"]
    return [each["text"] for each in payloads if each["source"] == "set_next_input"]


@pytest.mark.long
@pytest.mark.parametrize(("layout", "start", "store"), SPELLINGS)
def test_every_way_to_keep_graphs_gets_one_answer(kernel, layout, start, store):
    kernel.run(MODEL)
    cell = layout.format(start=start, store=store, value="model(rows(500)).mean()")
    kernel.run(cell, check=False)
    summary = kernel.json("explain")["summary"]
    assert summary.startswith("Out of GPU memory: `kept") and "graph of every step" in summary
    fixed, after = follow(kernel)
    assert fixed["edits"] and after.status == "ok", (fixed, after.error)


@pytest.mark.long
@pytest.mark.parametrize(("layout", "start", "store"), SPELLINGS[: len(CONTAINERS)])
def test_every_way_to_keep_slices_gets_one_answer(kernel, layout, start, store):
    kernel.run(MODEL)
    kernel.run(layout.format(start=start, store=store, value="rows(1000)[:, 0]"), check=False)
    summary = kernel.json("explain")["summary"]
    assert summary.startswith("Out of GPU memory: `kept") and "small slices" in summary
    fixed, after = follow(kernel)
    assert "y.cpu()" in fixed["edits"][0]["new"] and after.status == "ok", (fixed, after.error)


@pytest.mark.parametrize(
    "use",
    [
        "torch.cat(kept) == labels",
        "total = torch.zeros(1).cuda()\nfor each in kept: total += each",
        "joined = torch.cat(kept); model(joined)",
        "def score(values): return values[0] * labels\nscore(kept)",
        "labels[torch.cat(kept).long()]",
        "later = labels + 1; torch.stack(kept) - later",
    ],
)
def test_no_edit_moves_what_is_later_used_on_the_gpu(kernel, use):
    kernel.run(MODEL + "labels = rows(1)")
    kernel.run(f"kept = []\nfor n in range(12): kept.append(rows(1000)[:, 0])\n{use}", check=False)
    found = kernel.json("explain")
    assert "`kept`" in found["summary"]
    edits = [edit["new"] for remedy in found["remedies"] for edit in remedy["edits"]]
    assert set(edits) <= {"%%gpuspill\nkept = []"}


@pytest.mark.parametrize("loop", ["for n in range(10**6)", "while True", "for n in iter(int, 1)"])
def test_no_edit_collects_what_may_not_fit_in_ram(kernel, loop):
    kernel.run(f"kept = []\n{loop}: kept.append(rows(1000))", check=False)
    assert [each["edits"] for each in kernel.json("explain")["remedies"]] == [[]]
    assert kernel.json("fix --dry-run")["cells"] == []


@pytest.mark.parametrize(
    "backward",
    ["total.backward()", "    if n % 50 == 49: total.backward(); total = 0"],
)
def test_no_edit_detaches_what_a_backward_pass_is_waiting_for(kernel, backward):
    kernel.run(MODEL)
    cell = f"total = 0\nfor n in range(99):\n    total += model(rows(500)).mean()\n{backward}"
    assert "backward()" in kernel.run(cell, check=False).text
    assert kernel.json("fix")["edits"] == []


def test_the_trials_leave_no_trace(kernel):
    kernel.run(TRAINING)
    kernel.run("""
        seen, calls = [], 0
        def count(layer, inputs):
            global calls
            calls += 1; seen.append(len(inputs[0]))
        model[0].register_forward_pre_hook(count);
    """)
    kernel.run(LOOP, check=False)
    state = """[seen, calls, torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist(),
        len(optimizer.state), [w.grad is None for w in model.parameters()],
        [b._version for b in model.buffers()]]"""
    before, diagnosis = kernel.value(state), kernel.json("explain")
    output = kernel.run("%gpumem fix")
    assert "The largest batch that fits is" in output.text and "caught" not in output.text
    assert kernel.value(state) == before
    assert kernel.json("explain") == diagnosis


def test_the_batch_that_it_chooses_runs_and_twice_the_largest_would_not(kernel):
    kernel.run(TRAINING)
    kernel.run(LOOP, check=False)
    fixed, after = follow(kernel)
    chosen = kernel.value("batch_size")
    assert after.status == "ok" and fixed["edits"][0]["old"] == "batch_size = 2**17"
    assert kernel.run(LOOP.replace("2**17", str(4 * chosen)), check=False).status == "error"


def test_a_compiled_model_is_not_tried_again(kernel):
    kernel.run(TRAINING + "model = torch.compile(model, backend='eager')")
    kernel.run(LOOP, check=False)
    assert "is an estimate" in kernel.run("%gpumem fix").text
    kernel.run("torch.compiler.reset()")


def test_the_corrected_cells_are_offered_as_one_and_not_run(kernel):
    kernel.run(TRAINING)
    first = kernel.run("batch_size = 131072  # é\nx = torch.zeros(1, 1024).expand(batch_size, -1)")
    failed = kernel.run("%%time\nmodel(x.cuda()).sum().backward()", check=False)
    preview = kernel.json("fix --dry-run")
    assert [cell["count"] for cell in preview["cells"]] == [first.count, failed.count]
    assert preview["ran"] is None and kernel.value("hasattr(sys, 'last_value')")
    (offered,) = offered_cells(kernel, "%gpumem fix")
    assert offered.startswith("%%time\n# In[") and "131072" not in offered and "# é" in offered
    assert kernel.value("batch_size") == 131072
    assert "OutOfMemory" not in kernel.run(offered).error


def test_an_edit_has_the_editors_line_numbers(kernel):
    kernel.run(MODEL)
    cell = (
        "%%time\n\nkept = []\n!true\nfor n in range(12):\n    kept.append(model(rows(500)).mean())"
    )
    failed = kernel.run(cell, check=False)
    (edit,) = kernel.json("explain")["remedies"][0]["edits"]
    assert (edit["cell"], edit["line"]) == (failed.count, 6)
    assert edit["old"] == cell.split("\n")[5]


def test_a_file_is_never_changed(kernel, tmp_path):
    text = "def run(model, x):\n    kept = []\n    for n in range(12):\n        kept.append(model(x).mean())\n"
    (tmp_path / "engine_y.py").write_text(text)
    kernel.run(
        f"{MODEL}sys.path.insert(0, {str(tmp_path)!r})\nfrom engine_y import run; sys.path.pop(0)"
    )
    kernel.run("run(model, rows(700))", check=False)
    output = kernel.run("%gpumem fix 2")
    assert "engine_y.py, line 4" in output.text and "importlib.reload" in output.text
    assert (tmp_path / "engine_y.py").read_text() == text


@pytest.mark.long
def test_what_the_rerun_replaces_waits_in_ram_until_then(kernel):
    kernel.run("old = mib(3000)")
    kernel.run("result = mib(2000)\nx = mib(3000)\nresult.add_(1)", check=False)
    kernel.run("%gpumem fix")
    assert kernel.value("[old.is_cuda, result.is_cuda, len(result)]") == [
        False,
        False,
        2000 * 2**20,
    ]


def test_it_refuses_once_the_diagnosis_is_out_of_date(kernel):
    assert "nothing to fix" in kernel.run("%gpumem fix", check=False).stderr
    kernel.run("old = mib(5000)")
    kernel.run("x = mib(5000)", check=False)
    assert "no remedy 7" in kernel.run("%gpumem fix 7", check=False).stderr
    kernel.run("del old; old = mib(1)")
    assert "`old` has changed" in kernel.run("%gpumem fix", check=False).stderr
    kernel.run("x = mib(5000)")
    assert "has run since" in kernel.run("%gpumem fix", check=False).stderr
    assert kernel.value("[old.is_cuda, x.is_cuda]") == [True, True]


def test_a_caught_error_gets_a_footer_and_its_diagnosis_in_explain(kernel):
    kernel.run("old = mib(5000)")
    output = kernel.run("""
        for attempt in range(2):
            try: mib(5000)
            except torch.OutOfMemoryError: pass
    """)
    assert "caught 2 out-of-memory errors" in output.text and "`old`" not in output.text
    assert "`old`" in kernel.json("explain")["summary"]
    panel = "__import__('jupyter_gpumem').api.current_session().frontend.panel.state"
    assert kernel.value(f"{panel}.diagnosis.current is None")


@pytest.mark.parametrize("raising", ["raise Failed() from error", "raise Failed()"])
def test_an_error_that_a_library_replaced_is_diagnosed(kernel, raising):
    code = (
        "class Failed(Exception): pass\ndef run(f):\n    try: f()\n"
        f"    except RuntimeError as error: {raising}"
    )
    kernel.run(
        f"old, library = mib(5000), {{}}\nexec(compile({code!r}, 'site-packages/x.py', 'exec'), library)"
    )
    assert "`old`" in kernel.run("library['run'](lambda: mib(5000))", check=False).text


@pytest.mark.needs(pids=True)
@pytest.mark.long
def test_the_users_other_notebook_is_named_and_can_be_parked(machine):
    other = machine.kernel(JPY_SESSION_NAME="other.ipynb")
    other.run("held = mib(5000)")
    kernel = machine.kernel()
    output = kernel.run("x = mib(4000)", check=False)
    found = json.loads(kernel.run("%gpumem explain --json").stdout)
    assert "other.ipynb" in found["summary"] and "%gpumem park" in output.text
    other.run("%gpumem park")
    kernel.run("x = mib(4000)")


def test_the_kernels_own_context_is_not_held_outside(machine):
    kernel = machine.kernel(SIMGPU_MIB=1500, SIMGPU_CONTEXT_MIB=900)
    output = kernel.run("x = mib(600)", check=False)
    found = kernel.json("explain")
    assert (
        "outside_pytorch" not in (found["cause"], *found["also"]) and "outside" not in output.text
    )


# The sizes depend on the libraries' workspaces, which differ between versions of PyTorch.
SIZES = {r" *\b[\d.]+ (B|KiB|MiB|GiB)\b": " SIZE", r"\d+ so far": "N so far"}


def test_the_reports_on_kept_graphs(kernel):
    kernel.run(MODEL)
    cell = "losses = []\nfor n in range(12):\n    loss = model(rows(500)).mean()\n    losses.append(loss)"
    failed = kernel.run(cell, check=False)
    # The table's small rows differ between versions too, so only its first row is compared.
    diagnosis = failed.shown[0].partition("graphs kept by losses")
    snapshots.check("diagnosis_of_kept_graphs", "".join(diagnosis[:2]), SIZES)
    without_footer = kernel.run("%gpumem fix").text.partition("GPU 0")[0]
    snapshots.check("fix_of_kept_graphs", without_footer, SIZES)


def test_the_reports_on_a_large_batch(kernel):
    kernel.run(TRAINING)
    failed = kernel.run(LOOP.strip(), check=False)
    snapshots.check("diagnosis_of_a_large_batch", failed.shown[0].partition("On the GPU")[0], SIZES)
    snapshots.check("fix_of_a_large_batch_dry_run", kernel.run("%gpumem fix --dry-run").text, SIZES)


@pytest.mark.long
def test_memory_of_native_code_is_not_taken_for_activations(machine):
    kernel = machine.kernel(SIMGPU_MIB=4096)
    kernel.run(f"{MODEL}\naddress = torch.cuda.caching_allocator_alloc(3300 * 2**20)")
    step = "model(torch.ones(2**14, 1024, device='cuda').repeat(2, 1)).sum().backward()"
    summary = kernel.run(step, check=False).text
    assert "earlier cells left 3.2" in summary and "no Python object holds" in summary


@pytest.mark.long
def test_a_graph_at_the_addresses_of_a_run_from_before_the_extension(machine):
    kernel = machine.kernel(load=False, SIMGPU_MIB=4096)
    cell = "total = 0\nfor _ in range(40):\n    total += model(torch.ones(2**15, 1024, device='cuda')).mean()"
    kernel.run(MODEL)
    kernel.run(cell, check=False)
    kernel.run("%load_ext jupyter_gpumem")
    kernel.run(cell, check=False)
    assert "`total`" in kernel.json("explain")["summary"]


@pytest.mark.long
def test_a_notebook_that_leaves_no_room_for_a_context_is_named(machine):
    other = machine.kernel(load=False, SIMGPU_MIB=2048, JPY_SESSION_NAME="/home/ada/other.ipynb")
    other.run("held = mib(1400)")
    kernel = machine.kernel(SIMGPU_MIB=2048)
    assert (
        "Your other notebooks have GPU memory: other.ipynb"
        in kernel.run("mib(2)", check=False).text
    )
