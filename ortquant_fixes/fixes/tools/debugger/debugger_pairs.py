"""The augmented model gives the tensors on both sides of a Q/DQ pair, which the table of activations needs.

Upstream saves only one side when it is told to save some operator types, and none that onnx cannot infer a type for,
as after the Q/DQ nodes of com.microsoft.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.opening import is_path
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.debugger import calls
from ortquant_fixes.graph import dataflow
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_SAVED = "_ReshapedSavedOutput"


def _missing(graph: GraphProto, op_types: Any) -> dict[str, int]:
    """With the type of each, which is that of its scale."""
    makers, outputs = dataflow.producers(graph.node), {value.name for value in graph.output}
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes = (node for node in graph.node if not op_types or node.op_type in op_types)
    wanted, found = {name for node in nodes for name in (*node.input[:], *node.output[:])}, {}
    for node in graph.node:
        maker = makers.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if maker is None or maker.op_type != "QuantizeLinear" or maker.input[0] in stored:
            continue
        sides = maker.input[0], node.output[0]
        if stored.get(node.input[1]) in FLOAT_TYPES and not wanted.isdisjoint(sides):
            found.update({name: stored[node.input[1]] for name in sides if name + _SAVED not in outputs})
    return found


def _augment(proceed: Any, *args: Any, **kwargs: Any) -> None:
    arguments = bind(proceed, *args, **kwargs).arguments
    proceed(*args, **kwargs)
    if not is_path(path := arguments["output_model_path"]):
        return
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    if missing := _missing(graph, arguments["op_types_for_saving"]):
        flat = Names.of_values(graph).fresh("flat_shape")
        graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), flat))
        for name, kind in missing.items():
            graph.node.append(helper.make_node("Reshape", [name, flat], [name + _SAVED], name + _SAVED))
            graph.output.append(helper.make_tensor_value_info(name + _SAVED, kind, [None]))
        onnx.save(model, path)
        log_change(FIX, (f"tensor {name!r}" for name in missing))


def _probe() -> bool:
    source = calls.one_layer()
    found = calls.activations(probing.static(source), probing.samples(source), op_types_for_saving=["MatMul"])
    return not calls.tool().create_activation_matching(found)


_TARGET = seams.late(seams.DEBUGGER, "modify_model_output_intermediate_tensors", "input_model_path output_model_path")
FIX = Fix(
    name="debugger-pairs",
    kind=Kind.CORRECTNESS,
    fault="The table of activations is empty with `op_types_for_saving`, or with the Q/DQ nodes of com.microsoft.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(_TARGET, _augment),),
)
