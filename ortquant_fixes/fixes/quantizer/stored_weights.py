"""Fixes for weights that are stored in a way that upstream does not expect: sparse, in a node, or tied."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.fixes.hosts.roles import Form, Use, Uses, shared_initializers
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.constants import constant_names, constant_tensor, densify_initializers
from ortquant_fixes.graph.edit import copy_of, remove_where
from ortquant_fixes.graph.layers import drop_unread
from ortquant_fixes.graph.names import rename_values, separate_scopes
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.qdq import EIGHT_BITS
from ortquant_fixes.graph.snapshot import is_preprocessed
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is

# --- sparse-weights ---
# The quantizer looks for weights only among the dense initializers, so sparse ones are made dense.


def _densify(model: ModelProto, _request: Request) -> bool:
    return densify_initializers(model.graph)


def _probe_sparse_weights() -> bool:
    source = probing.model("g (float[1, 2] x) => (float[1, 2] y) { y = MatMul(x, w) }")
    values, indices = (
        numpy_helper.from_array(np.ones(2, np.float32), "w"),
        numpy_helper.from_array(np.array([0, 3], np.int64)),
    )
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    return probing.lacks(probing.dynamic(source), "MatMulInteger")


SPARSE_WEIGHTS = Fix(
    name="sparse-weights",
    fault="A sparse initializer crashes the quantizer.",
    probe=_probe_sparse_weights,
    cure=(Step(REWRITE, _densify),),
)


# --- constant-weights ---
# Upstream recognizes only initializers as weights. So a weight or bias that comes from a Constant node, or from an
# Identity or a Cast of a constant, is turned into an initializer.


_DENSE = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_DYNAMIC_SLOTS = {"MatMul": (1,), "Gemm": (1,), "Conv": (1,), "Attention": (1,), "LSTM": (1, 2), "Gather": (0,)}


def _narrows_to_four_bits(request: Request) -> bool:
    is_narrow = TensorProto.DataType.Name(request.weight_type) in ("INT4", "UINT4")
    return is_narrow and not request.extra.get("BlockSize")


def _weight_slots(node: NodeProto, request: Request) -> tuple[int, ...]:
    """Return the positions of the inputs that must be initializers, or upstream would crash or ignore the options."""
    if request.mode is Mode.DYNAMIC:
        return _DYNAMIC_SLOTS.get(node.op_type, ())
    if request.mode is Mode.CALIBRATION or node.op_type not in _DENSE:
        return ()
    # Upstream quantizes a weight from a node as an activation, which is right if both have the same options. Going down
    # to 4 bits would cost accuracy that the user has without this package, so that only gets a warning.
    weight = (1,) if request.weights_differ and not _narrows_to_four_bits(request) else ()
    return (*weight, 2) if request.mode is Mode.OPERATORS else weight


def _constant_weight(
    name: str, producers: dict[str, NodeProto], initializers: dict[str, TensorProto]
) -> TensorProto | None:
    """Return the float constant that reaches a tensor through Identity and Cast nodes, with the Casts applied."""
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


def _turn_into_initializers(model: ModelProto, request: Request) -> bool:
    wanted = {
        walk.operand(node, index) for node in request.wanted_nodes(model) for index in _weight_slots(node, request)
    }
    if wanted.isdisjoint(name for node in walk.nodes(model.graph) for name in node.output[:]):
        return False
    old_names = separate_scopes(model.graph)  # Each name then has one meaning.
    wanted = {
        walk.operand(node, index) for node in request.wanted_nodes(model) for index in _weight_slots(node, request)
    }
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
            if (tensor := _constant_weight(name, producers, initializers)) is not None:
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
    """Warn about the weights that nodes still compute, which the quantizer does not treat as weights."""
    option = "weight_type" if _narrows_to_four_bits(plan.request) else "reduce_range"
    if plan.mode is not Mode.DYNAMIC and (option == "weight_type" or plan.request.reduce_range):
        given = [n.input[1] for n in plan.wanted if n.op_type in _DENSE and n.input[1] not in plan.initializers]
        constants = constant_names(plan.graph) if given else set()
        for name in filter(constants.__contains__, given):
            plan.note(f"{option} does not apply to weights that nodes compute (make them initializers)", repr(name))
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


def _probe_constant_weights() -> bool:
    text = "g (float[1, 2] x) => (float[1, 2] y) { w = Constant<value = float[2, 2] {1, 2, 3, 4}>()  y = MatMul(x, w) }"
    return probing.lacks(probing.dynamic(probing.model(text)), "MatMulInteger")


CONSTANT_WEIGHTS = Fix(
    name="constant-weights",
    fault="A weight or bias from a Constant, Identity or Cast node is left in float without a warning, or crashes the "
    "quantizer.",
    probe=_probe_constant_weights,
    cure=(
        Step(REWRITE, _turn_into_initializers),
        Step(PLAN, _report_computed_weights),
    ),
)


# --- tied-weights ---
# Upstream quantizes an initializer once, for the first node that reads it. That is wrong if, for example, one Gemm
# needs a scale per row of it and another a scale per column. Such a weight gets a copy for each quantized form.


def _can_share_form(plan: Plan, first: Use, later: Use) -> bool:
    """Return whether the quantized weight that is made for the `first` use is also right for a `later` one."""
    made, needed = first.role, later.role
    if Form.PRIVATE in (made.form, needed.form):
        return first.position == later.position and not plan.request.per_channel  # An LSTM's two weights.
    if made.form is Form.CHANNELS or (needed.form is Form.CHANNELS and plan.mode is Mode.QDQ):
        return made == needed
    if plan.mode is not Mode.OPERATORS or made.form is Form.ACTIVATION or needed.form in (Form.WEIGHT, Form.CHANNELS):
        return True
    return bool(plan.quantizer.weight_qType == plan.quantizer.activation_qType)


def _can_dequantize_for_readers(plan: Plan, first: Use) -> bool:
    """Return whether the first quantized form can be dequantized for the nodes that read the weight as float."""
    if first.role.form is Form.CHANNELS and plan.mode is not Mode.QDQ:
        return plan.opset >= 13 and release_is(">=1.27")  # Earlier releases leave out the axis.
    return first.role.form is not Form.PRIVATE


def _groups_to_copy(plan: Plan, uses: Uses) -> list[list[Use]]:
    """Return the uses that need a copy of the weight, in groups that can share one."""
    as_weight = [use for use in uses.quantized if use.role.form is not Form.BIAS]
    if not as_weight:
        return []
    first, *later = as_weight
    with_first, others = [first], dict[object, list[Use]]()
    for use in later:
        if _can_share_form(plan, first, use):
            with_first.append(use)
        else:
            form = (use.position, use.slot) if use.role.form is Form.PRIVATE else use.role
            others.setdefault(form, []).append(use)
    is_read_as_float = uses.is_read_as_float or uses.is_output
    if is_read_as_float and not _can_dequantize_for_readers(plan, first):
        return [with_first, *others.values()]
    return list(others.values())


def _copy_weights(plan: Plan) -> None:
    for name, uses in shared_initializers(plan).items():
        for group in _groups_to_copy(plan, uses):
            copy = plan.add_variant(name, plan.names.fresh(name))
            for use in group:
                use.node.input[use.slot] = copy


def _probe_tied_weights() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = Gemm(x, w, a)  y = Gemm<transB = 1>(h, w, b) }"
    source = probing.model(text, w=(4, 6), a=(6,), b=(4,))
    return probing.differs(source, probing.static(source, per_channel=True))


TIED_WEIGHTS = Fix(
    name="tied-weights",
    fault="A shared weight is quantized for its first reader only, and is wrong for readers that need another axis or "
    "type.",
    probe=_probe_tied_weights,
    cure=(Step(PLAN, _copy_weights),),
)
