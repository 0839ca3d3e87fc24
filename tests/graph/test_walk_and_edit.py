"""Reading and editing nodes, subgraphs and functions."""

import numpy as np
from graph_support import branching
from onnx import helper, numpy_helper
from support import op_types

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import functions, walk
from ortquant_fixes.graph.edit import remove_where, replace_nodes, set_attribute


def test_nodes_are_replaced_in_a_graph_and_in_its_subgraphs():
    text = """g (bool c, float[2] x) => (float[2] y) { h = Neg(x)  y = If(c) <
        then_branch = a () => (float[2] u) { u = Neg(h) }, else_branch = b () => (float[2] v) { v = Abs(h) }> }"""
    graph = probing.model(text).graph
    replace_nodes(graph, lambda node: node.op_type == "Neg", lambda node: [helper.make_node("Size", [], []), node])
    assert [node.op_type for node in walk.nodes(graph)] == ["Size", "Neg", "If", "Size", "Neg", "Abs"]


X = np.float32([1, -2])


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


def test_an_attribute_is_set_once():
    node = helper.make_node("Gemm", [], [], alpha=2.0, beta=3.0)
    set_attribute(node, "alpha", 1.0)
    assert [(each.name, each.f) for each in node.attribute] == [("beta", 3.0), ("alpha", 1.0)]
