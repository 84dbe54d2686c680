"""The reference graph, on made-up heaps. Nodes are small numbers, and blocks are over 100."""

from hypothesis import given
from hypothesis import strategies as st

from jupyter_gpumem.holders.graph import ReferenceGraph
from jupyter_gpumem.holders.index import HeapIndex
from jupyter_gpumem.holders.roots import Root, Source


def graph_of(variables, edges, block_of, native=()):
    """`variables` maps names to nodes. Returns the graph, and each name's root node."""
    index, roots = HeapIndex(block_of=block_of), {}
    for name, node in variables.items():
        root = Root(Source.VARIABLE, name)
        index.roots[id(root)], roots[name] = root, id(root)
        index.more_parents.setdefault(node, []).append(id(root))
    for parent, child in edges:
        index.more_parents.setdefault(child, []).append(parent)
    for parent, child in native:
        index.native_parents.setdefault(child, []).append(parent)
        index.autograd_nodes.add(parent)
    return ReferenceGraph(index), roots


def freed_by_deleting(graph, *roots):
    return graph.freed_blocks(graph.dying_nodes(dict.fromkeys(roots, ())))


def test_only_what_leads_to_a_block_is_kept():
    graph, roots = graph_of({"a": 1, "b": 4}, [(1, 2), (1, 3), (4, 3)], {2: 101})
    assert graph.parents.keys() == {roots["a"], 1, 2}


def test_a_block_goes_with_its_last_user():
    graph, roots = graph_of({"base": 1, "view": 2}, [], {1: 101, 2: 101})
    assert freed_by_deleting(graph, roots["base"]) == set()
    assert freed_by_deleting(graph, *roots.values()) == {101}
    graph.add_unseen_user(101)
    assert freed_by_deleting(graph, *roots.values()) == set()


def test_a_cycle_is_collected_unless_it_passes_through_cpp():
    graph, roots = graph_of({"a": 1}, [(1, 2), (2, 1)], {2: 101})
    assert freed_by_deleting(graph, roots["a"]) == {101}
    graph, roots = graph_of({"a": 1}, [(1, 2)], {2: 101}, native=[(2, 1)])
    assert freed_by_deleting(graph, roots["a"]) == set()


def test_what_no_root_reaches_is_garbage_or_stuck():
    edges = [(1, 1), (1, 2), (2, 5), (3, 4), (6, 6)]
    graph, _ = graph_of({}, edges, {5: 101, 3: 102, 6: 103}, native=[(4, 3), (2, 6)])
    graph.root_the_unreachable()
    (stuck,) = graph.roots_from(Source.AUTOGRAD_CYCLE)
    assert graph.blocks_under([id(stuck)]) == {102}
    assert freed_by_deleting(graph) == graph.blocks_under([id(graph.garbage)]) == {101, 103}


NODES = st.integers(1, 9)


@given(
    variables=st.dictionaries(st.sampled_from("abcd"), NODES, min_size=1),
    edges=st.lists(st.tuples(NODES, NODES), max_size=14),
    block_of=st.dictionaries(NODES, st.integers(101, 104), min_size=1),
    deleted=st.sets(st.sampled_from("abcd")),
)
def test_it_agrees_with_marking_from_the_remaining_roots(variables, edges, block_of, deleted):
    graph, roots = graph_of(variables, edges, block_of)
    graph.root_the_unreachable()
    marked = {node for name, node in variables.items() if name not in deleted}
    for _ in edges:
        marked |= {child for parent, child in edges if parent in marked}
    expected = set(block_of.values()) - {block_of[node] for node in marked & block_of.keys()}
    assert freed_by_deleting(graph, *(roots[name] for name in deleted & roots.keys())) == expected
