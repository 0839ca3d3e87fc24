"""Fixes for models with If, Loop and Scan nodes. `static_branches.py` adds static quantization inside If branches."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import StateKey
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH, MAKE_LOADABLE, PLAN
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.layers import weight_sizes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.order import require_wired, sort_nodes
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change

# --- skipped-subgraphs ---
# If subgraphs use more than half of the weights, `EnableSubgraph` is turned on, unless the caller has set it.


def _enable_subgraphs_if_needed(model: ModelProto, request: Request) -> bool:
    # A calibrator that the caller ran has no ranges for subgraphs, and no calibrator has any for a loop's body.
    is_dynamic = request.mode is Mode.DYNAMIC
    if "EnableSubgraph" in request.extra or not (is_dynamic or request.is_whole_job):
        return False
    reachable = list(walk.graphs(model.graph))[1:] if is_dynamic else list(walk.branches(model.graph))
    inner = {name for scope in reachable for node in scope.node if request.wants(node) for name in node.input}
    sizes = weight_sizes(model.graph) if inner else {}
    if sum(sizes[name] for name in inner & sizes.keys()) > sum(sizes.values()) / 2:
        request.add_option("EnableSubgraph", True)
        log_change(SKIPPED_SUBGRAPHS, ["the option EnableSubgraph"])
    return False


def _probe_skipped_subgraphs() -> bool:
    text = """g (float[2, 16] x) => (float[2, 16] y) <bool c = {1}> { y = If(c) <
        then_branch = a () => (float[2, 16] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 16] v) { v = Neg(x) }> }"""
    return probing.lacks(probing.dynamic(probing.model(text, w=(16, 16))), "MatMulInteger")


SKIPPED_SUBGRAPHS = Fix(
    name="skipped-subgraphs",
    fault="A model whose weights are used under an If, such as a merged decoder, comes back unquantized.",
    probe=_probe_skipped_subgraphs,
    cure=(Step(REWRITE, _enable_subgraphs_if_needed),),
)


# --- subgraph-weights ---
# Upstream looks for the weight of a Conv or LSTM only in the node's own graph. So such a node in a subgraph gets its
# own copy of a weight from an outer graph.


def _local_slots(node: NodeProto) -> tuple[int, ...]:
    """Return the positions of the node's inputs that upstream looks up only in the node's own graph."""
    if node.op_type == "LSTM":
        return 1, 2
    return (1,) if node.op_type == "Conv" and walk.operand(node, 2) else ()  # To reshape the bias.


def _copy_weights_into_subgraphs(plan: Plan) -> None:
    if plan.mode is not Mode.DYNAMIC or not plan.reaches_subgraphs:
        return
    wanted = {plan.key(node) for node in plan.wanted}
    for scope in walk.graphs(plan.graph):
        copies: dict[str, str] = {}
        for node in (node for node in scope.node if plan.key(node) in wanted):
            for slot in _local_slots(node):
                name = node.input[slot]
                if plan.float_initializer(name) and plan.scope_of[name] is not scope:
                    if name not in copies:
                        copies[name] = plan.add_variant(name, plan.names.fresh(name), scope=scope)
                    node.input[slot] = copies[name]


def _probe_subgraph_weights() -> bool:
    text = """g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) <bool c = {1}> { y = If(c) <
        then_branch = a () => (float[1, 2, 3, 3] u) { u = Conv(x, w, bias) },
        else_branch = b () => (float[1, 2, 3, 3] v) { v = Neg(x) }> }"""
    source = probing.model(text, w=(2, 2, 1, 1), bias=(2,))
    return probing.lacks(probing.dynamic(source, extra_options={"EnableSubgraph": True}), "ConvInteger")


SUBGRAPH_WEIGHTS = Fix(
    name="subgraph-weights",
    fault="Dynamic quantization crashes on a Conv or LSTM in a subgraph whose weights are outside it.",
    probe=_probe_subgraph_weights,
    cure=(Step(PLAN, _copy_weights_into_subgraphs),),
)


# --- subgraph-domains ---
# Upstream rebuilds a node that has subgraphs without its domain, and does not import the domains of the quantized nodes
# inside them. Both are put right afterwards.


_CONTRIB = "com.microsoft"
# The domain of each operator type that has subgraphs.
_DOMAINS = StateKey[dict[str, str]]()


def _remember_domains(plan: Plan) -> None:
    plan.state[_DOMAINS] = {
        node.op_type: node.domain for node in plan.all_nodes if node.domain and walk.subgraphs(node)
    }


def _restore_domains(plan: Plan) -> None:
    """Give the nodes that have subgraphs their domains back, and import com.microsoft if any node uses it."""
    for node in walk.nodes(plan.graph):
        if node.op_type in plan.state[_DOMAINS] and walk.subgraphs(node):
            node.domain = plan.state[_DOMAINS][node.op_type]
        if node.domain == _CONTRIB and all(entry.domain != _CONTRIB for entry in plan.model.opset_import):
            plan.model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))


def _probe_subgraph_domains() -> bool:
    text = """g (float[2, 1, 4] x) => (float[2, 1, 1, 4] y) {
        m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  y = If(c) <
        then_branch = a () => (float[2, 1, 1, 4] u) { u = LSTM<hidden_size = 4>(x, w, r) },
        else_branch = b () => (float[2, 1, 1, 4] v) { v = Unsqueeze(x, one) }> }"""
    source = probing.model(text, one=np.array([1], np.int64))
    source.graph.node[-1].attribute[0].g.initializer.extend(
        numpy_helper.from_array(np.full((1, 16, 4), 0.1, np.float32), name) for name in "wr"
    )
    result = probing.dynamic(source, extra_options={"EnableSubgraph": True})
    return all(entry.domain != _CONTRIB for entry in result.opset_import)


SUBGRAPH_DOMAINS = Fix(
    name="subgraph-domains",
    fault="A node with subgraphs loses its domain, and the domain of a quantized node in a subgraph is not imported.",
    probe=_probe_subgraph_domains,
    cure=(
        Step(PLAN, _remember_domains),
        Step(FINISH, _restore_domains),
    ),
)


# --- subgraph-order ---
# Upstream's topological sort sees only the inputs of nodes, and not the outer tensors that their subgraphs read. The
# nodes are sorted again with those reads included.


def _sort_with_subgraph_reads(proceed: Any, wrapper: Any) -> None:
    graph = wrapper.model.graph
    try:
        proceed(wrapper)
    except AssertionError:  # Upstream reports every failure to sort as a cycle.
        require_wired(graph)
        sort_nodes(graph)
    else:
        if any(scope is not graph for scope in walk.graphs(graph)) and sort_nodes(graph):
            log_change(SUBGRAPH_ORDER, ["the order of the nodes"])


def _probe_subgraph_order() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) <bool c = {1}> { h = MatMul(x, w)  y = If(c) <
        then_branch = a () => (float[2, 4] u) { u = Neg(h) }, else_branch = b () => (float[2, 4] v) { v = Abs(h) }> }"""
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source))


