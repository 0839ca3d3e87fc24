"""Nodes are sorted topologically, and a graph that cannot be is refused."""

import onnx
from graph_support import branching
from hypothesis import given
from hypothesis import strategies as st
from support import refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import order
from ortquant_fixes.graph.edit import set_nodes


@given(st.permutations(range(4)))
def test_any_order_gets_sorted_with_what_subgraphs_read(permutation):
    text = """g (float[2] x, bool c) => (float[2] y) { a = Neg(x)  b = Abs(a)
        i = If(c) <then_branch = t () => (float[2] u)
        { u = Neg(b) }, else_branch = e () => (float[2] v) { v = Neg(x) }>  y = Add(i, a) }"""
    model = probing.model(text)
    set_nodes(model.graph, [model.graph.node[index] for index in permutation])
    assert order.sort_nodes(model.graph) == (permutation != [0, 1, 2, 3])
    onnx.checker.check_model(model)


def test_a_cycle_is_named():
    with refuses("cycle.*Neg"):
        order.sort_nodes(probing.model("g (float x) => (float y) { a = Neg(y)  y = Abs(a) }").graph)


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
