"""A model that would expand hugely, or that nests too deeply, is refused."""

import numpy as np
import onnx
from graph_support import branching, sparse
from onnx import helper, numpy_helper
from support import dense, refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.storage import loading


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


def nested_functions():
    return probing.model("""g (float[2] x) => (float[2] y) { t = local.Outer(x)  y = local.Outer(t) }
        <domain: "local", opset_import: ["": 17, "local": 1]> Outer (a) => (b) { n = Neg(a)  b = local.Inner(n) }
        <domain: "local", opset_import: ["": 16, "com.microsoft": 1]> Inner (a) => (b) { b = Gelu(a) }
        <domain: "local", opset_import: ["": 17]> Unused (a) => (b) { b = Abs(a) }""")


def test_the_limits_count_what_inlining_would_give(monkeypatch):
    def assert_limit(model, name, most, message):
        with monkeypatch.context() as patch:
            patch.setattr(loading, name, most)
            loading.require_within_limits(model)
            patch.setattr(loading, name, most - 1)
            with refuses(message):
                loading.require_within_limits(model)

    model = nested_functions()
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
