"""Two shortcuts in symbolic shape inference.

Upstream names each new symbol after its node's position, which it finds by scanning the graph. Here the positions are
looked up. It also calls onnx's inference on a small model for every node. Here that is done once per kind of node.
"""

from __future__ import annotations

from typing import Any

from onnx import NodeProto, ValueInfoProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.shape_merging import ALWAYS_MERGED
from ortquant_fixes.fixes.hosts.shape_view import method
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _new_symbol(_proceed: Any, inference: Any, node: NodeProto, out_idx: int = 0, dim: int = 0) -> Any:
    model, positions = vars(inference).get("_ortquant_positions", (None, {}))
    if model is not inference.out_mp_:
        positions = {tuple(each.output): index for index, each in enumerate(inference.out_mp_.graph.node)}
        inference._ortquant_positions = inference.out_mp_, positions
    prefix = f"{node.op_type}{inference.prefix_}_{positions[tuple(node.output)]}_o{out_idx}_"
    return inference._new_symbolic_dim(prefix, dim)


def node_signature(inference: Any, node: NodeProto) -> object:
    """A key that is equal for nodes with the same operator, attributes and input types."""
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
