"""Build the augmented graph of MinMax calibration, with names that cannot clash with the model's.

As in upstream, each calibrated tensor `x` gets a ReduceMin and a ReduceMax node, whose flattened results are the new
outputs `x_ReduceMin` and `x_ReduceMax`. Upstream uses those names even if the model has them already, and searches the
whole graph for the place of each node. Here the names are made unique, and the nodes are placed in one pass.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.runtime.release import release_is

# The names that upstream generates. The group is the name of the calibrated tensor.
_GENERATED = re.compile(r"(.*)_Reduce(?:Min|Max)(?:_Reshape)?", re.DOTALL)


def _augment(_proceed: Any, calibrator: Any) -> None:
    model, graph = calibrator.model, calibrator.model.graph
    selected, infos = calibrator.select_tensors_to_calibrate(model)
    names = Names(Names.of_values(graph).taken | Names.of_nodes(graph).taken)

    def add_constant(values: NDArray[Any]) -> str:
        graph.initializer.append(numpy_helper.from_array(values, names.fresh("calibration_constant")))
        return str(graph.initializer[-1].name)

    @functools.cache
    def neutral_element(element_type: int, op_type: str) -> str:
        """A constant that does not change the result of that reduction."""
        dtype = helper.tensor_dtype_to_np_dtype(element_type)
        return add_constant(np.array([np.inf if op_type == "ReduceMin" else -np.inf], dtype))

    def reduction(tensor: str, op_type: str) -> list[NodeProto]:
        """Add an output for the tensor's minimum or maximum, and return the nodes that compute it."""
        kind = infos[tensor].type.tensor_type
        # Upstream finds the tensor by cutting the name at its last underscore.
        result = names.fresh(f"{tensor}_{op_type}", separator="")
        reduced = names.fresh(f"{result}_Reshape")
        graph.output.append(helper.make_tensor_value_info(result, kind.elem_type, [None]))
        reduce = helper.make_node(op_type, [tensor], [reduced], result, keepdims=1)
        nodes = [reduce, helper.make_node("Reshape", [reduced, flat_shape], [result], reduced)]
        if getattr(calibrator, "per_channel", False):
            axes = [0, *range(2, len(kind.shape.dim))]
            if (walk.default_opset(model) or 0) < 18:
                reduce.attribute.append(helper.make_attribute("axes", axes))
            else:
                reduce.input.append(add_constant(np.array(axes, np.int64)))
        elif release_is("<1.21") and not (kind.HasField("shape") and all(dim.dim_value for dim in kind.shape.dim)):
            # These releases cannot reduce an empty tensor, so it gets one element that changes nothing.
            row, padded = names.fresh("calibration_row"), names.fresh("calibration_padded")
            reduce.input[0] = padded
            nodes[:0] = [
                helper.make_node("Reshape", [tensor, flat_shape], [row]),
                helper.make_node("Concat", [row, neutral_element(kind.elem_type, op_type)], [padded], axis=0),
            ]
        return nodes

    def reductions(tensors: Iterable[str]) -> list[NodeProto]:
        calibrated = [name for name in tensors if name in selected]
        return [node for name in calibrated for node in (*reduction(name, "ReduceMin"), *reduction(name, "ReduceMax"))]

    flat_shape = add_constant(np.array([-1], np.int64))
    nodes = reductions(value.name for value in graph.input)
    for node in graph.node:
        nodes += [node, *reductions(node.output)]
    set_nodes(graph, nodes)
    fit_ir_version(model)
    onnx.save(model, calibrator.augmented_model_path, save_as_external_data=calibrator.use_external_data_format)


def _augment_if_names_clash(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> Any:
    """The fallback, for when other code takes part in calibration: upstream builds the graph wherever it can."""
    graph = calibrator.model.graph
    values = Names.of_values(graph).taken
    generated = (_GENERATED.fullmatch(name) for name in values | Names.of_nodes(graph).taken)
    if any(match and match[1] in values for match in generated):
        return _augment(proceed, calibrator)
    return proceed(calibrator, *args, **kwargs)


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { x_ReduceMin = MatMul(x, w)  y = Tanh(x_ReduceMin) }"
    with probing.saved(probing.model(text, w=(4, 4))) as (source, augmented):
        seams.upstream().create_calibrator(source, augmented_model_path=augmented)
    return False


CALIBRATION_GRAPH = Fix(
    name="calibration-graph",
    fault="The nodes that MinMax calibration adds clash with the model's names.",
    probe=_probe,
    cure=(Patch(seams.MINMAX_AUGMENT, _augment, replaces=True),),
    relies_on=(seams.CALIBRATION,),
    fallback=(Patch(seams.MINMAX_AUGMENT, _augment_if_names_clash, replaces=True),),
)