SUBGRAPH_ORDER = Fix(
    name="subgraph-order",
    fault="The nodes are sorted so that a subgraph reads an outer tensor before that tensor is computed.",
    probe=_probe_subgraph_order,
    cure=(Patch(seams.onnx_model("topological_sort"), _sort_with_subgraph_reads),),
    report="microsoft/onnxruntime#18748",
)


# --- dropped-tensors ---
# Upstream keeps only the quantized form of a tensor unless it sees a node that reads it as float, and it overlooks
# subgraphs and Where. The missing DequantizeLinear nodes are added.


def _dequantize_what_is_read(proceed: Any, quantizer: Any) -> None:
    """Add a DequantizeLinear for each float tensor that a node reads but no node computes any more."""
    proceed(quantizer)
    computed = {name for node in quantizer.new_nodes for name in node.output[:]}
    given = walk.given_names(quantizer.model.graph()) | computed
    for name in dict.fromkeys(name for node in quantizer.new_nodes for name in walk.reads(node)):
        if name not in given and (dequantize := quantizer._dequantize_value(name)) is not None:
            quantizer.new_nodes.append(dequantize)
            log_change(DROPPED_TENSORS, [f"tensor {name!r}"])


def _probe_dropped_tensors() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) <bool[4] c = {1, 0, 1, 0}> { h = MatMul(x, w)  y = Where(c, h, x) }"
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.operators(source))


