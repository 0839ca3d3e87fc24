"""The plain ONNX edits and views, each on a model that fits on the screen."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import op_types, refuses, run

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import branches, constants, functions, order, snapshot, types, walk
from ortquant_fixes.graph.edit import copy_of, remove_where, set_attribute
from ortquant_fixes.graph.types import is_scalable
from ortquant_fixes.storage import loading

X = np.float32([1, -2])


def branching():
    """One branch has a constant that it uses, and the other gives a constant as its output."""
    return probing.model(
        """g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] u) <float[2] k = {3, 4}, float[2] n> { n = Add(k, w)  u = Mul(x, n) },
        else_branch = b () => (float[2] v) <float[2] k = {5, 6}> { v = Neg(k) }> }""",
        w=(2,),
    )


def assert_same_results(source, result):
    onnx.checker.check_model(result, full_check=True)
    for condition in (True, False):
        feed = {"x": X, "c": np.array(condition)}
        assert np.array_equal(run(result, feed), run(source, feed))


def test_constants_move_out_of_branches():
    model = branching()
    assert branches.has_branch_constants(model.graph)
    branches.hoist_branch_constants(model.graph)
    assert_same_results(branching(), model)
    assert op_types(model) == ["Neg", "Add", "If", "Mul", "SequenceConstruct", "SequenceAt"]
    assert [node.name for node in model.graph.node[:2]] == ["Neg", "Add"]
    assert not any(graph.initializer or graph.value_info for graph in walk.subgraphs(model.graph.node[2]))


def test_the_constants_of_a_loop_stay_unless_a_branch_in_it_has_them():
    text = """g (float[2] x, int64 n, bool c) => (float[2] y) {{ y = Loop(n, c, x) <
        body = b (int64 i, bool d, float[2] v) => (bool e, float[2] z) <float[2] k = {{1, 2}}> {{
        e = Identity(d)  {} }}> }}"""
    assert not branches.has_branch_constants(probing.model(text.format("z = Add(v, k)")).graph)
    inner = """z = If(d) <then_branch = t () => (float[2] p) { p = Neg(w) },
        else_branch = f () => (float[2] q) { q = Add(v, k) }>"""
    assert branches.has_branch_constants(probing.model(text.format(inner), w=(2,)).graph)


@pytest.mark.parametrize(("condition", "expected"), [(True, ["Add", "Mul", "Identity"]), (False, ["Neg", "Identity"])])
def test_the_taken_branch_is_inlined(condition, expected):
    model, feed = branching(), {"x": X, "c": np.array(condition)}
    branches.inline_branches(model.graph, {"c": condition})
    assert op_types(model) == expected and np.array_equal(run(model, feed), run(branching(), feed))


def test_a_branch_stays_when_its_condition_is_unknown_or_a_name_would_clash():
    model = branching()
    branches.inline_branches(model.graph, {"other": True})
    assert model == branching()
    model.graph.node.append(model.graph.node[0])
    model.graph.node[1].output[0] = "second"
    branches.inline_branches(model.graph, {"c": False})
    assert [node.op_type for node in model.graph.node] == ["Neg", "Identity", "If"]


def test_a_branch_may_give_its_output_under_the_outer_name():
    model = branching()
    branch = walk.attribute(model.graph.node[0], "else_branch")
    branch.node[0].output[0] = branch.output[0].name = "y"
    branches.inline_branches(model.graph, {"c": False})
    assert op_types(model) == ["Neg"]


def test_what_a_node_and_a_graph_read():
    model = branching()
    assert walk.reads(model.graph.node[0]) == ["c", "w", "x"]
    assert walk.reads(helper.make_node("Clip", ["a", "", "b"], ["y"])) == ["a", "b"]
    assert walk.observed_names(model.graph) == {"y", "w", "x"}
    assert walk.given_names(model.graph) == {"x", "c", "w"} == walk.defined_names(model.graph) - {"y"}


def test_a_custom_operator_may_hold_lists_of_graphs_and_tensors():
    model, held = branching(), numpy_helper.from_array(X, "held")
    inner = walk.subgraphs(model.graph.node[0])
    model.graph.node[0].CopyFrom(helper.make_node("Mine", [], ["y"], domain="example", bodies=inner, tables=[held]))
    model.graph.node.append(helper.make_node("Constant", [], ["z"], value=numpy_helper.from_array(X, "value")))
    assert [node.op_type for node in walk.nodes(model.graph)] == ["Mine", "Add", "Mul", "Neg", "Constant"]
    found = [(tensor.name, is_initializer) for tensor, is_initializer in walk.tensors(model)]
    assert found == [("w", True), ("k", True), ("k", True), ("held", False), ("value", False)]
    assert [tensor.name for tensor, _ in walk.tensors(model, nested_only=True)] == ["k", "k", "held", "value"]


def test_how_a_node_is_described():
    assert walk.describe(helper.make_node("LSTM", [], ["", "h"])) == "LSTM node that gives 'h'"
    assert walk.describe(helper.make_node("LSTM", [], [])) == "LSTM node that gives ''"
    assert walk.describe(helper.make_node("LSTM", [], ["h"], "cell")) == "LSTM node 'cell'"


def test_sweeps_take_what_is_ready_in_the_order_of_the_list():
    model = probing.model(
        "g (float x) => (float e) { d = Neg(c)  a = Neg(x)  c = Neg(b)  b = Neg(a)  e = Add(d, a)  f = Neg(b) }"
    )
    found = [[node.output[0] for node in sweep] for sweep in order.sweeps(model.graph.node)]
    assert found == [["a", "b", "f"], ["c"], ["d", "e"]]


def test_a_value_that_nothing_gives_is_named():
    model = branching()
    order.require_wired(model.graph)
    del model.graph.initializer[:]
    with refuses("^The Add node that gives 'n' reads 'w', which nothing in the model gives"):
        order.require_wired(model.graph)
    with refuses("^Nothing in the model gives its output 'y'"):
        order.require_wired(probing.model("g (float x) => (float y) { z = Neg(x) }").graph)


def sparse(values, indices, dims):
    return helper.make_sparse_tensor(
        numpy_helper.from_array(values, "s"), numpy_helper.from_array(np.int64(indices)), dims
    )


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["positions", "coordinates"])
def test_a_sparse_tensor_becomes_dense(indices):
    dense = constants.densify(sparse(np.int32([7, 8]), indices, [2, 3]))
    assert dense == numpy_helper.from_array(np.int32([[0, 7, 0], [0, 0, 8]]), "s")


def test_missing_strings_are_empty():
    assert constants.densify(sparse(np.array(["a"], object), [1], [2])).string_data == [b"", b"a"]


def test_sparse_initializers_and_constants_become_dense_in_every_scope():
    model, value = branching(), sparse(np.float32([7]), [1], [2])
    assert constants.densify_initializers(model.graph) is False
    branch = walk.subgraphs(model.graph.node[0])[0]
    branch.sparse_initializer.append(value)
    branch.value_info.add(name="s")
    branch.node.append(helper.make_node("Constant", [], ["t"], sparse_value=value))
    assert constants.densify_initializers(model.graph) is True
    constants.densify_constants(model.graph)
    assert not branch.sparse_initializer and [each.name for each in branch.value_info] == ["n"]
    assert branch.initializer[-1] == numpy_helper.from_array(np.float32([0, 7]), "s")
    assert walk.attribute(branch.node[-1], "value") == numpy_helper.from_array(np.float32([0, 7]), "t")


def test_random_values_are_not_constant():
    text = "g (float[2] x) => (float[2] y) { a = Neg(w)  r = RandomNormalLike(w)  b = Add(a, outer)  y = Add(a, x) }"
    graph = probing.model(text, w=(2,)).graph
    assert constants.constant_names(graph) == {"w", "a"}
    assert constants.constant_names(graph, ["outer"]) == {"w", "a", "outer", "b"}


def calling():
    return probing.model("""g (float[2] x) => (float[2] y) { t = local.Outer(x)  y = local.Outer(t) }
        <domain: "local", opset_import: ["": 17, "local": 1]> Outer (a) => (b) { n = Neg(a)  b = local.Inner(n) }
        <domain: "local", opset_import: ["": 16, "com.microsoft": 1]> Inner (a) => (b) { b = Gelu(a) }
        <domain: "local", opset_import: ["": 17]> Unused (a) => (b) { b = Abs(a) }""")


def test_functions_are_inlined_with_the_opsets_that_they_need():
    model = calling()
    model.functions[1].node[0].domain = "com.microsoft"
    remove_where(model.opset_import, lambda entry: entry.domain == "com.microsoft")
    assert [node.op_type for node in functions.called_nodes(model)] == ["Neg", "Gelu"]
    functions.inline_functions(model)
    assert op_types(model) == ["Neg", "Gelu"] * 2
    assert {entry.domain: entry.version for entry in model.opset_import} == {"": 17, "com.microsoft": 1}


def test_the_limits_count_what_inlining_would_give(monkeypatch):
    def assert_limit(model, name, most, message):
        with monkeypatch.context() as patch:
            patch.setattr(loading, name, most)
            loading.require_within_limits(model)
            patch.setattr(loading, name, most - 1)
            with refuses(message):
                loading.require_within_limits(model)

    model = calling()
    assert_limit(model, "MOST_INLINED_NODES", 8, "expand to 8 nodes; the limit is 7")
    assert_limit(model, "MOST_CALL_DEPTH", 2, "'Inner' calls itself, or is nested past the limit of 1 calls")
    choice = copy_of(branching().graph.node[0])
    choice.attribute[0].g.sparse_initializer.append(sparse(np.float32([7]), [1], [2, 5]))
    constant = helper.make_node("Constant", [], ["k"], sparse_value=sparse(np.int8([7]), [1], [3]))
    model.functions[1].node.extend([constant, choice])
    assert_limit(model, "MOST_INLINED_NODES", 18, "expand to 18 nodes")
    assert_limit(model, "MOST_SUBGRAPH_DEPTH", 1, "nested past the limit of 0 levels")
    assert_limit(model, "MOST_SPARSE_BYTES", 86, r"expand to 86 bytes; the limit is 85\. Store them as dense external")
    monkeypatch.setattr(loading, "MOST_INLINED_NODES", 1)
    loading.require_within_limits(branching())  # A model without functions may be as large as it is.


def test_an_attribute_is_set_once():
    node = helper.make_node("Gemm", [], [], alpha=2.0, beta=3.0)
    set_attribute(node, "alpha", 1.0)
    assert [(each.name, each.f) for each in node.attribute] == [("beta", 3.0), ("alpha", 1.0)]


def test_types_and_ranks():
    unranked, ranked = (helper.make_tensor_type_proto(TensorProto.FLOAT, dims) for dims in (None, [0, "N", None]))
    kinds = [onnx.TypeProto(), helper.make_tensor_type_proto(0, [1]), unranked, ranked]
    kinds.append(helper.make_sequence_type_proto(unranked))
    assert list(map(types.is_typed, kinds)) == [False, False, True, True, True]
    assert list(map(types.is_ranked, kinds)) == [False, False, False, True, True]
    assert types.dims_of(unranked) is None and types.dims_of(ranked) == [0, "N", None]


def test_which_ranges_can_become_a_scale():
    assert is_scalable(np.float32(-1e29), np.float32(1e5)) and is_scalable(np.float16(-5e4), np.float16(0))
    assert not is_scalable(np.float16(-6e4), np.float16(0)) and not is_scalable(np.float32(0), np.float32([1, 1e31]))
    assert not is_scalable(np.float32("nan"), np.float32(0))


def test_the_summary_counts_shapes_without_reading_weights():
    model = probing.model("g (float[300] x) => (float[300] y) { t = Add(x, w)  y = Neg(t) }", w=(300,))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="data")
    Path("data").unlink()
    assert snapshot.summarize(Path("m.onnx")) == "2 nodes, opset 17, shapes for 1 of 2 tensors"
