"""In dynamic quantization, the layers that compute a spectrogram stay float if it is then compressed, as by a Log.

Eight bits leave nothing of the quiet bands, and the compression makes those count as much as the loud ones. The layers
are the Fourier transform, which comes before a squaring, and the bank of filters, whose weights are not negative.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.exact_nodes import keep_exact
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.patching.fix import Fix, Step

_LAYERS = ("Conv", "Gemm", "MatMul")
_LINEAR = dataflow.MOVERS | {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "Sum",
    "Concat",
    "Pad",
    "Gather",
    "ReduceSum",
    "ReduceMean",
}
_BEFORE_A_LOG = _LINEAR | {"Sqrt", "Pow", "Clip", "Max", "Min", "Relu", "Where", "AveragePool"}


def _exponent(plan: Plan, node: NodeProto) -> float | None:
    values = plan.constant(node.input[1]) if walk.is_op(node, "Pow") else None
    return None if values is None or values.size != 1 else float(values.item())


def _compresses(plan: Plan, node: NodeProto) -> bool:
    return walk.is_op(node, "Log") or 0 < (_exponent(plan, node) or 0) < 0.5


def _takes_magnitude(plan: Plan, node: NodeProto) -> bool:
    is_square = walk.is_op(node, "Mul") and node.input[0] == node.input[1]
    return is_square or _exponent(plan, node) == 2 or walk.is_op(node, "Abs", "ReduceL2", "ReduceSumSquare")


def _is_filter_bank(plan: Plan, node: NodeProto) -> bool:
    """A weight that nodes compute is taken for one, as no trained layer has such a weight."""
    stored = (plan.constant(name) for name in node.input[:2])
    return all(values is None or values.min(initial=0) >= 0 for values in stored)


def _raw_signals(plan: Plan) -> set[str]:
    """Return the tensors that no activation function precedes."""
    found = {value.name for value in plan.graph.input} | dataflow.constants(plan.all_nodes, plan.initializers)
    for node in plan.all_nodes:
        floats = filter(plan.is_float, node.input)
        if (node.op_type in _LINEAR or node.op_type in _LAYERS) and found.issuperset(floats):
            found.update(node.output)
    return found


def _keep_float(plan: Plan) -> None:
    if plan.mode is not Mode.DYNAMIC:
        return
    powers = {node.input[0] for node in plan.all_nodes if _compresses(plan, node)}
    amplitudes, raw, chosen = set[str](), _raw_signals(plan) if powers else set(), list[NodeProto]()
    for node in reversed(plan.all_nodes if powers else []):
        is_layer, floats = node.op_type in _LAYERS, [name for name in node.input if plan.is_float(name)]
        is_magnitude = walk.is_op(node, "Sqrt") or _takes_magnitude(plan, node)  # It may be squared once more.
        if not powers.isdisjoint(node.output) or (is_magnitude and not amplitudes.isdisjoint(node.output)):
            if _takes_magnitude(plan, node):
                amplitudes.update(floats)
            elif node.op_type in _BEFORE_A_LOG:
                powers.update(floats)
            elif is_layer and _is_filter_bank(plan, node):
                powers.update(floats)
                chosen.append(node)
        if not amplitudes.isdisjoint(node.output):
            # A transform may have several stages. Behind an activation function, only the last layer is one.
            if node.op_type in _LINEAR or (is_layer and raw.issuperset(floats)):
                amplitudes.update(floats)
            if is_layer:
                chosen.append(node)
    keep_exact(plan, reversed(chosen), "it computes a spectrogram, whose quiet bands a Log would turn into noise")


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { a = Mul(x, sizes)  p = Mul(a, a)  m = MatMul(p, bank)  y = Log(m) }"
    source = probing.model(text, sizes=np.array([100, 1, 1, 1], np.float32), bank=np.eye(4, dtype=np.float32))
    return probing.differs(source, probing.dynamic(source))


LOG_SPECTRA = Fix(
    name="log-spectra",
    fault="Dynamic quantization of a spectrogram before a Log turns its quiet bands into noise.",
    probe=_probe,
    cure=(Step(PLAN, _keep_float),),
)
