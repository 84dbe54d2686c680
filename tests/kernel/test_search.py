"""The search stops early and skips plain data. Its answers are those of a full walk."""

import json
import re

import pytest
from support.machine import MIB

pytestmark = [pytest.mark.heap, pytest.mark.long]

MANY = "many = [torch.empty(1024, device='cuda') for _ in range(4096)]\n"  # 16 MiB


FULL_WALK = """
import jupyter_gpumem
from jupyter_gpumem.holders import plain_data, snapshot
from jupyter_gpumem.results import as_json
def why_from_a_full_walk():
    def every_stage(search):
        for stage in search._stages(): stage()
        graph = search._graph()
        return graph, snapshot.unseen_references(search._index, graph)
    shortcuts = plain_data.exits, snapshot._Search._widen
    plain_data.exits, snapshot._Search._widen = lambda *_: None, every_stage
    try: return jupyter_gpumem.why()
    finally: plain_data.exits, snapshot._Search._widen = shortcuts
"""
UNDER_VARIABLES = """
class Plain: shared = mib(20)
instances = [Plain() for _ in range(2500)]; del Plain
log = [{"step": n, "tags": [n]} for n in range(5000)]; log[3100]["sample"] = mib(30)
settings = {"table": mib(40)}; records = [(n, settings) for n in range(3000)]
w = torch.ones(1024, device="cuda", requires_grad=True); losses = [(rows(5) * w).sum() for _ in range(9)]
"""
ELSEWHERE = """
import json; gc.disable()
json.kept = [[n] for n in range(3000)] + [[log[3100], mib(50)]]
class Trainer: ...
ring = Trainer(); ring.ring, ring.held = ring, (mib(60), losses[0]); del ring
"""


@pytest.mark.parametrize(
    "heap", [UNDER_VARIABLES, UNDER_VARIABLES + ELSEWHERE], ids=["near", "far"]
)
@pytest.mark.since_torch(2, 10)
def test_the_answer_is_a_full_walks(kernel, heap):
    kernel.run(FULL_WALK + heap)
    kernel.run("quick, full = jupyter_gpumem.why(), why_from_a_full_walk()")
    kernel.run("vars(sys.modules['json']).pop('kept', None);")
    # Any of the instances is as good a way to their class as another.
    quick, full = (
        re.sub(
            r"instances\[\d+\]",
            "instances[n]",
            json.dumps(kernel.value(f"as_json({name})"), indent=1),
        )
        for name in ("quick", "full")
    )
    assert quick == full
    assert kernel.value("[len(quick.holders) >= 5, quick.unexplained]") == [True, 0]


def test_garbage_is_promised_without_the_variables(kernel):
    kernel.run("gc.disable(); x = mib(100); ring = [mib(50)]; ring.append(ring); del ring")
    for _ in range(2):
        assert kernel.json("clean --dry-run")["allocated_freed"] == 50 * MIB


def check_fix(kernel, holder):
    before = kernel.allocated()
    kernel.run(holder["fix"])
    assert holder["frees"] == before - kernel.allocated() > 0


def test_a_tensor_with_another_reference_is_not_lost_among_many(kernel):
    kernel.run(MANY + "named, view = many[1500], many[2500][1:]")
    kernel.run("storage = many[3500].untyped_storage(); twin = many[3600].detach()")
    (holder,) = kernel.json("why many")["holders"]
    assert (holder["bytes"], holder["description"]) == (16 * MIB, "4,096 tensors")
    assert holder["shared_with"] == ["named", "storage", "twin", "view"]
    check_fix(kernel, holder)


@pytest.mark.parametrize(
    ("extra", "shared"),
    [
        ("pass", []),
        ("row = many[1500]", ["row"]),
        ("pair = many[1500]['pair']", ["pair"]),
        ("one = many[1500]['pair'][0]", ["one"]),
        ("many[1500]['id'] = numpy.fromiter([many[1500].pop('pair')], object, 1)", []),
    ],
)
def test_tensors_in_small_containers(kernel, extra, shared):
    kernel.run(f"""
        import numpy
        def make(): return torch.empty(1024, device="cuda")
        many = [dict(id=i, pair=(make(), make())) for i in range(2048)]
        {extra}
    """)
    (holder,) = kernel.json("why many")["holders"]
    assert (holder["path"], holder["description"]) == ("many", "4,096 tensors")
    assert (holder["bytes"], holder["shared_with"]) == (16 * MIB, shared)
    check_fix(kernel, holder)


def test_a_cells_part_of_a_long_list(kernel):
    kernel.run("many = [torch.empty(1024, device='cuda') for _ in range(4096)]")
    watched = kernel.run(
        "%%gpuwatch\nfor i in range(0, 4096, 4): many[i] = torch.empty(2048, device='cuda')"
    )
    assert "8.00 MiB  many: 1,024 tensors" in watched.text


def test_a_large_tensor_among_many_small_ones_is_named(kernel):
    kernel.run(MANY + "many[2000] = mib(500)")
    assert kernel.json("why")["holders"][0]["path"] == "many[2000]"


@pytest.mark.parametrize("first", ["", "borrowed = []\n"])
def test_tensors_that_borrow_their_memory_count_once(kernel, first):
    kernel.run(first + MANY + "borrowed = list(map(torch.from_dlpack, many))")
    (holder,) = kernel.json("why")["holders"]
    assert (holder["bytes"], holder["description"]) == (16 * MIB, "4,096 tensors")


