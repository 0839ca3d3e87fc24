"""Forms of a graph that onnxruntime runs, but that its quantizer does not expect."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.quantizer.planning import FINISH
from ortquant_fixes.fixes.quantizer.preparation import PREPARE, Mode, Request
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import densify_initializers
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import separate_node_names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Patch, Step

_ANY_OPSET = 13


def _normalize(model: ModelProto, request: Request) -> bool:
    if walk.default_opset(model) is None:
        model.opset_import.append(helper.make_opsetid("", _ANY_OPSET))
    for name, new_names in separate_node_names(model.graph).items():
        request.alias(name, new_names)
    if request.mode in (Mode.OPERATORS, Mode.DYNAMIC):
        for node in request.wanted_nodes(model):
            if node.op_type in ("Conv", "Gemm") and node.input[2:] == [""]:  # Upstream only counts the inputs.
                del node.input[2]
    return sort_nodes(model.graph) | densify_initializers(model.graph)


def _hide_passed_inputs(proceed: Any, quantizer: Any) -> Any:
    """Upstream would give an input that is also an output a second definition."""
    graph = quantizer.model.graph()
    inputs = quantizer.model.get_non_initializer_inputs()
    hidden = [(index, copy_of(value)) for index, value in enumerate(graph.output) if value.name in inputs]
    for index, _ in reversed(hidden):
        del graph.output[index]
    try:
        return proceed(quantizer)
    finally:
        for index, value in hidden:
            graph.output.insert(index, value)


def _drop_unprovided(proceed: Any, quantizer: Any) -> None:
    """Upstream loops forever over a tensor that is to share the scale of one that never gets a scale."""
    provided = set(quantizer.quantized_value_map)
    for name, info in list(quantizer.tensors_to_quantize.items()):
        if info.quant_para_provider and info.quant_para_provider.input_name in provided:
            provided.add(name)
        else:
            del quantizer.tensors_to_quantize[name]
    proceed(quantizer)


def _probe() -> bool:
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { y = MatMul(x, w) }"
    source = probing.model(text, opset=11, ir_version=3, w=(4, 4))
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="graph-form",
    fault="IR 3, unsorted nodes, repeated node names, an empty bias name or an input that is also an output break it.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PREPARE, _normalize), Step(FINISH, lambda plan: fit_ir_version(plan.model))),
    patches=(
        Patch(seams.qdq("quantize_model"), _hide_passed_inputs),
        Patch(seams.qdq("_quantize_sharing_param_tensors"), _drop_unprovided),
    ),
)
