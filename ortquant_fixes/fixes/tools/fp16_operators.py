"""Fixes for which constants the float16 converter converts, and which nodes it keeps in float32."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16_conversion import PREPARE, REPAIR, Conversion, converted, is_unusable
from ortquant_fixes.fixes.tools.fp16_types import declared_types, slots
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.constants import constant_tensor, densify_initializers
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.graph.functions import called_nodes, inline_functions
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is

# --- fp16-constants ---
# Upstream misses float constants in local functions, in `value_float` and `value_floats` attributes, and in sparse
# tensors. They are rewritten as ordinary tensors, which it converts.
#
# The scales of a Resize must not be converted, because rounded scales give another output size. They are moved from
# Constant nodes into initializers, which upstream leaves in float32.


def _needs_inlining(conversion: Conversion, node: NodeProto) -> bool:
    """Tell whether a node of a local function needs converting. Upstream does not look into functions."""
    if walk.is_op(node, "Constant"):
        return bool(node.attribute[0].ref_attr_name) or constant_tensor(node).data_type == TensorProto.FLOAT
    return conversion.gets_casts(node) or walk.is_op(node, "Cast", "ConstantOfShape") or bool(walk.subgraphs(node))


def _keep_resize_scales(scope: GraphProto, names: Names) -> bool:
    """Move the Resize scales that float16 would round into initializers. Return whether there were any."""
    makers = {node.output[0]: node for node in scope.node if walk.is_op(node, "Constant")}
    replaced = set()
    for node in scope.node:
        slot = min(2, len(node.input) - 1)  # Before opset 11 there is no `roi` input before the scales.
        if walk.is_op(node, "Resize", "Upsample") and node.input[slot] in makers:
            scales = numpy_helper.to_array(constant_tensor(makers[node.input[slot]]))
            if not np.array_equal(scales, scales.astype(np.float16)):
                replaced.add(node.input[slot])
                node.input[slot] = names.fresh(node.input[slot])
                scope.initializer.append(numpy_helper.from_array(scales, node.input[slot]))
    if unread := replaced and replaced - walk.read_names(scope):
        remove_where(scope.node, lambda node: not unread.isdisjoint(node.output))
        remove_where(scope.value_info, lambda value: value.name in unread)
    return bool(replaced)


def _expose_constants(conversion: Conversion) -> None:
    model = conversion.model
    if any(_needs_inlining(conversion, node) for node in called_nodes(model)):
        inline_functions(model)
        model.CopyFrom(onnx.shape_inference.infer_shapes(model))
    scopes, names = list(walk.graphs(model.graph)), Names.of_values(model.graph)
    if any(each.values.data_type == TensorProto.FLOAT for scope in scopes for each in scope.sparse_initializer):
        densify_initializers(model.graph)
    if [scope for scope in scopes if _keep_resize_scales(scope, names)]:
        fit_ir_version(model)
    for node in walk.nodes(model.graph):
        is_overlooked = walk.is_op(node, "Constant") and node.attribute[0].name != "value"
        if is_overlooked and (tensor := constant_tensor(node)).data_type == TensorProto.FLOAT:
            node.attribute[0].CopyFrom(helper.make_attribute("value", tensor))


def _probe_constants() -> bool:
    text = "g (float[2] x) => (float[2] y) { half = Constant<value_float = 0.5>()  y = Mul(x, half) }"
    result = converted(probing.model(text))
    return is_unusable(result) or not probing.lacks(result, "Cast")


FP16_CONSTANTS = Fix(
    name="fp16-constants",
    fault=(
        "The float16 converter misses `value_float` constants, sparse ones and those in local functions, and it rounds"
        " the scales of Resize."
    ),
    probe=_probe_constants,
    cure=(Step(PREPARE, _expose_constants),),
)


# --- fp16-operators ---
# Two kinds of node stay in float32. The first cannot run in float16: its schema takes only float32, as
# DynamicQuantizeLinear's does, or a CPU session fails on it. The second has numbers that float16 cannot hold: the nodes
# that rescale the int32 sums of MatMulInteger and ConvInteger, Q/DQ nodes with a tiny scale, and layers with a huge
# weight, which upstream would clip.
#
# Upstream casts to float16 and back between any two blocked nodes. That would lose these numbers again, so those casts
# are removed between the nodes that this fix blocks.

_MOST_FLOAT16 = 65504
# Elsewhere a huge constant is most often a mask, which clipping does not harm.
_LAYERS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul")
_MOST_SCALE_ERROR = 2**-9  # Four times float16's usual rounding error. Scales below about 1e-5 may exceed it.


def _needs_float32(conversion: Conversion, node: NodeProto, types: dict[str, int]) -> bool:
    """Tell whether the node's schema takes one of its inputs in float32 but not in float16."""
    return not conversion.gets_casts(node) and any(
        slot.floats == {TensorProto.FLOAT} and (slot.is_float or types.get(slot.name) == TensorProto.FLOAT)
        for slot in slots(conversion.model, node)[0]
    )


