"""Each weight becomes an initializer that a MatMul or a Gather reads directly, as upstream sees no other.

That takes in the weights of Gemm nodes, those in Constant nodes and local functions, and those behind a Transpose, as
the output layer of a model with tied embeddings has. One whose float values must stay anyway is left as it is.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.layers import Layer, drop_unread, layers
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.graph.functions import called_key, called_nodes, inline_functions, local_functions
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_BITS_BESIDE_A_BLOCK = 40  # Its scale and its zero point.


def _inline_layers(request: Request) -> None:
    model, functions = request.model, local_functions(request.model)
    if not any(map(request.wants, called_nodes(model))):
        return
    callers = [node for node in walk.nodes(model.graph) if called_key(node) in functions]
    # The inliner renames nodes, after which their exclusion would be lost.
    if any(node.name in request.quantizer.nodes_to_exclude for node in (*callers, *called_nodes(model))):
        return
    trial = weights.outline(model)
    inline_functions(trial)
    if len(list(layers(trial.graph))) > len(list(layers(model.graph))):
        log_change(FIX, map(walk.describe, callers))
        inline_functions(model)


def _would_shrink(request: Request, layer: Layer) -> bool:
    tensor = layer.weight.tensor
    if tensor.data_type not in FLOAT_TYPES or len(tensor.dims) != 2 or request.limit(layer) or request.flaw(layer):
        return False
    values = layer.weight.read()
    rows = values.shape[walk.attribute(layer.node, "transB", 0)]
    is_padded = layer.node.op_type != "Gather" and not request.is_qdq and request.algorithm != "bnb4"
    return not is_padded or bool(8 * rows * values.itemsize > request.block_size * request.bits + _BITS_BESIDE_A_BLOCK)


def _layers_to_expose(request: Request) -> list[Layer]:
    by_weight: dict[str, list[Layer]] = {}
    for layer in request.wanted_layers():
        by_weight.setdefault(layer.weight.name, []).append(layer)
    reads = Counter(name for node in walk.nodes(request.model.graph) for name in node.input[:])
    reads.update(value.name for scope in walk.graphs(request.model.graph) for value in scope.output)
    chosen = []
    for name, group in by_weight.items():
        hidden = [layer for layer in group if layer.is_hidden]
        route = {id(node): node for layer in hidden for node in layer.weight.route}.values()
        all_reads = sum(reads[each] for each in {name, *(node.output[0] for node in route)})
        own_reads = sum(not request.limit(layer) for layer in group) + sum(len(node.input) for node in route)
        if all_reads == own_reads and all(_would_shrink(request, layer) for layer in hidden):
            chosen += hidden
    return chosen


def _as_matmul(gemm: NodeProto, graph: GraphProto, dtype: Any, names: Names) -> list[NodeProto]:
    """The weight already holds `transB` and `alpha`. The MatMul has the Gemm's name, and so its settings."""
    nodes: list[NodeProto] = []

    def add(op_type: str, *inputs: str) -> str:
        nodes.append(helper.make_node(op_type, inputs, [names.fresh(f"{gemm.output[0]}_{op_type}")]))
        return str(nodes[-1].output[0])

    rows = add("Transpose", gemm.input[0]) if walk.attribute(gemm, "transA") else gemm.input[0]
    product = add("MatMul", rows, gemm.input[1])
    nodes[-1].name = gemm.name
    bias, beta = walk.operand(gemm, 2), walk.attribute(gemm, "beta", 1.0)
    if bias and beta != 1:
        graph.initializer.append(numpy_helper.from_array(np.array(beta, dtype), names.fresh(f"{bias}_beta")))
        bias = add("Mul", bias, graph.initializer[-1].name)
    if bias:
        add("Add", product, bias)
    nodes[-1].output[0] = gemm.output[0]
    return nodes


def _expose(graph: GraphProto, hidden: list[Layer]) -> None:
    names = Names.of_values(graph)
    stored: dict[object, str] = {}  # The new initializers, by what they were made from and how.
    replacements: dict[int, list[NodeProto]] = {}
    for layer in hidden:
        node, weight = layer.node, layer.weight
        is_turned, alpha = walk.attribute(node, "transB", 0), walk.attribute(node, "alpha", 1.0)
        values = weight.read().T if is_turned else weight.read()
        # Each Transpose of a matrix shows in the strides, and each Cast in the type.
        recipe = id(weight.tensor), values.strides, values.dtype, alpha
        if recipe not in stored:
            stored[recipe] = names.fresh(weight.name)
            scaled = values if alpha == 1 else values * values.dtype.type(alpha)
            weight.home.initializer.append(numpy_helper.from_array(scaled, stored[recipe]))
        layer.point_at(stored[recipe])
        replacements.update({id(step): [] for step in weight.route})
        if node.op_type == "Gemm":
            replacements[id(node)] = _as_matmul(node, layer.scope, values.dtype, names)
    gone = {step.output[0] for layer in hidden for step in layer.weight.route}
    for scope in reversed(list(walk.graphs(graph))):  # Inner ones first, as each edit copies its nodes.
        set_nodes(scope, [new for node in scope.node for new in replacements.get(id(node), [node])])
        remove_where(scope.value_info, lambda value: value.name in gone)
    drop_unread(graph, {layer.weight.name for layer in hidden})


def _process(proceed: Any, quantizer: Any) -> None:
    request = Request(quantizer)
    _inline_layers(request)
    hidden = _layers_to_expose(request)
    log_change(FIX, (walk.describe(layer.node) for layer in hidden))
    if hidden:
        _expose(request.model.graph, hidden)
    proceed(quantizer)


def _probe() -> bool:
    source = probing.model("g (float[4, 32] x) => (float[4, 8] y) { y = Gemm<transB = 1>(x, w) }", w=(8, 32))
    return probing.lacks(calls.quantized(source), "MatMulNBits")


FIX = Fix(
    name="nbits-hidden-weights",
    kind=Kind.CORRECTNESS,
    fault="The 4-bit quantizers skip the weights of Gemm nodes, Constant nodes, local functions and tied embeddings.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=seams.around_process(_process),
    yields_to=(seams.BLOCK_WRITERS,),
    fallback=(),
)
