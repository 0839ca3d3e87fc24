"""A weight that nodes need in different quantized forms gets a copy for each form.

Upstream quantizes an initializer once, for its first reader. That is wrong when, for example, one Gemm wants a scale
per row of it and another a scale per column.
"""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, Use, Uses, shared_initializers
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is


def _serves(plan: Plan, first: Use, later: Use) -> bool:
    """Whether the form made for one use is right for another."""
    made, needed = first.role, later.role
    if Form.PRIVATE in (made.form, needed.form):
        return first.position == later.position and not plan.request.per_channel  # An LSTM's two weights.
    if made.form is Form.CHANNELS or (needed.form is Form.CHANNELS and plan.mode is Mode.QDQ):
        return made == needed
    if plan.mode is not Mode.OPERATORS or made.form is Form.ACTIVATION or needed.form in (Form.WEIGHT, Form.CHANNELS):
        return True
    return bool(plan.quantizer.weight_qType == plan.quantizer.activation_qType)


def _float_readers_are_served(plan: Plan, first: Use) -> bool:
    """Whether the first quantized form can be dequantized for the nodes that read the weight as floats."""
    if first.role.form is Form.CHANNELS and plan.mode is not Mode.QDQ:
        return plan.opset >= 13 and release_is(">=1.27")  # Earlier releases leave out the axis.
    return first.role.form is not Form.PRIVATE


def _groups_to_copy(plan: Plan, uses: Uses) -> list[list[Use]]:
    """The uses that need a copy of the weight, in groups that can share one."""
    as_weight = [use for use in uses.quantized if use.role.form is not Form.BIAS]
    if not as_weight:
        return []
    first, *later = as_weight
    with_first, others = [first], dict[object, list[Use]]()
    for use in later:
        if _serves(plan, first, use):
            with_first.append(use)
        else:
            form = (use.position, use.slot) if use.role.form is Form.PRIVATE else use.role
            others.setdefault(form, []).append(use)
    is_read_as_float = uses.is_read_as_float or uses.is_output
    if is_read_as_float and not _float_readers_are_served(plan, first):
        return [with_first, *others.values()]
    return list(others.values())


def _copy_weights(plan: Plan) -> None:
    for name, uses in shared_initializers(plan).items():
        for group in _groups_to_copy(plan, uses):
            copy = plan.add_variant(name, plan.names.fresh(name))
            for use in group:
                use.node.input[use.slot] = copy


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = Gemm(x, w, a)  y = Gemm<transB = 1>(h, w, b) }"
    source = probing.model(text, w=(4, 6), a=(6,), b=(4,))
    return probing.differs(source, probing.static(source, per_channel=True))


TIED_WEIGHTS = Fix(
    name="tied-weights",
    fault="A weight with several roles or channel axes is quantized for one of them, and is wrong in the others.",
    probe=_probe,
    cure=(Step(PLAN, _copy_weights),),
)
