"""Fixes for Gemm: its conversion to MatMul in dynamic quantization, its `alpha` and `beta`, and its bias's shape."""

from __future__ import annotations

from collections import ChainMap, Counter
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.fixes.hosts.roles import Form, bias_meets_scales, roles, takes_row_biases
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_where, set_attribute, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

# --- gemm-to-matmul ---
# Dynamic quantization first converts each Gemm to a MatMul and an Add. This replacement for upstream's conversion uses
# only names that are free, and does not transpose a weight in place if other nodes read it.


Visible = ChainMap[str, tuple[TensorProto, GraphProto]]


def _is_plain_gemm(node: NodeProto) -> bool:
    settings = (("alpha", 1), ("beta", 1), ("transA", 0))
    return walk.is_op(node, "Gemm") and all(walk.attribute(node, name, plain) == plain for name, plain in settings)


class _GemmConverter:
    def __init__(self, graph: GraphProto) -> None:
        self.values, self.node_names = Names.of_values(graph), Names.of_nodes(graph)
        self.readers = Counter(name for node in walk.nodes(graph) for name in node.input)
        self.readers.update(value.name for scope in walk.graphs(graph) for value in scope.output)
        self.sources: dict[str, str] = {}
        self.replaced: list[tuple[GraphProto, TensorProto]] = []

    def lower(self, scope: GraphProto, outer: Visible) -> None:
        visible = outer.new_child({tensor.name: (tensor, scope) for tensor in scope.initializer})
        nodes: list[NodeProto] = []
        transposed: dict[str, str] = {}
        for node in scope.node:
            for subgraph in walk.subgraphs(node):
                self.lower(subgraph, visible)
            if not _is_plain_gemm(node):
                nodes.append(node)
                continue
            right, bias = node.input[1], walk.operand(node, 2)
            if walk.attribute(node, "transB", 0):
                if right not in transposed and right in visible:
                    transposed[right] = self._transposed_weight(scope, *visible[right])
                elif right not in transposed:
                    transposed[right] = self.values.fresh(f"{right}_Transposed")
                    nodes.append(self._node(node, "Transpose", [right], transposed[right]))
                right = transposed[right]
            is_tied = right != node.input[1] and self.readers[node.input[1]] > 1
            if is_tied or f"{node.output[0]}_MatMul" in self.values.taken:
                log_change(GEMM_TO_MATMUL, [walk.describe(node)])
            product = self.values.fresh(f"{node.output[0]}_MatMul") if bias else node.output[0]
            nodes.append(self._node(node, "MatMul", [node.input[0], right], product))
            if bias:
                nodes.append(self._node(node, "Add", [product, bias], node.output[0]))
        set_nodes(scope, nodes)

    def _node(self, gemm: NodeProto, op_type: str, inputs: list[str], output: str) -> NodeProto:
        return helper.make_node(
            op_type, inputs, [output], gemm.name and self.node_names.fresh(f"{gemm.name}_{op_type}")
        )

    def _transposed_weight(self, scope: GraphProto, tensor: TensorProto, home: GraphProto) -> str:
        name = tensor.name
        if release_is("<1.32") and self.readers[name] == 1:  # These releases transpose it under its own name.
            self.replaced.append((home, tensor))
        else:
            name, home = self.values.fresh(f"{name}_Transposed"), scope
            self.sources[name] = tensor.name
        home.initializer.append(weights.from_array(weights.to_array(tensor).T, name))
        return str(name)


def _replace_gemms(_proceed: Any, wrapper: Any) -> dict[str, str]:
    """Convert the Gemm nodes. Return the source of each transposed weight, so that upstream can copy its overrides."""
    graph = wrapper.model.graph
    if not any(map(_is_plain_gemm, walk.nodes(graph))):
        return {}
    lowering = _GemmConverter(graph)
    lowering.lower(graph, ChainMap())
    old, names = {id(tensor) for _, tensor in lowering.replaced}, {tensor.name for _, tensor in lowering.replaced}
    for scope in {id(home): home for home, _ in lowering.replaced}.values():
        remove_where(scope.initializer, lambda tensor: id(tensor) in old)
        remove_where(scope.input, lambda value: value.name in names)
        remove_where(scope.value_info, lambda value: value.name in names)
    fit_ir_version(wrapper.model)
    return lowering.sources


def _probe_gemm_to_matmul() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { y_MatMul = Tanh(x)  y = Gemm(y_MatMul, w, b) }"
    source = probing.model(text, w=(4, 4), b=(4,))
    return probing.differs(source, probing.dynamic(source))


GEMM_TO_MATMUL = Fix(
    name="gemm-to-matmul",
    fault="Converting a Gemm to a MatMul reuses a name that the model already has, or overwrites a tied weight.",
    probe=_probe_gemm_to_matmul,
    cure=(Patch(seams.GEMM_LOWERING, _replace_gemms, replaces=True),),
)


