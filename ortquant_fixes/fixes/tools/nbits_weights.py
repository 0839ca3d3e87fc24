"""Fixes for which weights the weight-only quantizers find, and how they name and store the quantized ones."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import nbits, tool_seams
from ortquant_fixes.fixes.tools.nbits import NBitsLayer, NBitsRequest, drop_float_weights, find_layers
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_named, remove_repeats, remove_where, set_nodes
from ortquant_fixes.graph.functions import called_key, called_nodes, inline_functions, local_functions
from ortquant_fixes.graph.layers import fan_in
from ortquant_fixes.graph.names import Names, Nicknames, separate_node_names
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.passes.blocks.kernel_faults import avoid_kernel_faults
from ortquant_fixes.patching.fix import Fix
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

# --- nbits-hidden-weights ---
# Upstream quantizes only initializers that a MatMul or a Gather reads directly, so other weights are rewritten into
# that form. These are the weights of Gemm nodes, those in Constant nodes and local functions, and those behind an
# Identity, a Cast or a Transpose, as in the output layer of a model with tied embeddings. A weight is left as it is if
# another node needs its float values anyway.

_BLOCK_OVERHEAD_BITS = 40  # A block's float32 scale and 8-bit zero point.


def _inline_layers(request: NBitsRequest) -> None:
    """Inline the model's local functions, if that gives more layers a stored weight."""
    model, functions = request.model, local_functions(request.model)
    if not any(map(request.wants, called_nodes(model))):
        return
    callers = [node for node in walk.nodes(model.graph) if called_key(node) in functions]
    # The inliner renames nodes, after which their exclusion would be lost.
    if any(node.name in request.quantizer.nodes_to_exclude for node in (*callers, *called_nodes(model))):
        return
    trial = weights.outline(model)
    inline_functions(trial)
    if len(find_layers(trial)) > len(find_layers(model)):
        log_change(NBITS_HIDDEN_WEIGHTS, map(walk.describe, callers))
        inline_functions(model)


def _would_shrink(request: NBitsRequest, layer: NBitsLayer) -> bool:
    """Tell whether the weight can be quantized and gets smaller by it. A short column is padded to a whole block."""
    tensor = layer.tensor
    if (
        tensor.data_type not in FLOAT_TYPES
        or len(tensor.dims) != 2
        or request.why_skipped(layer)
        or request.why_unfit(layer)
    ):
        return False
    column_bits = 8 * fan_in(layer.node, layer.shape) * layer.dtype.itemsize
    is_padded = layer.node.op_type != "Gather" and not request.is_qdq and request.algorithm != "bnb4"
    return not is_padded or column_bits > request.block_size * request.bits + _BLOCK_OVERHEAD_BITS


def _layers_to_expose(request: NBitsRequest) -> list[NBitsLayer]:
    """Return the layers that upstream would overlook, and whose float weight can go once they are quantized."""
    by_weight: dict[str, list[NBitsLayer]] = {}
    for layer in request.wanted_layers():
        by_weight.setdefault(layer.weight_name, []).append(layer)
    if not any(layer.is_hidden for group in by_weight.values() for layer in group):
        return []
    reads = Counter(name for node in walk.nodes(request.model.graph) for name in node.input[:])
    reads.update(value.name for scope in walk.graphs(request.model.graph) for value in scope.output)
    chosen = []
    for name, group in by_weight.items():
        hidden = [layer for layer in group if layer.is_hidden]
        route = {id(node): node for layer in hidden for node in layer.route}.values()
        all_reads = sum(reads[each] for each in {name, *(node.output[0] for node in route)})
        own_reads = sum(not request.why_skipped(layer) for layer in group) + sum(len(node.input) for node in route)
        if all_reads == own_reads and all(_would_shrink(request, layer) for layer in hidden):
            chosen += hidden
    return chosen


