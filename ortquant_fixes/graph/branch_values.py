"""Make the values that If branches compute visible in the main graph, so that they can be measured."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import GraphProto, TensorProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Names, rename_values


def expose_branch_values(graph: GraphProto, wanted: Mapping[str, int]) -> None:
    """Give each wanted tensor, which comes with its element type, a vector of the same name in the main graph.

    The vector holds the tensor's values, and is empty when its branch does not run. All names must be unique.
    """
    names, exposed = Names.of_values(graph), dict[str, str]()
    flat = names.fresh("flat_shape")

    def add_outputs(scope: GraphProto) -> list[str]:
        """Return the wanted tensors of the branches in this scope, which are now outputs of their If nodes."""
        found = []
        for node in (node for node in scope.node if walk.is_op(node, "If")):
            for branch in (branches := walk.subgraphs(node)):
                own = [name for inner in branch.node for name in inner.output if name in wanted]
                for name in (*own, *add_outputs(branch)):
                    source = exposed.get(name, name)
                    for each in branches:
                        result = names.fresh(f"{name}_values")
                        each.output.append(helper.make_tensor_value_info(result, wanted[name], [None]))
                        if each is branch:
                            each.node.append(helper.make_node("Reshape", [source, flat], [result]))
                        else:
                            nothing = helper.make_tensor("", wanted[name], [0], [])
                            each.node.append(helper.make_node("Constant", [], [result], value=nothing))
                    exposed[name] = names.fresh(f"{name}_exposed")
                    node.output.append(exposed[name])
                    found.append(name)
        return found

    add_outputs(graph)
    swapped = exposed | {vector: name for name, vector in exposed.items()}
    rename_values(graph, lambda name: swapped.get(name, name))
    graph.value_info.extend(helper.make_tensor_value_info(name, wanted[name], [None]) for name in exposed)
    graph.node.insert(
        0, helper.make_node("Constant", [], [flat], value=helper.make_tensor("", TensorProto.INT64, [1], [-1]))
    )
