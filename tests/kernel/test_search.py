"""The search's shortcuts, lots and the climb, give the answers that a full walk would."""

import pytest
from support.machine import MIB

MANY = "many = [torch.empty(1024, device='cuda') for _ in range(4096)]\n"  # 16 MiB


def check_fix(kernel, holder):
    before = kernel.allocated()
    kernel.run(holder["fix"])
    assert holder["frees"] == before - kernel.allocated() > 0


def test_a_tensor_with_another_reference_is_not_lost_in_its_lot(kernel):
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


def test_a_lot_has_one_cell(kernel):
    kernel.run("many = [torch.empty(1024, device='cuda') for _ in range(4096)]")
    watched = kernel.run(
        "%%gpuwatch\nfor i in range(0, 4096, 4): many[i] = torch.empty(2048, device='cuda')"
    )
    assert "8.00 MiB  many: 1,024 tensors" in watched.text


def test_a_large_tensor_among_many_small_ones_is_named(kernel):
    kernel.run(MANY + "many[2000] = mib(500)")
    assert kernel.json("why")["holders"][0]["path"] == "many[2000]"


@pytest.mark.parametrize("first", ["", "borrowed = []\n"])
def test_tensors_that_borrow_their_memory_make_no_lot(kernel, first):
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
def test_a_lot_has_one_card(machine):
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


def test_a_warning_does_not_start_on_a_map_too_large_for_its_time(kernel):
    kernel.run("many = [torch.empty(256, device='cuda') for _ in range(80_000)]")
    warning = kernel.run("torch.cuda.empty_cache()").text
    assert "freed nothing" in warning and "`%gpumem why` lists" in warning and "many" not in warning
    assert kernel.json("why")["holders"][0]["description"] == "80,000 tensors"
