import io

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from support import dense, refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import order, verify, walk, weights
from ortquant_fixes.graph.dataflow import Dataflow
from ortquant_fixes.graph.edit import replace_nodes, set_nodes
from ortquant_fixes.graph.layers import weight_at
from ortquant_fixes.graph.names import Names
from ortquant_fixes.storage import loading
from ortquant_fixes.storage.saving import InlineModel


@given(st.lists(st.sampled_from(["a", "a_1", "a_2", "b"])), st.lists(st.sampled_from(["a", "a_1", "c"])))
def test_fresh_names_are_new_and_the_wanted_one_when_free(taken, wanted):
    names, seen = Names(taken), set(taken)
    for name in wanted:
        fresh = names.fresh(name)
        assert fresh not in seen and (fresh == name or name in seen)
        seen.add(fresh)


@given(st.permutations(range(4)))
def test_any_order_gets_sorted_with_what_subgraphs_read(permutation):
    text = """g (float[2] x, bool c) => (float[2] y) { a = Neg(x)  b = Abs(a)
        i = If(c) <then_branch = t () => (float[2] u)
        { u = Neg(b) }, else_branch = e () => (float[2] v) { v = Neg(x) }>  y = Add(i, a) }"""
    model = probing.model(text)
    set_nodes(model.graph, [model.graph.node[index] for index in permutation])
    assert order.sort_nodes(model.graph) == (permutation != [0, 1, 2, 3])
    onnx.checker.check_model(model)


def test_nodes_are_replaced_in_a_graph_and_in_its_subgraphs():
    text = """g (bool c, float[2] x) => (float[2] y) { h = Neg(x)  y = If(c) <
        then_branch = a () => (float[2] u) { u = Neg(h) }, else_branch = b () => (float[2] v) { v = Abs(h) }> }"""
    graph = probing.model(text).graph
    replace_nodes(graph, lambda node: node.op_type == "Neg", lambda node: [helper.make_node("Size", [], []), node])
    assert [node.op_type for node in walk.nodes(graph)] == ["Size", "Neg", "If", "Size", "Neg", "Abs"]


def test_a_constant_is_found_behind_a_chain_of_any_length():
    chain = " ".join(f"w{i + 1} = Identity(w{i})" for i in range(2000))
    turns = "a = Transpose<perm = [1, 0, 2]>(w2000)  b = Transpose(a)"
    model = probing.model(f"g (float[1] x) => (float[1] y) {{ {chain} {turns}  y = Add(x, b) }}", w0=(2, 3, 4))
    assert weight_at(Dataflow(model).main.nodes[-1], 1).shape == (4, 2, 3)


def test_a_cycle_is_named():
    with refuses("cycle.*Neg"):
        order.sort_nodes(probing.model("g (float x) => (float y) { a = Neg(y)  y = Abs(a) }").graph)


@given(st.lists(st.tuples(st.integers(0, 9000), st.booleans()), max_size=4), st.booleans())
def test_a_streamed_model_has_protobufs_bytes(tensors, set_aside):
    model = dense()
    for index, (size, explicit) in enumerate(tensors):
        model.graph.initializer.append(numpy_helper.from_array(np.arange(size, dtype=np.float16), f"t{index}"))
        model.graph.initializer[-1].doc_string = "after the data"
        weights.set_explicit_location(model.graph.initializer[-1], explicit)
    with weights.scratch() as store:
        InlineModel(store.set_aside(model) if set_aside else model, store).write(file := io.BytesIO())
    assert file.getvalue() == model.SerializeToString()


def calling(bodies):
    functions = (
        f'<domain: "local", opset_import: ["": 17, "local": 1]> F{i} (a) => (b) {{ {body} }}'
        for i, body in enumerate(bodies)
    )
    return probing.model("g (float[1] x) => (float[1] y) { y = local.F0(x) } " + " ".join(functions))


def test_functions_past_the_limits_are_refused():
    doubling = [f"t = local.F{i + 1}(a)  b = local.F{i + 1}(t)" for i in range(40)]
    with refuses("expand to .* nodes; the limit"):
        probing.preprocessed(calling([*doubling, "b = Neg(a)"]))
    with refuses("calls itself"):
        probing.preprocessed(calling(["b = local.F0(a)"]))
    loading.require_within_limits(calling([*doubling[:5], "b = Neg(a)"]))


def test_a_huge_sparse_constant_is_refused():
    model, one = dense(), numpy_helper.from_array(np.float32([1]), "sparse")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(one, numpy_helper.from_array(np.int64([0])), [2**40])
    )
    with refuses("sparse constants expand"):
        probing.preprocessed(model)


def test_deep_nesting_is_refused():
    model = dense()
    graph = model.graph
    for _ in range(loading.MOST_SUBGRAPH_DEPTH + 1):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    with refuses("nested past the limit"):
        loading.require_within_limits(model)


def many_branches(count, last):
    branch = """t{1} = If(c) <then_branch = a () => (float[2] u{0}) {{ u{0} = Add(t{0}, w) }},
        else_branch = b () => (float[2] v{0}) {{ v{0} = Neg(t0) }}>"""
    body = " ".join(branch.format(index, index + 1) for index in range(count))
    text = f"g (float[2] t0, bool c, int64[2] i) => (float[2] y) {{ {body}  {last.format(count)} }}"
    return probing.model(text, w=(2,), wide=(3,))


@pytest.mark.parametrize("count", [3, 256, 300])
@pytest.mark.parametrize(
    ("last", "fault"),
    [
        ("y = Add(t{}, t1)", None),
        ("y = Add(t{}, i)", "int64"),
        ("y = Add(t{}, wide)", "Incompatible dimensions"),
        ("y = Concat<axis = 0>(t{}, t1)", "differ in dimension"),
        ("g = com.microsoft.Gelu(t{})  y = Neg(g)", None),
    ],
)
def test_types_are_checked_alike_among_few_and_many_subgraphs(count, last, fault):
    found = verify.type_fault(many_branches(count, last))
    assert fault in found if fault else found is None
