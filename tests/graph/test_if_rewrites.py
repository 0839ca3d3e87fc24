"""Constants move out of If branches, and a branch that is always taken is inlined."""

import numpy as np
import onnx
import pytest
from graph_support import branching
from support import op_types, run

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import branches, walk

X = np.float32([1, -2])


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