def _as_matmul(gemm: NodeProto, graph: GraphProto, dtype: Any, names: Names) -> list[NodeProto]:
    """Return the nodes that replace a Gemm whose weight already has `transB` and `alpha` applied.

    The MatMul takes the Gemm's name, so that settings by node name still apply to it.
    """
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


def _expose(graph: GraphProto, hidden: list[NBitsLayer]) -> None:
    """Rewrite each of these layers as a MatMul or a Gather that reads an initializer directly."""
    names = Names.of_values(graph)
    stored: dict[object, str] = {}  # The new initializers, by what they were made from and how.
    replacements: dict[int, list[NodeProto]] = {}
    for layer in hidden:
        node = layer.node
        is_transposed, alpha = walk.attribute(node, "transB", 0), walk.attribute(node, "alpha", 1.0)
        values = layer.read().T if is_transposed else layer.read()
        # Each Transpose of a matrix shows in the strides, and each Cast in the type.
        recipe = id(layer.tensor), values.strides, values.dtype, alpha
        if recipe not in stored:
            stored[recipe] = names.fresh(layer.weight_name)
            scaled = values if alpha == 1 else values * values.dtype.type(alpha)
            # Built in place, because appending a finished tensor would copy the data again.
            kind = helper.np_dtype_to_tensor_dtype(scaled.dtype)
            tensor = layer.weight_scope.initializer.add(name=stored[recipe], data_type=kind, dims=scaled.shape)
            tensor.raw_data = scaled.astype(scaled.dtype.newbyteorder("<"), copy=False).tobytes()
        layer.point_at(stored[recipe])
        replacements.update({id(step): [] for step in layer.route})
        if node.op_type == "Gemm":
            replacements[id(node)] = _as_matmul(node, layer.scope, values.dtype, names)
    gone = {step.output[0] for layer in hidden for step in layer.route}
    for scope in reversed(list(walk.graphs(graph))):  # Inner ones first, as each edit copies its nodes.
        set_nodes(scope, [new for node in scope.node for new in replacements.get(id(node), [node])])
        remove_where(scope.value_info, lambda value: value.name in gone)
    drop_float_weights(graph, {layer.weight_name for layer in hidden})


def _expose_hidden_weights(proceed: Any, quantizer: Any) -> None:
    request = NBitsRequest(quantizer)
    _inline_layers(request)
    hidden = _layers_to_expose(request)
    log_change(NBITS_HIDDEN_WEIGHTS, (walk.describe(layer.node) for layer in hidden))
    if hidden:
        _expose(request.model.graph, hidden)
    proceed(quantizer)


def _probe_hidden_weights() -> bool:
    source = probing.model("g (float[4, 32] x) => (float[4, 8] y) { y = Gemm<transB = 1>(x, w) }", w=(8, 32))
    return probing.lacks(nbits.quantized(source), "MatMulNBits")


NBITS_HIDDEN_WEIGHTS = Fix(
    name="nbits-hidden-weights",
    fault="The 4-bit quantizers skip the weights of Gemm nodes, Constant nodes, local functions and tied embeddings.",
    probe=_probe_hidden_weights,
    cure=tool_seams.around_process(_expose_hidden_weights),
    yields_to=(tool_seams.BLOCK_WRITERS,),
    fallback=(),
)


# --- nbits-unfit-tensors ---
# A node is excluded if its tensor cannot be quantized in blocks, such as a list of sizes, a table of integers or a mask
# with infinities.


def _exclude_unfit_tensors(proceed: Any, quantizer: Any) -> None:
    request, excluded = NBitsRequest(quantizer), quantizer.nodes_to_exclude
    unfit = [layer.node for layer in request.reached_layers() if request.why_unfit(layer)]
    log_change(NBITS_UNFIT_TENSORS, map(walk.describe, unfit))
    nicknames = Nicknames(request.model.graph)
    quantizer.nodes_to_exclude = {*excluded, *map(nicknames.give, unfit)} if unfit else excluded
    try:
        proceed(quantizer)
    finally:
        quantizer.nodes_to_exclude = excluded
        nicknames.take_back(request.model.graph)


