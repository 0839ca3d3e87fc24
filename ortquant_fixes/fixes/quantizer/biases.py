"""Fixes for biases that are left out by an empty name, shared by several layers, or lost by the optimizer."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH, PLAN
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.fixes.hosts.roles import Form, Use, Uses, shared_initializers
from ortquant_fixes.fixes.quantizer.int32_biases import INT32_MAX
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_named, remove_where, replace_own_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

# --- empty-bias ---
# ONNX lets a node leave out its bias by giving it an empty name. Upstream only counts the node's inputs and takes that
# name for a tensor, so the empty input is removed.


def _drop_empty_biases(model: ModelProto, request: Request) -> bool:
    if request.mode in (Mode.OPERATORS, Mode.DYNAMIC):
        for node in request.wanted_nodes(model):
            if node.op_type in ("Conv", "Gemm") and node.input[2:] == [""]:
                del node.input[2]
    return False


def _probe_empty_bias() -> bool:
    source = probing.model("g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) { y = Conv(x, w) }", w=(2, 2, 1, 1))
    source.graph.node[0].input.append("")
    return probing.differs(source, probing.dynamic(source))


EMPTY_BIAS = Fix(
    name="empty-bias",
    fault="A Conv or Gemm whose bias has an empty name crashes the quantizer, or gives an invalid model.",
    probe=_probe_empty_bias,
    cure=(Step(REWRITE, _drop_empty_biases),),
)


# --- bias-copies ---
# Each layer that shares a bias gets its own copy of it, under a name that is not in use.
#
# A bias is stored as int32 at the product of its layer's input scale and weight scale, so two layers cannot share one.
# Before 1.20.1 upstream gives them all the first layer's scale. Later releases make copies, but under names that may be
# taken, and they find each layer by its node's name, which is optional.


NameGenerator = Callable[[str, Container[str]], str]
_COPIES_BY_ITSELF = ">=1.20.1"
_name_generator: NameGenerator | None = None


def set_name_generator(generator: NameGenerator | None) -> None:
    """Name the copies of a shared bias with `generator(name, taken)`. Pass None to restore the default."""
    global _name_generator
    _name_generator = generator


class _NumberedNames:
    """Names a copy as upstream does, but skips names that are taken.

    The name is the bias's name followed by a number, one higher than any that follows it in an initializer's name.
    """

    def __init__(self, initializers: Iterable[str]) -> None:
        self.largest: dict[str, int] = {}
        for name in initializers:
            self._record(name)

    def _record(self, name: str) -> None:
        # Upstream reads the rest of a name with int(), which also takes signs, spaces and underscores.
        digits = re.match(r"[\d_+\s-]{0,40}", name[::-1])
        for cut in range(len(name) - (digits.end() if digits else 0), len(name)):
            with suppress(ValueError):
                self.largest[name[:cut]] = max(int(name[cut:]), self.largest.get(name[:cut], -1))

    def __call__(self, name: str, taken: Container[str]) -> str:
        number = self.largest.get(name, -1) + 1
        while f"{name}{number}" in taken:
            number += 1
        self._record(f"{name}{number}")
        return f"{name}{number}"


def _copy_namer(quantizer: Any, names: Names) -> Callable[[str], str]:
    """Return a function that names the copy of a bias, with the user's name generator if there is one."""
    generator = getattr(quantizer, "name_generator", None) or _name_generator
    generate = generator or _NumberedNames(tensor.name for tensor in quantizer.model.initializer())

    def name_copy(name: str) -> str:
        fresh = generate(name, names.taken)
        if not isinstance(fresh, str) or not fresh or fresh in names.taken:
            raise OrtQuantError(f"The name generator gave {fresh!r} for a copy of {name!r}. It must give a free name.")
        return fresh

    return name_copy


