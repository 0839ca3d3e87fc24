"""The graph that MinMax calibration runs: upstream's layout, under free names and built in one pass."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES, release_is
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Kind, Patch

_GENERATED = re.compile(r"(.*)_Reduce(?:Min|Max)(?:_Reshape)?", re.DOTALL)


def _augment(_proceed: Any, calibrator: Any) -> None:
    model, graph = calibrator.model, calibrator.model.graph
    selected, infos = calibrator.select_tensors_to_calibrate(model)
    names = Names(Names.of_values(graph).taken | Names.of_nodes(graph).taken)

    def constant(values: NDArray[Any]) -> str:
        graph.initializer.append(numpy_helper.from_array(values, names.fresh("calibration_constant")))
        return str(graph.initializer[-1].name)

    @functools.cache
    def neutral(element_type: int, op_type: str) -> str:
        dtype = helper.tensor_dtype_to_np_dtype(element_type)
        return constant(np.array([np.inf if op_type == "ReduceMin" else -np.inf], dtype))

    def observer(tensor: str, op_type: str) -> list[NodeProto]:
        kind = infos[tensor].type.tensor_type
        # Upstream finds the tensor by cutting the name at its last underscore.
        result = names.fresh(f"{tensor}_{op_type}", separator="")
        kept = names.fresh(f"{result}_Reshape")
        graph.output.append(helper.make_tensor_value_info(result, kind.elem_type, [None]))
        reduce = helper.make_node(op_type, [tensor], [kept], result, keepdims=1)
        nodes = [reduce, helper.make_node("Reshape", [kept, flat], [result], kept)]
        if getattr(calibrator, "per_channel", False):
            axes = [0, *range(2, len(kind.shape.dim))]
            if (walk.default_opset(model) or 0) < 18:
                reduce.attribute.append(helper.make_attribute("axes", axes))
            else:
                reduce.input.append(constant(np.array(axes, np.int64)))
        elif release_is("<1.21") and not (kind.HasField("shape") and all(dim.dim_value for dim in kind.shape.dim)):
            # These releases cannot reduce an empty tensor, so it gets one element that changes nothing.
            row, reduce.input[0] = names.fresh(f"{result}_row"), names.fresh(f"{result}_padded")
            nodes[:0] = [
                helper.make_node("Reshape", [tensor, flat], [row]),
                helper.make_node("Concat", [row, neutral(kind.elem_type, op_type)], reduce.input, axis=0),
            ]
        return nodes

    def observers(tensor: str) -> list[NodeProto]:
        return [*observer(tensor, "ReduceMin"), *observer(tensor, "ReduceMax")]

    flat = constant(np.array([-1], np.int64))
    nodes = [new for value in graph.input if value.name in selected for new in observers(value.name)]
    for node in graph.node:
        nodes += [node, *(new for name in node.output if name in selected for new in observers(name))]
    set_nodes(graph, nodes)
    fit_ir_version(model)
    onnx.save(model, calibrator.augmented_model_path, save_as_external_data=calibrator.use_external_data_format)


def _augment_if_names_clash(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> Any:
    graph = calibrator.model.graph
    values = Names.of_values(graph).taken
    generated = (_GENERATED.fullmatch(name) for name in values | Names.of_nodes(graph).taken)
    if any(match and match[1] in values for match in generated):
        return _augment(proceed, calibrator)
    return proceed(calibrator, *args, **kwargs)


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { x_ReduceMin = MatMul(x, w)  y = Tanh(x_ReduceMin) }"
    with probing.saved(probing.model(text, w=(4, 4))) as (source, augmented):
        probing.upstream().create_calibrator(source, augmented_model_path=augmented)
    return False


FIX = Fix(
    name="calibration-graph",
    kind=Kind.CORRECTNESS,
    fault="The nodes that MinMax calibration adds clash with the model's names.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.MINMAX_AUGMENT, _augment, replaces=True),),
    relies_on=(seams.CALIBRATION,),
    fallback=(Patch(seams.MINMAX_AUGMENT, _augment_if_names_clash, replaces=True),),
)
