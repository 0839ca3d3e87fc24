"""Constants are found in any form, and sparse ones are made dense."""

import numpy as np
import pytest
from graph_support import branching, sparse
from onnx import helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import constants, walk
from ortquant_fixes.graph.dataflow import Dataflow
from ortquant_fixes.graph.layers import weight_at


def test_a_constant_is_found_behind_a_chain_of_any_length():
    chain = " ".join(f"w{i + 1} = Identity(w{i})" for i in range(2000))
    turns = "a = Transpose<perm = [1, 0, 2]>(w2000)  b = Transpose(a)"
    model = probing.model(f"g (float[1] x) => (float[1] y) {{ {chain} {turns}  y = Add(x, b) }}", w0=(2, 3, 4))
    assert weight_at(Dataflow(model).main.nodes[-1], 1).shape == (4, 2, 3)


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