def _fails_in_float16(node: NodeProto, types: dict[str, int]) -> bool:
    """Tell whether a CPU session cannot load or run the converted node, although its schema allows float16."""
    if node.domain not in walk.DEFAULT_DOMAINS:
        return False
    source = types.get(walk.operand(node, 0), TensorProto.FLOAT)
    is_float = source == TensorProto.FLOAT
    match node.op_type:
        case "ScatterElements":
            return is_float and walk.attribute(node, "reduction") in (b"add", b"mul")
        case "ScatterND":
            return is_float and walk.attribute(node, "reduction", b"none") != b"none"
        case "MeanVarianceNormalization":  # It is defined as a function, whose constants are float32.
            return is_float
        case "DequantizeLinear":
            return bool(walk.attribute(node, "output_dtype") == TensorProto.FLOAT)
        case "Optional":  # Upstream leaves the type of an optional tensor as it is.
            return types.get(walk.operand(node, 0)) == TensorProto.FLOAT
        case "OptionalGetElement":
            return node.input[0] not in types and types.get(node.output[0]) == TensorProto.FLOAT
        case "BitCast":
            return TensorProto.FLOAT in (source, walk.attribute(node, "to"))
        # A session falls back to a float32 kernel only for a node that has a float16 input.
        case "RandomNormal" | "RandomUniform":
            return bool(walk.attribute(node, "dtype", TensorProto.FLOAT) == TensorProto.FLOAT)
        case "EyeLike" | "RandomNormalLike":
            return not is_float and walk.attribute(node, "dtype") == TensorProto.FLOAT
    return False


def _idle_casts(scope: GraphProto, types: dict[str, int]) -> list[NodeProto]:
    """Return each CastLike of a computed float32 tensor to float32. Older sessions often fail to load it in float16."""
    if release_is(">=1.31"):
        return []
    computed = {name for node in scope.node if not walk.is_op(node, "Constant") for name in node.output[:]}
    casts = (node for node in scope.node if walk.is_op(node, "CastLike") and node.input[0] in computed)
    return [node for node in casts if all(types.get(name) == TensorProto.FLOAT for name in node.input)]


def _nodes_with_unfit_scales(graph: GraphProto, types: dict[str, int]) -> list[NodeProto]:
    """Return the Q/DQ nodes whose scale float16 would distort, with the nodes that give them that scale."""
    makers, stored = dataflow.producers(walk.nodes(graph)), {each.name: each for each in walk.initializers(graph)}
    found = []
    for node in (node for node in walk.nodes(graph) if node.op_type in ("QuantizeLinear", "DequantizeLinear")):
        scale, maker = stored.get(node.input[1]), makers.get(node.input[1])
        if maker is not None and walk.is_op(maker, "Constant"):
            scale = constant_tensor(maker)
        # The scale of an int32 bias is the product of two others, so it is tiny.
        if types.get(node.input[0]) == TensorProto.INT32 if scale is None else _is_distorted(scale):
            found += [node] if maker is None or walk.subgraphs(maker) else [node, maker]
    return found


@np.errstate(over="ignore", invalid="ignore")
def _is_distorted(scale: TensorProto) -> bool:
    """Tell whether rounding a float32 scale to float16 changes it by more than `_MOST_SCALE_ERROR`."""
    if scale.data_type != TensorProto.FLOAT:
        return False
    values = weights.to_array(scale)
    return bool((abs(values.astype(np.float16) - values) > _MOST_SCALE_ERROR * abs(values)).any())


def _scaling_nodes(scope: GraphProto) -> list[NodeProto]:
    """Return the nodes that rescale integer sums: each Cast, the Mul after it, and the Mul that computes the scale."""
    makers, readers = dataflow.producers(scope.node), dataflow.readers(scope.node)

    def after(nodes: list[NodeProto], *op_types: str) -> list[NodeProto]:
        return [
            use.node for node in nodes for use in readers.get(node.output[0], ()) if walk.is_op(use.node, *op_types)
        ]

    sums = [node for node in scope.node if walk.is_op(node, "MatMulInteger", "ConvInteger")]
    casts = after([*sums, *after(sums, "Add")], "Cast")
    products = after(casts, "Mul")
    scales = (makers[name] for node in products for name in node.input if name in makers)
    return [*casts, *products, *(node for node in scales if walk.is_op(node, "Mul"))]


