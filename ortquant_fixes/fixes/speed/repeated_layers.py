"""A node gets the types of an earlier one with the same operator, attributes and input types."""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto, ValueInfoProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import shape_loop
from ortquant_fixes.fixes.hosts.shape_view import View
from ortquant_fixes.fixes.speed.shape_lookups import question, repeat_answer
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Kind, Step

# No rule reads the values of these operators' inputs, unless it knows them all.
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
        n and n not in inference.sympy_data_ and n not in inference.initializers_ for n in node.input
    )


def _remembering(view: View, annotate: Callable[[NodeProto], bool]) -> Callable[[NodeProto], bool]:
    inference, infos = view.inference, view.inference.out_mp_.graph.value_info
    answers: dict[object, list[ValueInfoProto]] = {}

    def annotate_once(node: NodeProto) -> bool:
        if not _depends_on_types_alone(view, node):
            return annotate(node)
        if (key := question(inference, node)) in answers:
            repeat_answer(inference, node, answers[key])
            return True
        count, symbols = len(infos), len(inference.symbolic_dims_)
        goes_on = annotate(node)
        # A new symbol belongs to this node alone.
        is_general = len(inference.symbolic_dims_) == symbols and _depends_on_types_alone(view, node)
        if is_general and [value.name for value in infos[count:]] == node.output:
            answers[key] = [copy_of(value) for value in infos[count:]]
        return goes_on

    return annotate_once


def _probe() -> bool:
    text = "g (float[N, 4] x) => (float[N, 4] y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, w) }"
    source = probing.model(text, w=(4, 4))
    return probing.calls(lambda: probing.inferred(source), "_infer_MatMul") > 1


FIX = Fix(
    name="repeated-layers",
    kind=Kind.SPEED,
    fault="Shape inference works out each repetition of a layer anew.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(shape_loop.REUSE, _remembering),),
    relies_on=(seams.SHAPES,),
    needs=("shape-fallback",),
)
