"""Check a model with onnx's checker, without its weights."""

from __future__ import annotations

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_key, local_functions
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.graph.weights import is_external, outline, point_at

_WINDOW, _FEW_SUBGRAPHS = 256, 64


def stubbed(model: ModelProto) -> ModelProto:
    """Return a copy without the large weights, which the checker accepts. It skips data files named `#`."""
    light = outline(model, location="#")
    for tensor, _ in walk.tensors(light, nested_only=True):
        if is_external(tensor):
            point_at(tensor, "#", 0, 0)
    return light


def sorted_stub(model: ModelProto) -> ModelProto:
    sort_nodes((light := stubbed(model)).graph)
    return light


def structure_fault(light: ModelProto) -> str | None:
    """Return onnx's complaint about a model from `stubbed`, or None if the checker accepts it."""
    try:
        onnx.checker.check_model(light)
    except onnx.checker.ValidationError as error:
        return one_line(error)
    defined = walk.defined_names(light.graph)  # The checker of onnx 1.16 does not look at the outputs.
    return next((f"No node writes the output {v.name!r}." for v in light.graph.output if v.name not in defined), None)


def _infer_strictly(light: ModelProto) -> ModelProto:
    return onnx.shape_inference.infer_shapes(light, check_type=True, strict_mode=True)


def _infer_in_windows(light: ModelProto) -> None:
    """Run strict shape inference on a few nodes at a time. On a whole graph with many subgraphs it is quadratic."""
    graph, kinds = light.graph, walk.value_infos(light.graph)
    initializers, functions = {tensor.name: tensor for tensor in graph.initializer}, local_functions(light)
    for start in range(0, len(graph.node), _WINDOW):
        nodes = graph.node[start : start + _WINDOW]
        made = dict.fromkeys(name for node in nodes for name in node.output)
        read = dict.fromkeys(name for node in nodes for name in walk.reads(node) if name not in made)
        window = ModelProto(ir_version=max(light.ir_version, 4), opset_import=light.opset_import)
        window.functions.extend(light.functions)
        window.graph.node.extend(nodes)
        window.graph.initializer.extend(initializers[name] for name in read if name in initializers)
        window.graph.input.extend(kinds[name] for name in read if name in kinds)
        window.graph.value_info.extend(kinds[name] for name in made if name in kinds)
        kinds.update({value.name: value for value in _infer_strictly(window).graph.value_info})
        if not all(onnx.defs.has(n.op_type, n.domain) or called_key(n) in functions for n in nodes):
            return  # After an operator that it does not know, onnx reports nothing more.


def type_fault(light: ModelProto) -> str | None:
    """Return the error that strict type and shape inference finds in a model from `stubbed`, or None."""
    graph = light.graph
    is_branchy = len(graph.node) > _WINDOW and sum(map(bool, map(walk.subgraphs, graph.node))) > _FEW_SUBGRAPHS
    try:
        (_infer_in_windows if is_branchy and not graph.sparse_initializer else _infer_strictly)(light)
    except (onnx.shape_inference.InferenceError, ValueError) as error:
        return one_line(error)
    return None


def new_fault(before: ModelProto, after: ModelProto) -> str | None:
    """Return a fault of `after`, unless `before` fails the same check. `after` must come from `stubbed`."""
    for check in (structure_fault, type_fault):
        if (fault := check(after)) and not check(stubbed(before)):
            return fault
    return None
