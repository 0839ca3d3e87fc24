"""Read constants in any of their forms: Constant nodes with any attribute, and sparse tensors."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, remove_named
from ortquant_fixes.graph.weights import is_external

_ELEMENT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def densify(sparse: SparseTensorProto) -> TensorProto:
    if is_external(sparse.values) or is_external(sparse.indices):  # onnx would look in the working directory.
        raise OrtQuantError(f"The external data of the sparse tensor {sparse.values.name!r} is not loaded.")
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    if indices.ndim == 2:  # Coordinates, as opposed to positions in the flattened tensor.
        dense[tuple(indices.T)] = values
    else:
        dense.flat[indices] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def constant_tensor(node: NodeProto) -> TensorProto:
    """Return a Constant node's value as a new tensor, which is named after the node's output."""
    (attribute,) = node.attribute
    if attribute.name == "value":
        tensor = copy_of(attribute.t)
    elif attribute.name == "sparse_value":
        tensor = densify(attribute.sparse_tensor)
    else:
        element_type = _ELEMENT_TYPES[attribute.name.removeprefix("value_").removesuffix("s")]
        tensor = numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), element_type))
    tensor.name = node.output[0]
    return tensor


def densify_initializers(graph: GraphProto) -> bool:
    changed = False
    for scope in walk.graphs(graph):
        if scope.sparse_initializer:
            remove_named(scope.value_info, {sparse.values.name for sparse in scope.sparse_initializer})
            scope.initializer.extend(map(densify, scope.sparse_initializer))
            scope.ClearField("sparse_initializer")
            changed = True
    return changed


def densify_constants(graph: GraphProto) -> None:
    for node in walk.nodes(graph):
        if walk.is_op(node, "Constant") and node.attribute[0].name == "sparse_value":
            node.attribute[0].CopyFrom(helper.make_attribute("value", constant_tensor(node)))


def constant_names(graph: GraphProto, outer: Iterable[str] = ()) -> set[str]:
    """Return the tensors of a sorted graph that depend on none of its inputs, together with those in `outer`."""
    found = {*outer, *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if not node.op_type.startswith("Random") and found.issuperset(walk.reads(node)):
            found.update(node.output)
    return found
