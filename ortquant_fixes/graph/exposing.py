"""Turn inner tensors into outputs of the main graph, so that a session returns them. All functions edit in place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import GraphProto, ModelProto, TensorProto, helper

from ortquant_fixes.graph.dataflow import Dataflow, Scope
from ortquant_fixes.graph.names import Names, rename_values


def expose(graph: GraphProto, wanted: Iterable[str]) -> None:
    """Make tensors of the graph its outputs, unless they are already."""
    present = {value.name for value in graph.output}
    for name in dict.fromkeys(wanted):
        if name not in present:
            graph.output.add(name=name)


def expose_in_sequences(graph: GraphProto, wanted: Mapping[str, int]) -> dict[str, list[str]]:
    """Add one sequence output per element type in `wanted`. Return the tensors that each holds. Needs opset 11."""
    names, sequences = Names.of_values(graph), {}
    for element_type in sorted(set(wanted.values())):
        sequence = names.fresh("exposed_values")
        sequences[sequence] = [name for name, its_type in wanted.items() if its_type == element_type]
        graph.node.append(helper.make_node("SequenceConstruct", sequences[sequence], [sequence]))
    expose(graph, sequences)
    return sequences


def lift(scope: Scope, name: str, element_type: int, names: Names) -> str:
    """Pass a tensor out through the If nodes around `scope`, and return its name in the main graph.

    That tensor is empty in a run that does not take the branch.
    """
    while scope.owner:
        for branch in scope.owner.branches:
            result = names.fresh("exposed")
            if branch is scope:
                branch.graph.node.append(helper.make_node("Identity", [name], [result]))
            else:
                nothing = helper.make_tensor("", element_type, [0], [])
                branch.graph.node.append(helper.make_node("Constant", [], [result], value=nothing))
            branch.graph.output.append(helper.make_tensor_value_info(result, element_type, None))
        name = names.fresh("exposed")
        scope.owner.proto.output.append(name)
        scope = scope.owner.scope
    return name


def expose_branch_values(model: ModelProto, wanted: Mapping[str, int]) -> None:
    """Copy the values of tensors in If branches into vectors in the main graph, which take over their names.

    `wanted` gives each tensor's element type. All names must be unique.
    """
    graph, names, vectors = model.graph, Names.of_values(model.graph), dict[str, str]()
    flat_shape = names.fresh("flat_shape")
    for scope in Dataflow(model).scopes[1:]:
        for name in (value.name for node in scope.nodes for value in node.outputs if value.name in wanted):
            flat = names.fresh(f"{name}_values")
            scope.graph.node.append(helper.make_node("Reshape", [name, flat_shape], [flat]))
            vectors[name] = lift(scope, flat, wanted[name], names)
    swapped = vectors | {vector: name for name, vector in vectors.items()}
    rename_values(graph, lambda name: swapped.get(name, name))
    graph.value_info.extend(helper.make_tensor_value_info(name, wanted[name], [None]) for name in vectors)
    minus_one = helper.make_tensor("", TensorProto.INT64, [1], [-1])
    graph.node.insert(0, helper.make_node("Constant", [], [flat_shape], value=minus_one))