def _groups_to_copy(plan: Plan, name: str, uses: Uses) -> list[list[Use]]:
    """Return the uses of the initializer `name` that need a copy, in groups that can share one."""
    biases = [use for use in uses.quantized if use.role.form is Form.BIAS]
    has_other_role = len(biases) < len(uses.quantized)
    is_qdq = plan.mode is Mode.QDQ
    if is_qdq and name in plan.overrides:
        return []  # Upstream quantizes it as a weight, once for all.
    # In QDQ a bias that is also, say, an Add's operand is quantized as that alone, which serves every reader.
    becomes_int32 = not is_qdq or (plan.quantizer.quantize_bias and not has_other_role)
    upstream_copies_for_each = is_qdq and release_is(_COPIES_BY_ITSELF)
    if not (becomes_int32 or upstream_copies_for_each):
        return []
    groups: dict[object, list[Use]] = {}
    for use in biases:
        # Layers with the same input and weight have the same scale, and need no copies between them.
        key = use.position if upstream_copies_for_each else tuple(use.node.input[:2])
        groups.setdefault(key, []).append(use)
    is_needed_as_float = uses.is_read_as_float or has_other_role or (uses.is_output and not is_qdq)
    if becomes_int32 and is_needed_as_float:
        return list(groups.values())
    return list(groups.values())[1:]  # The first group keeps the original.


def _upstream_copies_correctly(plan: Plan, uses: Uses) -> bool:
    """Return whether upstream's own copies are right, which needs named nodes that all read the tensor as a bias."""
    are_named_biases = all(use.role.form is Form.BIAS and use.node.name for use in uses.quantized)
    return plan.mode is Mode.QDQ and release_is(_COPIES_BY_ITSELF) and are_named_biases and not uses.is_read_as_float


def _copy_biases(plan: Plan, only_where_upstream_fails: bool = False) -> None:
    """Give each layer that needs one its own copy of a shared bias.

    Upstream's own copying takes quadratic time, so it is normally done here. With `only_where_upstream_fails` it is
    left to upstream where that is right, because a subclass or a patch may expect to see it happen.
    """
    groups = []
    for name, uses in shared_initializers(plan).items():
        if not (only_where_upstream_fails and _upstream_copies_correctly(plan, uses)):
            groups += _groups_to_copy(plan, name, uses)
    if not groups:
        return
    name_copy = _copy_namer(plan.quantizer, plan.names)
    for group in sorted(groups, key=lambda group: group[0].position):
        source = group[0].node.input[group[0].slot]
        copy = plan.add_variant(source, name_copy(source))
        for use in group:
            use.node.input[use.slot] = copy


def _name_copy(proceed: Any, quantizer: Any, initializer: TensorProto) -> Any:
    """Give a copy that upstream makes a name that is not in use."""
    name = _copy_namer(quantizer, Names.of_values(quantizer.model.graph()))(initializer.name)
    copy = proceed(quantizer, initializer)
    if copy.name != name:
        log_change(BIAS_COPIES, [f"the copy of {initializer.name!r}"])
        copy.name = quantizer.model.initializer()[-1].name = name
    return copy


def _probe_bias_copies() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { b0 = Gemm(x, w, b)  y = Gemm(b0, v, b) }"
    source = probing.model(text, w=(4, 4), v=(4, 4), b=(4,))
    result = probing.static(source, reduce_range=True)
    return probing.differs(source, result) or len({n.input[2] for n in result.graph.node if n.op_type == "Gemm"}) < 2


_NAME_COPY = Patch(seams.qdq("_dup_initializer", "initializer"), _name_copy, _COPIES_BY_ITSELF)
BIAS_COPIES = Fix(
    name="bias-copies",
    fault="Layers that share a bias all get the first one's scale, or get a copy whose name is already in use.",
    probe=_probe_bias_copies,
    cure=(
        Step(PLAN, _copy_biases),
        _NAME_COPY,
    ),
    relies_on=(seams.QUANTIZER,),
    fallback=(Step(PLAN, partial(_copy_biases, only_where_upstream_fails=True)), _NAME_COPY),
    report='microsoft/onnxruntime: "Initializer duplication method in QDQQuantizer ignores existing value_info '
    'tensor with same name"',
)


# --- session-bias ---
# A float bias that an optimized session would lose is moved into an Add node of its own.
#
# The file keeps a bias in float with `QuantizeBias=False`, or if a Constant node gives it. From 1.21 on, the session's
# optimizer still rounds it to int32, at the input's scale times the weight's, and does not check that it fits. Some
# releases then also multiply it by a Gemm's `alpha`. The optimizer leaves an Add alone.