def _layers_with_huge_weights(scope: GraphProto) -> list[NodeProto]:
    """Return the layers with a weight beyond the range of float16, and the Constant nodes that hold those weights.

    The node before such a BatchNormalization is included, because its output is as large as the statistics.
    """
    makers, found = dataflow.producers(scope.node), []
    stored = {name: constant_tensor(node) for name, node in makers.items() if walk.is_op(node, "Constant")}
    stored |= {tensor.name: tensor for tensor in scope.initializer}
    for node in (node for node in scope.node if walk.is_op(node, *_LAYERS)):
        if huge := [name for name in node.input[:] if name in stored and _is_huge(stored[name])]:
            sources = [*huge, node.input[0]] if node.op_type == "BatchNormalization" else huge
            found += [node, *(makers[name] for name in sources if name in makers and not walk.subgraphs(makers[name]))]
    return found


def _is_huge(tensor: TensorProto) -> bool:
    if tensor.data_type != TensorProto.FLOAT:
        return False
    values = weights.to_array(tensor)
    return bool(_MOST_FLOAT16 < max(values.max(initial=0), -values.min(initial=0)) < np.inf)


def _block_nodes(conversion: Conversion) -> None:
    scopes = list(walk.graphs(conversion.model.graph))
    types = {name: kind for scope in scopes for name, kind in declared_types(scope).items()}
    nodes = [node for scope in scopes for node in scope.node if _needs_float32(conversion, node, types)]
    nodes += [node for scope in scopes for node in (*_scaling_nodes(scope), *_layers_with_huge_weights(scope))]
    failing = [node for scope in scopes for node in scope.node if _fails_in_float16(node, types)]
    failing += [node for scope in scopes for node in _idle_casts(scope, types)]
    failing += _nodes_with_unfit_scales(conversion.model.graph, types)
    nodes += [node for node in failing if not conversion.is_blocked(node)]
    conversion.state[FP16_OPERATORS.name] = names = set(map(conversion.unique_name, nodes))
    conversion.blocked_names.update(names)


def _skip_round_trips(conversion: Conversion) -> None:
    """Remove the casts to float16 and back between two nodes that `_block_nodes` has kept in float32."""
    ours, graph = conversion.state[FP16_OPERATORS.name], conversion.model.graph
    if not ours:
        return
    makers, bypassed = dataflow.producers(walk.nodes(graph)), []

    def cast_to(kind: int, name: str) -> NodeProto | None:
        node = makers.get(name)
        return (
            node
            if node is not None
            and node.name not in ours
            and walk.is_op(node, "Cast")
            and walk.attribute(node, "to") == kind
            else None
        )

    for node in (node for node in walk.nodes(graph) if node.name in ours):
        for slot, name in enumerate(node.input[:]):
            back = cast_to(TensorProto.FLOAT, name)
            there = back and cast_to(TensorProto.FLOAT16, back.input[0])
            if back and there and there.input[0] in makers and makers[there.input[0]].name in ours:
                node.input[slot] = there.input[0]
                bypassed.append((back.output[0], there.output[0]))
    for names in zip(*bypassed, strict=True):  # The casts to float32 go first, as they read those to float16.
        unread = set(names).difference(*map(walk.read_names, walk.graphs(graph)))
        for scope in list(walk.graphs(graph)):
            remove_where(scope.node, lambda node, unread=unread: not unread.isdisjoint(node.output))  # type: ignore[misc]
            remove_where(scope.value_info, lambda value, unread=unread: value.name in unread)  # type: ignore[misc]


def _probe_operators() -> bool:
    text = """g (float[1, 16] x) => (float[1, 1] y) { q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)  wide = Cast<to = 1>(sums)  y = Mul(wide, scale) }"""
    result = converted(probing.model(text, w=np.full((16, 1), 100, np.uint8)))
    sums = dataflow.readers(result.graph.node)["sums"][0].node  # The CPU computes in float32, and hides the overflow.
    return is_unusable(result) or walk.attribute(sums, "to") == TensorProto.FLOAT16


FP16_OPERATORS = Fix(
    name="fp16-operators",
    fault=(
        "The float16 converter converts operators that do not run in float16, sums and weights that overflow it, and "
        "tiny quantization scales that it distorts."
    ),
    probe=_probe_operators,
    cure=(Step(PREPARE, _block_nodes), Step(REPAIR, _skip_round_trips)),
    needs=("fp16-order",),
)