# --- listed-gemms ---
# Dynamic quantization renames a Gemm when it converts it to a MatMul. If the Gemm is in `nodes_to_quantize` or
# `nodes_to_exclude`, the new name is added to that list.


def _follow_listed_gemms(model: ModelProto, request: Request) -> bool:
    if request.mode is Mode.DYNAMIC:
        names = Names.of_nodes(model.graph)
        for node in walk.nodes(model.graph):
            if node.name and walk.is_op(node, "Gemm") and request.lists(node.name):
                request.alias(node.name, [names.fresh(f"{node.name}_MatMul")])
    return False


def _probe_listed_gemms() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Gemm(x, w, b) }", w=(4, 4), b=(4,))
    source.graph.node[0].name = "head"
    return not probing.lacks(probing.dynamic(source, nodes_to_exclude=["head"]), "MatMulInteger")


LISTED_GEMMS = Fix(
    name="listed-gemms",
    fault="`nodes_to_exclude` and `nodes_to_quantize` miss a Gemm, because it is renamed when it becomes a MatMul.",
    probe=_probe_listed_gemms,
    cure=(Step(REWRITE, _follow_listed_gemms),),
    report="microsoft/onnxruntime#19503",
)


# --- gemm-factors ---
# A Gemm is quantized correctly only if its `alpha` and `beta` are 1, so they are folded into its weight and its bias.


def _fold_factor(plan: Plan, node: NodeProto, index: int, factor: str) -> None:
    name = node.input[index]
    values = weights.to_array(plan.initializers[name])
    scaled = np.asarray(values * walk.attribute(node, factor), values.dtype)
    node.input[index] = plan.add_variant(name, plan.names.fresh(f"{name}_{factor}"), scaled)
    set_attribute(node, factor, 1.0)


def _fold_factors(plan: Plan) -> None:
    for node in [node for node in plan.wanted if node.op_type == "Gemm"]:
        found = roles(plan, node)
        if 2 not in found or 1 not in found:
            continue
        # Upstream sets beta to 1, and divides the bias by it where it should multiply.
        beta = walk.attribute(node, "beta", 1.0)
        # Release 1.32 takes beta = 0 into account, if it quantizes the bias.
        is_zeroed = (
            release_is(">=1.32")
            and getattr(plan.quantizer, "quantize_bias", True)
            and not plan.request.extra.get("BlockSize")
        )
        if beta != 1 and not (beta == 0 and is_zeroed):
            _fold_factor(plan, node, 2, "beta")
        # The integer kernel multiplies the bias by alpha too.
        if walk.attribute(node, "alpha", 1.0) != 1 and getattr(plan.quantizer, "quantize_bias", True):
            if node.input[1] not in plan.initializers:
                plan.keep_float(node, "the integer Gemm would apply alpha to the bias")
                continue
            _fold_factor(plan, node, 1, "alpha")


def _probe_gemm_factors() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Gemm<beta = 4.0>(x, w, b) }", w=(4, 4), b=(4,))
    return probing.differs(source, probing.static(source))


GEMM_FACTORS = Fix(
    name="gemm-factors",
    fault="A Gemm with `alpha` or `beta` gets a wrong bias.",
    probe=_probe_gemm_factors,
    cure=(Step(PLAN, _fold_factors),),
    report="microsoft/onnxruntime#28130",
)


# --- gemm-bias-shape ---
# Per-channel scales fit only a bias that is a vector, so a Gemm's row or scalar bias is converted to one.


def _flatten_bias(plan: Plan, node: NodeProto, axis: int) -> None:
    name, channels = node.input[2], plan.initializers[node.input[1]].dims[axis]
    dims = list(plan.initializers[name].dims)
    is_handled = dims == [channels] or (dims[-1:] == [channels] and takes_row_biases(plan))
    if not is_handled and channels > 1 and dims[:-1] in ([], [1]):
        row = np.broadcast_to(weights.to_array(plan.initializers[name]).ravel(), channels)
        node.input[2] = plan.add_variant(name, plan.names.fresh(f"{name}_row"), row)


def _flatten_biases(plan: Plan) -> None:
    if not bias_meets_scales(plan):
        return
    for node in plan.wanted:
        found = roles(plan, node) if node.op_type == "Gemm" else {}
        if 1 in found and 2 in found and found[1].form is Form.CHANNELS:
            _flatten_bias(plan, node, found[1].axis or 0)


def _probe_gemm_bias_shape() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Gemm(x, w, b) }", w=(4, 4), b=(1,))
    return probing.differs(source, probing.static(source, per_channel=True))


GEMM_BIAS_SHAPE = Fix(
    name="gemm-bias-shape",
    fault="A Gemm with a row or scalar bias breaks per-channel quantization.",
    probe=_probe_gemm_bias_shape,
    cure=(Step(PLAN, _flatten_biases),),
)
