"""Shortcuts in symbolic shape inference.

Upstream names each new symbol after its node's position, which it finds by scanning the graph. Here the positions are
looked up. It also calls onnx's inference on a small model for every node. Here that is done once per kind of node.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import NodeProto, ValueInfoProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import shape_loop
from ortquant_fixes.fixes.hosts.shape_merging import ALWAYS_MERGED
from ortquant_fixes.fixes.hosts.shape_view import View, method
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Kind, Patch, Step


def _new_symbol(_proceed: Any, inference: Any, node: NodeProto, out_idx: int = 0, dim: int = 0) -> Any:
    model, positions = vars(inference).get("_ortquant_positions", (None, {}))
    if model is not inference.out_mp_:
        positions = {tuple(each.output): index for index, each in enumerate(inference.out_mp_.graph.node)}
        inference._ortquant_positions = inference.out_mp_, positions
    prefix = f"{node.op_type}{inference.prefix_}_{positions[tuple(node.output)]}_o{out_idx}_"
    return inference._new_symbolic_dim(prefix, dim)


def node_signature(inference: Any, node: NodeProto) -> object:
    """Return a key that is equal for nodes with the same operator, attributes and input types."""
    known = inference.known_vi_
    return (
        (node.domain, node.op_type, node.overload, *map(bool, node.output[:])),
        *[attribute.SerializeToString() for attribute in node.attribute[:]],
        *[name and known[name].type.SerializeToString() for name in node.input[:]],
    )


def copy_output_types(inference: Any, node: NodeProto, outputs: list[ValueInfoProto]) -> None:
    """Give a node's outputs the types of an earlier node's `outputs`."""
    for name, earlier in zip(filter(None, node.output[:]), outputs, strict=True):
        value = inference.known_vi_[name] = inference.out_mp_.graph.value_info.add()
        value.CopyFrom(earlier)
        value.name = name


def _infer_once(proceed: Any, inference: Any, node: NodeProto) -> None:
    """Networks repeat their layers, and onnx's answer depends only on the operator and its inputs' types."""
    known = inference.known_vi_
    # The exceptions: onnx also gets the values of Unsqueeze's inputs, and a second pass merges sizes with the first's.
    merges = node.op_type in ALWAYS_MERGED and node.output[0] in known
    if merges or node.op_type in ("Unsqueeze", "Constant") or walk.subgraphs(node):
        proceed(inference, node)
        return
    key = node_signature(inference, node)
    answers = vars(inference).setdefault("_ortquant_answers", {})
    if key in answers:
        copy_output_types(inference, node, answers[key])
    else:
        proceed(inference, node)
        answers[key] = [copy_of(known[name]) for name in node.output if name]


def _probe() -> bool:
    source = probing.model("g (float[N] x) => (int64[1, M] y) { y = NonZero(x) }")
    return probing.calls(lambda: probing.inferred(source), "index") > 0


SHAPE_LOOKUPS = Fix(
    name="shape-lookups",
    kind=Kind.SPEED,
    fault="Each new symbol costs a scan of the whole graph, and each node a call into onnx.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Patch(method("_new_symbolic_dim_from_output", "node out_idx dim"), _new_symbol, replaces=True),
        Patch(method("_onnx_infer_single_node"), _infer_once, replaces=True),
    ),
    relies_on=(seams.SHAPES,),
)


# repeated-layers: Infer the output shapes of a repeated layer once. A node with the same operator, attributes and input
# types as an earlier one gets a copy of that one's output types. `shape-lookups` does this for onnx's part of the
# inference alone. This fix also skips onnxruntime's symbolic rule.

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


def _probe_repeated_layers() -> bool:
    text = "g (float[N, 4] x) => (float[N, 4] y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, w) }"
    source = probing.model(text, w=(4, 4))
    return probing.calls(lambda: probing.inferred(source), "_infer_MatMul") > 1


REPEATED_LAYERS = Fix(
    name="repeated-layers",
    kind=Kind.SPEED,
    fault="Shape inference works out each repetition of a layer anew.",
    releases=">=1.16",
    probe=_probe_repeated_layers,
    cure=(Step(shape_loop.REUSE, _remembering),),
    relies_on=(seams.SHAPES,),
    needs=("shape-fallback",),
)