def test_a_class_is_found_through_its_many_instances(kernel):
    kernel.run("""
        import json
        class Plain: shared = mib(100)
        json.kept = [Plain() for _ in range(1000)]; gc.collect()
        cycle = [Plain() for _ in range(900)]; cycle.append(cycle); del Plain, cycle
    """)
    (holder,) = kernel.json("why")["holders"]
    kernel.run("del json.kept")
    assert holder["path"].startswith("json.kept[") and holder["path"].endswith(".__class__.shared")


@pytest.mark.parametrize("instances", [1, 2500])
def test_a_class_with_instances_can_be_promised(kernel, instances):
    kernel.run(f"class Plain: shared = mib(100)\nall_of = [Plain() for _ in range({instances})]")
    check_fix(kernel, kernel.json("why")["holders"][0])


@pytest.mark.since_torch(2, 10)
def test_a_graph_that_a_library_holds_is_not_garbage(kernel):
    kernel.run("""
        import json; w = torch.ones(1024, device="cuda", requires_grad=True)
        cycle = [(rows(100) * w).sum()]; cycle.append(cycle)
        json.kept = cycle[0].grad_fn; gc.collect(); del cycle
    """)
    top = kernel.json("why")["holders"][0]
    kernel.run("del json.kept")
    assert (top["path"], top["hidden"]) == ("json.kept", False)


def test_small_views_in_a_long_list_are_still_views(kernel):
    kernel.run("many = [torch.empty(2**15, device='cuda')[:4].detach() for _ in range(1100)]")
    (holder,) = kernel.json("why")["holders"]
    assert holder["fix"] == "%gpumem compact many"
    check_fix(kernel, holder)


@pytest.mark.needs(cards=2)
def test_a_long_list_on_two_cards(machine):
    kernel = machine.kernel(SIMGPU_MIB="4096,4096")
    kernel.run("many = [torch.empty(1024, device=f'cuda:{i % 4 // 3}') for i in range(4096)]")
    found = [(h["device"], h["bytes"] // MIB) for h in kernel.json("why")["holders"]]
    assert found == [(0, 12), (1, 4)]


@pytest.mark.parametrize(
    "value",
    [
        "array(mib(100))",
        "dict(forgotten=(array(array(mib(100))),))",
        "mib(100).untyped_storage()",
        "(rows(100) * w).sum().grad_fn",
        "[dict(item=mib(1)) for _ in range(100)]",
        "functools.reduce(lambda inner, _: [inner], range(20), mib(100))",
        "[mib(100), gc.collect()]; gc.freeze()",
    ],
)
@pytest.mark.since_torch(2, 10)
def test_what_the_collector_cannot_or_will_not_show(kernel, value):
    kernel.run(f"""
        import json, numpy
        def array(item): return numpy.fromiter([item], object, 1)
        w = torch.ones(1024, device="cuda", requires_grad=True)
        json.kept = {value}
    """)
    kernel.run("gc.collect();")
    top = kernel.json("why")["holders"][0]
    kernel.run("gc.unfreeze(); del json.kept")
    assert top["path"].startswith("json.kept") and top["bytes"] == 100 * MIB


def test_a_librarys_reference_to_a_variables_storage(kernel):
    kernel.run("import json; x = mib(100); json.kept = x.untyped_storage(); gc.collect();")
    (holder,) = kernel.json("why")["holders"]
    kernel.run("del json.kept")
    assert holder["shared_with"] == ["json"]


def test_a_warning_that_runs_out_of_time_says_at_least(kernel):
    kernel.run("""
        from jupyter_gpumem.holders import clock
        def after_the_first_chunk(self, looked_at, to_report):
            if to_report > 1500: raise clock.OutOfTime
        check, clock.Clock.check = clock.Clock.check, after_the_first_chunk
        many = [torch.empty(2**14, device="cuda") for _ in range(4000)]
    """)
    warning = kernel.run("torch.cuda.empty_cache()").text
    kernel.run("clock.Clock.check = check")
    assert "at least 1" in warning and "many" in warning and "`%gpumem why` lists" in warning
    assert "250 MiB  `many`" in kernel.run("%gpumem why").text


# The search reads this clock, which stands still apart from a step at each reading.
STEPPING_CLOCK = """
import itertools, types
from jupyter_gpumem.holders import clock
def use_clock(step):
    clock.time = types.SimpleNamespace(monotonic=functools.partial(next, itertools.count(0, step)))
many = [torch.empty(2**12, device="cuda") for _ in range(16_000)]
"""


@pytest.mark.cuda
def test_a_warning_keeps_to_the_real_time_limit(machine):
    kernel = machine.kernel(hurried=True)
    kernel.run(STEPPING_CLOCK)
    cut_short = kernel.run("use_clock(step=0.1); torch.cuda.empty_cache()").text
    assert re.search(r"at least [\d.]+ MiB +many", cut_short)

    answer = kernel.json("why")  # The user asked for this search, so it has no limit.
    assert answer["complete"] and answer["holders"][0]["bytes"] == 250 * MIB

    in_time = kernel.run("use_clock(step=0.001); more = mib(500); torch.cuda.empty_cache()").text
    assert re.search(r"250 MiB +many", in_time) and "at least" not in in_time


def test_a_long_search_shows_progress_and_takes_it_away(kernel):
    kernel.run("from jupyter_gpumem.holders import clock; clock.PROGRESS_EVERY = 0\n" + MANY)
    output, as_json = kernel.run("%gpumem why"), kernel.run("%gpumem why --json")
    kernel.run("clock.PROGRESS_EVERY = 1")
    updates = [m["content"] for m in output.messages if m["msg_type"] == "update_display_data"]
    assert output.shown[0].startswith("Searching for") and as_json.shown == []
    assert updates[-1]["data"]["text/plain"] == ""