DROPPED_TENSORS = Fix(
    name="dropped-tensors",
    fault="A tensor that only a subgraph or a Where reads as float is dropped.",
    probe=_probe_dropped_tensors,
    cure=(Patch(seams.operators("_dequantize_outputs"), _dequantize_what_is_read),),
)


# --- subgraph-scales ---
# onnxruntime's optimizer looks for the scale of a DequantizeLinear only in that node's own graph. If the model does not
# load, each subgraph gets its own copies of the scales that it uses.


def _copy_into_subgraphs(is_needed: Callable[[GraphProto], Container[str]], model: ModelProto) -> bool:
    """Copy outer initializers into the subgraphs that dequantize with them, and return whether any was copied.

    `is_needed` gets a subgraph, and returns the names of the tensors that it must hold itself.
    """
    names, changed = Names.of_values(model.graph), False

    def visit(scope: GraphProto, outer: dict[str, TensorProto]) -> None:
        nonlocal changed
        own, copies = walk.defined_names(scope), dict[str, str]()
        needed = is_needed(scope)
        for node in scope.node:
            for slot, name in enumerate(node.input):
                if node.op_type == "DequantizeLinear" and name in needed and name in outer and name not in own:
                    if name not in copies:
                        scope.initializer.append(outer[name])
                        scope.initializer[-1].name = copies[name] = names.fresh(name)
                    node.input[slot], changed = copies[name], True
        if subgraphs := [subgraph for node in scope.node for subgraph in walk.subgraphs(node)]:
            visible = outer | {tensor.name: tensor for tensor in scope.initializer}
            for subgraph in subgraphs:
                visit(subgraph, visible)

    visit(model.graph, {})
    return changed


def _scale_names(scope: GraphProto) -> set[str]:
    return {name for node in scope.node if node.op_type == "DequantizeLinear" for name in node.input[1:]}


def _weights_of_float_matmuls(scope: GraphProto) -> set[str]:
    """Return the quantized weights that a MatMul or Gemm with a float input reads, which the optimizer repacks.

    They occur where one branch is quantized, and another branch that shares its weights is not.
    """
    integers = {node.output[0]: node.input[0] for node in scope.node if node.op_type == "DequantizeLinear"}
    products = (node for node in scope.node if node.op_type in ("MatMul", "Gemm") and node.input[0] not in integers)
    return {integers[node.input[1]] for node in products if node.input[1] in integers}


def _probe_subgraph_scales() -> bool:
    branch = """() => (float[2, 64] {0}) {{
        e = Gather(table, ids)  h = MatMul(e, w)  t = Transpose(table)  {0} = MatMul(h, t) }}"""
    text = f"""g (float[1] x) => (float[2, 64] y) <int64[2] ids = {{1, 2}}> {{ c = Cast<to = 9>(x)
        y = If(c) <then_branch = a {branch.format("u")}, else_branch = b {branch.format("v")}> }}"""
    source = probing.model(text, table=(64, 32), w=(32, 32))
    result = probing.dynamic(source, extra_options={"EnableSubgraph": True})
    return probing.differs(source, result, optimize=True) or any(t.name == "table" for t in result.graph.initializer)


SUBGRAPH_SCALES = Fix(
    name="subgraph-scales",
    fault="A decoder whose branches share a tied embedding does not load in a default session.",
    releases=">=1.25",
    probe=_probe_subgraph_scales,
    cure=(
        Step(MAKE_LOADABLE, partial(_copy_into_subgraphs, _scale_names)),
        Step(MAKE_LOADABLE, partial(_copy_into_subgraphs, _weights_of_float_matmuls)),
    ),
    needs=("default-session",),
    report="microsoft/onnxruntime#28306",
)