_BIASED_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_MISAPPLIES_ALPHA = "<1.28"


def _spatial_rank(node: NodeProto, pairs: Pairs) -> int:
    """Return the number of spatial axes of a convolution, or 0 if it is unknown."""
    weight = pairs.weight(node.input[1])
    return len(walk.attribute(node, "kernel_shape", ()) if weight is None else weight.dims[2:])


def _loses_its_bias(node: NodeProto, pairs: Pairs) -> bool:
    """Return whether the session's optimizer would overflow the node's float bias, or multiply it by `alpha`."""
    if not walk.is_op(node, *_BIASED_LAYERS) or walk.operand(node, 2) not in pairs.constants:
        return False
    if not pairs.is_rounded_next(node) and release_is(">=1.22"):
        return False
    input_scale, weight_scale = map(pairs.scale, node.input[:2])
    bias = weights.to_array(pairs.constants[node.input[2]])
    if input_scale is None or weight_scale is None or bias.ndim != 1 or weight_scale.size not in (1, bias.size):
        return False
    if node.op_type != "Gemm" and not _spatial_rank(node, pairs):
        return False
    has_alpha = walk.attribute(node, "alpha", 1.0) != 1
    if has_alpha and release_is(_MISAPPLIES_ALPHA) and all(map(pairs.has_eight_bits, node.input[:2])):
        return True
    with np.errstate(all="ignore"):  # As the session computes it, in the model's own float type.
        steps = bias / (input_scale.ravel() * weight_scale.ravel())
    return not (np.abs(steps.astype(np.float64)) <= INT32_MAX).all()


def _with_separate_bias(graph: GraphProto, node: NodeProto, pairs: Pairs, names: Names) -> list[NodeProto]:
    """Take the bias out of the node, and return the node with the Add that follows it."""
    bias = weights.to_array(pairs.constants[node.input[2]])
    if node.op_type == "Gemm":
        bias = bias * bias.dtype.type(walk.attribute(node, "beta", 1.0))
    else:
        bias = bias.reshape(-1, *[1] * _spatial_rank(node, pairs))
    added = names.fresh(f"{node.input[2]}_added")
    graph.initializer.append(weights.from_array(bias, added))
    result = node.output[0]
    node.output[0] = names.fresh(f"{result}_without_bias")
    del node.input[2]
    return [node, helper.make_node("Add", [node.output[0], added], [result])]


def _separate_biases(plan: Plan) -> None:
    if plan.mode is not Mode.QDQ:
        return
    if plan.quantizer.quantize_bias and not any(node.op_type == "Constant" for node in plan.graph.node):
        return
    graph, pairs = plan.graph, Pairs(plan.graph)
    biases = {node.output[0]: node.input[2] for node in graph.node if _loses_its_bias(node, pairs)}
    if not biases:
        return
    separated = partial(_with_separate_bias, graph, pairs=pairs, names=Names.of_values(graph))
    replace_own_nodes(graph, lambda node: node.output[0] in biases, separated)
    unread = set(biases.values()) - walk.read_names(graph) - {value.name for value in graph.input}
    remove_named(graph.initializer, unread)
    remove_where(graph.node, lambda node: node.output[0] in unread)


def _probe_session_bias() -> bool:
    text = "g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { y = Conv(x, w, b) }"
    source = probing.model(text, w=np.full((1, 1, 1, 1), 1e-9, np.float32), b=np.array([3], np.float32))
    unsigned = seams.upstream().QuantType.QUInt8  # For signed weights upstream widens the scale itself.
    result = probing.static(
        source, activation_type=unsigned, weight_type=unsigned, extra_options={"QuantizeBias": False}
    )
    return probing.differs(source, result, optimize=True)


SESSION_BIAS = Fix(
    name="session-bias",
    fault="A default session rounds a float bias to int32 itself, and loses it if it overflows.",
    releases=">=1.21",
    probe=_probe_session_bias,
    cure=(Step(FINISH, _separate_biases),),
)
