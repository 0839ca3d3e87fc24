"""Infer the output shapes of a repeated layer once.

A node with the same operator, attributes and input types as an earlier one gets a copy of that one's output types.
`shape-lookups` does this for onnx's part of the inference alone. This fix also skips onnxruntime's symbolic rule.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto, ValueInfoProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import shape_loop
from ortquant_fixes.fixes.hosts.shape_view import View
from ortquant_fixes.fixes.speed.shape_lookups import copy_output_types, node_signature
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Kind, Step

# The shape rules of these operators use only their inputs' types, unless the values of all inputs are known.
_LAYERS = {
    *("Conv", "MatMul", "Gemm", "MaxPool", "AveragePool", "BatchNormalization", "LayerNormalization", "Softmax"),
    *("Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Erf", "Clip", "Transpose"),
}


def _depends_on_types_alone(view: View, node: NodeProto) -> bool:
    inference = view.inference
    if view.shared.repaired or inference.auto_merge_ or inference.suggested_merge_:
        return False
    is_layer = (
        node.op_type in _LAYERS
        and node.domain in walk.DEFAULT_DOMAINS
        and not shape_loop.has_foreign_rule(inference, node)
    )
    return is_layer and any(
        name and name not in inference.sympy_data_ and name not in inference.initializers_ for name in node.input
    )


def _remembering(view: View, annotate: Callable[[NodeProto], bool]) -> Callable[[NodeProto], bool]:
    """Wrap `annotate`, which infers one node's output types and returns whether inference can go on."""
    inference, infos = view.inference, view.inference.out_mp_.graph.value_info
    known_outputs: dict[object, list[ValueInfoProto]] = {}

    def annotate_once(node: NodeProto) -> bool:
        if not _depends_on_types_alone(view, node):
            return annotate(node)
        key = node_signature(inference, node)
        if key in known_outputs:
            copy_output_types(inference, node, known_outputs[key])
            return True
        infos_before, symbols_before = len(infos), len(inference.symbolic_dims_)
        can_go_on = annotate(node)
        # If the rule made a new symbol for a size, the next node of this kind needs another.
        is_reusable = len(inference.symbolic_dims_) == symbols_before and _depends_on_types_alone(view, node)
        if is_reusable and [value.name for value in infos[infos_before:]] == node.output:
            known_outputs[key] = [copy_of(value) for value in infos[infos_before:]]
        return can_go_on

    return annotate_once


def _probe() -> bool:
    text = "g (float[N, 4] x) => (float[N, 4] y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, w) }"
    source = probing.model(text, w=(4, 4))
    return probing.calls(lambda: probing.inferred(source), "_infer_MatMul") > 1


REPEATED_LAYERS = Fix(
    name="repeated-layers",
    kind=Kind.SPEED,
    fault="Shape inference works out each repetition of a layer anew.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(shape_loop.REUSE, _remembering),),
    relies_on=(seams.SHAPES,),
    needs=("shape-fallback",),
)
