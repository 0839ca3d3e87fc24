"""New names are unique, and renaming reaches every graph."""

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import names, walk
from ortquant_fixes.graph.names import Names


@given(st.lists(st.sampled_from(["a", "a_1", "a_2", "b"])), st.lists(st.sampled_from(["a", "a_1", "c"])))
def test_fresh_names_are_new_and_the_wanted_one_when_free(taken, wanted):
    names, seen = Names(taken), set(taken)
    for name in wanted:
        fresh = names.fresh(name)
        assert fresh not in seen and (fresh == name or name in seen)
        seen.add(fresh)


def two_branches():
    model = probing.model("""g (float[2] x, bool c) => (float[2] y) { a = Neg(x)  y = If(c) <
        then_branch = t () => (float[2] u) { u = Abs(a) }, else_branch = e () => (float[2] u) { u = Neg(a) }> }""")
    for node in walk.nodes(model.graph):
        node.name = "n"
    return model


def test_names_that_scopes_share_are_separated():
    model = two_branches()
    assert names.separate_node_names(model.graph) == {"n": ["n_1"]}
    assert names.separate_node_names(model.graph, across_graphs=True) == {"n": ["n_2", "n_3"]}
    assert names.separate_scopes(model.graph) == {"u_1": "u"}
    assert [graph.node[0].output[0] for graph in walk.graphs(model.graph)] == ["a", "u", "u_1"]


def test_every_kind_of_name_is_renamed():
    model = two_branches()
    model.graph.sparse_initializer.add().values.name = "s"
    model.graph.value_info.add(name="noted")
    model.graph.node[0].input.append("")
    names.rename_values(model.graph, str.upper)
    assert names.Names.of_values(model.graph).taken == {"X", "C", "A", "Y", "U", "S", "NOTED"}
    assert [node.input[:] for node in walk.nodes(model.graph)] == [["X", ""], ["C"], ["A"], ["A"]]


@pytest.mark.parametrize("holder", [0, 2])
def test_a_stale_annotation_does_not_land_on_another_graphs_tensor(holder):
    model = probing.model("""g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] u) { h = Neg(x)  u = Abs(h) },
        else_branch = e () => (float[2] v) { v = Neg(x) }> }""")
    list(walk.graphs(model.graph))[holder].value_info.append(onnx.helper.make_tensor_value_info("h", 7, [4]))
    before = model.SerializeToString()
    old_names = names.separate_scopes(model.graph)
    assert "h" not in walk.element_types(model.graph)
    names.rename_values(model.graph, lambda name: old_names.get(name, name))
    assert model.SerializeToString() == before
