"""A weight or bias that comes from a node is turned into an initializer, so that it is quantized as a weight.

The node is a Constant, or an Identity or a Cast of a constant. Upstream knows only initializers as weights.
"""

from __future__ import annotations

from onnx import ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.constants import constant_names, constant_tensor
from ortquant_fixes.graph.edit import copy_of, remove_where
from ortquant_fixes.graph.layers import drop_unread
from ortquant_fixes.graph.names import rename_values, separate_scopes
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.qdq import EIGHT_BITS
from ortquant_fixes.graph.snapshot import is_preprocessed
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Step

_DENSE = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_DYNAMIC_SLOTS = {"MatMul": (1,), "Gemm": (1,), "Conv": (1,), "Attention": (1,), "LSTM": (1, 2), "Gather": (0,)}


def _narrows_to_four_bits(request: Request) -> bool:
    is_narrow = TensorProto.DataType.Name(request.weight_type) in ("INT4", "UINT4")
    return is_narrow and not request.extra.get("BlockSize")


def _slots(node: NodeProto, request: Request) -> tuple[int, ...]:
    """The inputs at which upstream crashes, or skips what was asked, unless it finds an initializer."""
    if request.mode is Mode.DYNAMIC:
        return _DYNAMIC_SLOTS.get(node.op_type, ())
    if request.mode is Mode.CALIBRATION or node.op_type not in _DENSE:
        return ()
    # Otherwise upstream quantizes the weight as an activation, which is sound and the same precision.
    # Four bits would cost much accuracy that the user has without us, so that gets a warning instead.
    weight = (1,) if request.weights_differ and not _narrows_to_four_bits(request) else ()
    return (*weight, 2) if request.mode is Mode.OPERATORS else weight


def _value(name: str, producers: dict[str, NodeProto], initializers: dict[str, TensorProto]) -> TensorProto | None:
    """Follow Identity and float Cast nodes back to a constant."""
    casts = []
    while name in producers and walk.is_op(node := producers[name], "Identity", "Cast"):
        if node.op_type == "Cast":
            casts.append(walk.attribute(node, "to"))
        name = node.input[0]
    is_node = name in producers and walk.is_op(producers[name], "Constant")
    tensor = constant_tensor(producers[name]) if is_node else initializers.get(name)
    if tensor is None or not {*casts, tensor.data_type} <= {*FLOAT_TYPES, TensorProto.DOUBLE}:
        return None
    for element in reversed(casts):
        tensor = weights.from_array(weights.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(element)), "")
    return copy_of(tensor) if tensor.data_type in FLOAT_TYPES else None


def _lift(model: ModelProto, request: Request) -> bool:
    wanted = {walk.operand(node, index) for node in request.wanted_nodes(model) for index in _slots(node, request)}
    if wanted.isdisjoint(name for node in walk.nodes(model.graph) for name in node.output[:]):
        return False
    old_names = separate_scopes(model.graph)  # Each name then has one meaning.
    wanted = {walk.operand(node, index) for node in request.wanted_nodes(model) for index in _slots(node, request)}
    producers: dict[str, NodeProto] = {}
    initializers: dict[str, TensorProto] = {}
    leftovers: set[str] = set()  # Tensors that led to a new initializer, and that may now have no reader.
    for scope in walk.graphs(model.graph):  # Outer scopes come first.
        initializers.update({tensor.name: tensor for tensor in scope.initializer})
        producers.update(dataflow.producers(scope.node))
        outputs = {value.name for value in scope.output} if scope is not model.graph else set()
        lifted = set()
        candidates = [name for node in scope.node for name in node.output if name in wanted and name not in outputs]
        for name in candidates:
            if (tensor := _value(name, producers, initializers)) is not None:
                tensor.name = name
                scope.initializer.append(tensor)
                lifted.add(name)
                while name in producers and producers[name].input:
                    name = producers[name].input[0]
                    leftovers.add(name)
        remove_where(scope.node, lambda node, lifted=lifted: not lifted.isdisjoint(node.output))  # type: ignore[misc]
        leftovers |= lifted
    if leftovers:
        drop_unread(model.graph, leftovers)
        fit_ir_version(model)
    if old_names:
        rename_values(model.graph, lambda name: old_names.get(name, name))
    return bool(leftovers)


def _report_computed_weights(plan: Plan) -> None:
    """Tell the user about the weights that nodes still give."""
    option = "weight_type" if _narrows_to_four_bits(plan.request) else "reduce_range"
    if plan.mode is not Mode.DYNAMIC and (option == "weight_type" or plan.request.reduce_range):
        given = [n.input[1] for n in plan.wanted if n.op_type in _DENSE and n.input[1] not in plan.initializers]
        constants = constant_names(plan.graph) if given else set()
        for name in filter(constants.__contains__, given):
            plan.note(f"{option} misses weights that nodes give (make them initializers)", repr(name))
    if plan.mode is Mode.DYNAMIC and plan.quantizer.q_matmul_const_b_only:
        computed = constant_names(plan.graph) - plan.initializers.keys()
        restored = (node.output[0] for node in plan.all_nodes if node.op_type == "DequantizeLinear")
        integers = (name for name, tensor in plan.initializers.items() if tensor.data_type in EIGHT_BITS)
        quantized = dataflow.downstream(plan.all_nodes, [*restored, *integers], dataflow.MOVERS | {"Mul", "Sub"})
        reason = "other nodes compute the weight"
        reason += "" if is_preprocessed(plan.model) else " (quant_pre_process folds them)"
        for node in list(plan.wanted):
            if node.op_type == "MatMul" and node.input[1] in computed and plan.is_float(node.input[1]):
                plan.keep_float(node, "its weight is quantized already" if node.input[1] in quantized else reason)


def _probe() -> bool:
    text = "g (float[1, 2] x) => (float[1, 2] y) { w = Constant<value = float[2, 2] {1, 2, 3, 4}>()  y = MatMul(x, w) }"
    return probing.lacks(probing.dynamic(probing.model(text)), "MatMulInteger")


CONSTANT_WEIGHTS = Fix(
    name="constant-weights",
    fault="A weight or bias from a Constant, Identity or Cast node is skipped in silence, or crashes the quantizer.",
    probe=_probe,
    cure=(
        Step(REWRITE, _lift),
        Step(PLAN, _report_computed_weights),
    ),
)