def _probe_unfit_tensors() -> bool:
    source = probing.model(nbits.ONE_LAYER.replace("float", "double"), w=np.eye(32))
    return probing.differs(source, nbits.quantized(source))


NBITS_UNFIT_TENSORS = Fix(
    name="nbits-unfit-tensors",
    fault=(
        "The 4-bit quantizers crash on, or corrupt, integer and double tensors, vectors, and weights with infinities."
    ),
    probe=_probe_unfit_tensors,
    cure=tool_seams.around_process(_exclude_unfit_tensors),
    yields_to=(tool_seams.BLOCK_WRITERS,),
    fallback=(),
)


# --- nbits-name-clashes ---
# Upstream names the quantized tensors by adding suffixes to the weight's name. Such a name may be taken by the model,
# or by another node that quantizes the same weight in another way. The weight is then copied under a new name first.


def _suffixes(request: NBitsRequest) -> str:
    """Return a regular expression for the suffixes that the algorithm adds to a weight's name."""
    if request.is_like_rtn:
        return r"Q\dG\d+|scale|zp"
    if request.is_qdq:
        return r"DQ_(?:Q4|Q4_output|Q4_output_transposed|scales|zero_points)"
    return rf"Q{request.bits}|scales|zero_points" if request.has_own_blocks else "Bnb4|absmax"


def _copy_weights(request: NBitsRequest) -> None:
    """Give a renamed copy of its weight to each group of layers whose generated names would clash."""
    names, derived = Names.of_values(request.model.graph), re.compile(f"(.*)_(?:{_suffixes(request)})", re.DOTALL)
    clashing = {found[1] for found in map(derived.fullmatch, names.taken) if found}
    names.taken |= clashing
    groups: dict[int, dict[object, list[NBitsLayer]]] = {}
    for layer in request.reached_layers():
        settings = request.per_node.get(layer.node.name, {}) if request.is_like_rtn else {}
        way = layer.node.op_type, repr(sorted(settings.items()))
        groups.setdefault(id(layer.tensor), {}).setdefault(way, []).append(layer)
    copied = []
    for ways in groups.values():
        for index, group in enumerate(ways.values()):
            first = group[0]
            if index or first.weight_name in clashing:
                first.weight_scope.initializer.append(first.tensor)
                name = first.weight_scope.initializer[-1].name = names.fresh(first.weight_name)
                copied.append(first.weight_name)
                for layer in group:
                    layer.point_at(name)
    drop_float_weights(request.model.graph, copied)
    log_change(NBITS_NAME_CLASHES, (f"initializer {name!r}" for name in copied))


def _avoid_name_clashes(proceed: Any, quantizer: Any) -> None:
    request = NBitsRequest(quantizer)
    _copy_weights(request)
    proceed(quantizer)
    log_change(NBITS_NAME_CLASHES, (f"node {name!r}" for name in separate_node_names(request.model.graph)))


def _probe_name_clashes() -> bool:
    text = "g (float[4, 32] x) => (float[4, 32] y) { h = MatMul(x, w)  y = Mul(h, w_scales) }"
    source = probing.model(text, w=(32, 32), w_scales=(32,))
    return nbits.is_far(source, nbits.quantized(source))


NBITS_NAME_CLASHES = Fix(
    name="nbits-name-clashes",
    fault="The 4-bit quantizers reuse a tensor name that is taken, as when a Gather and a MatMul read one weight.",
    probe=_probe_name_clashes,
    cure=tool_seams.around_process(_avoid_name_clashes),
)


# --- nbits-shared-weights ---
# A weight that several nodes read is stored once, and its float values are kept only while some node reads them.
# Upstream writes the same tensors and the same DequantizeLinear node again for each consumer. RTN keeps the float
# values of a weight with two consumers, and drops those of a weight that a subgraph still reads.
#
# On some releases the integer kernels of `accuracy_level=4` also compute wrong results, for float16 layers and for a
# subgraph that reads a weight of an outer graph. `avoid_kernel_faults` rewrites those layers.

_MADE_PER_READER = ("DequantizeLinear", "Transpose")


def _drop_repeats(scope: GraphProto) -> list[str]:
    """Remove the repeated initializers and nodes that upstream wrote for a shared weight. Return their names."""
    tensors = remove_repeats(scope.initializer, lambda tensor: tensor.name)
    nodes = remove_repeats(scope.node, lambda node: node.output[0] if walk.is_op(node, *_MADE_PER_READER) else None)
    return [*tensors, *nodes]


def _dequantize_beside_the_weights(graph: GraphProto, given: Container[str]) -> list[str]:
    """Move upstream's new nodes from subgraphs to the graph that holds their weight, and return their outputs.

    `given` has the tensor names of the float model. Left in a subgraph, the nodes may repeat a name of the outer graph,
    and the session's optimizer fails on them.
    """
    moved = []
    for home in reversed(list(walk.graphs(graph))):
        made, nodes = {tensor.name for tensor in home.initializer if tensor.name not in given}, []
        for scope in list(walk.graphs(home))[1:]:
            for node in scope.node:
                if walk.is_op(node, *_MADE_PER_READER) and node.input[0] in made:
                    made.add(node.output[0])
                    nodes.append(node)
            remove_where(scope.node, lambda node, made=made: not made.isdisjoint(node.output))  # type: ignore[misc]
        if nodes:
            set_nodes(home, [*nodes, *home.node])
            moved += [node.output[0] for node in nodes]
    return moved


def _keep_what_is_read(graph: GraphProto, floats: dict[str, TensorProto]) -> list[str]:
    """Restore the float weights that are still read, and drop the others. Return the names of both."""
    if not floats:
        return []
    present, read = {tensor.name for tensor in graph.initializer}, walk.read_names(graph)
    lost = [name for name in floats if name in read and name not in present]
    graph.initializer.extend(floats[name] for name in lost)
    drop_float_weights(graph, floats)
    remove_named(graph.input, floats.keys() - read)  # Upstream leaves the inputs of the weights that it has dropped.
    return [*lost, *sorted(present & (floats.keys() - read))]


def _store_shared_weights_once(proceed: Any, quantizer: Any) -> None:
    request = NBitsRequest(quantizer)
    given = Names.of_values(request.model.graph).taken
    floats = {each.weight_name: each.tensor for each in request.reached_layers()} if request.is_like_rtn else {}
    proceed(quantizer)
    graph = request.model.graph
    changed = _dequantize_beside_the_weights(graph, given) if request.is_qdq else []
    changed += [name for scope in walk.graphs(graph) for name in _drop_repeats(scope)]
    changed += _keep_what_is_read(graph, floats)
    log_change(NBITS_SHARED_WEIGHTS, (f"tensor {name!r}" for name in changed))
    log_change(NBITS_SHARED_WEIGHTS, map(walk.describe, avoid_kernel_faults(graph)))


def _probe_shared_weights() -> bool:
    text = "g (float[4, 32] x) => (float[4, 32] y) { h = MatMul(x, w)  y = MatMul(h, w) }"
    return release_is(">=1.19") and nbits.is_invalid(nbits.as_qdq(probing.model(text, 21, 10, w=(32, 32))))


NBITS_SHARED_WEIGHTS = Fix(
    name="nbits-shared-weights",
    fault=(
        "A shared weight breaks the 4-bit QDQ format, and RTN stores it twice or drops it. With `accuracy_level=4`, "
        "some releases miscompute layers in subgraphs and in float16."
    ),
    releases=">=1.19",
    probe=_probe_shared_weights,
    cure=tool_seams.around_process(_store_shared_weights_once),
)
