"""Fixes for signal processing inside a model, which needs more than 8 bits: sinusoidal embeddings and spectrograms."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.exact_nodes import READ_UNROUNDED, keep_exact
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import dataflow, layers, walk
from ortquant_fixes.patching.fix import Fix, Step

# --- large-angles ---
# The angles before a Sin or Cos stay float where rounding would move them by a sizeable part of a period.
#
# A diffusion model's time step of up to 1,000 is rounded in steps of 4, so its sine is noise. Small angles, as in most
# sine activations, are quantized as usual.


_LAYERS = ("Conv", "Gemm", "MatMul")
# A layer with at most this many inputs multiplies coordinates or a time by frequencies, and those are unbounded.
_MOST_COORDINATES = 4
_LARGEST_STEP = 0.25  # In radians. Rounding in such steps leaves a sine an SQNR of 23 dB.
_LARGEST_GAIN = 16  # Without samples: a layer's inputs of about 1, rounded to 8 bits, then give an error of 0.1.
_LEAST_FREQUENCY_RATIO = 100


def _error_gain(plan: Plan, node: NodeProto) -> float:
    """Return by how much a node with a constant operand enlarges an error in its other input."""
    for slot, name in enumerate(node.input[:2] if node.op_type in ("Mul", "Div", *_LAYERS) else ()):
        if (values := plan.constant(name)) is None or not values.size:
            continue
        sizes = np.abs(values, dtype=np.float32)
        if node.op_type == "Div":
            return 1 / float(sizes.min()) if slot and sizes.min() else 1
        if node.op_type == "Mul":
            return float(sizes.max())
        return float(np.sqrt(np.square(sizes).mean() * layers.fan_in(node, values.shape, slot)))
    return 1


def _has_frequencies(plan: Plan, node: NodeProto) -> bool:
    """Return whether a node multiplies a few numbers by a table of frequencies."""
    for slot, name in enumerate(node.input[:2] if node.op_type in ("Mul", "Div", *_LAYERS) else ()):
        if (values := plan.constant(name)) is None or not values.size:
            continue
        if node.op_type in _LAYERS:
            fan_in = layers.fan_in(node, values.shape, slot)
            return fan_in == 1 or (plan.mode is Mode.DYNAMIC and fan_in <= _MOST_COORDINATES)
        is_falling_or_rising = len(set(np.sign(np.diff(values.ravel())))) == 1
        return is_falling_or_rising and bool(0 < values.min() * _LEAST_FREQUENCY_RATIO <= values.max())
    return False


def _is_too_coarse(plan: Plan, node: NodeProto, gain: float) -> bool:
    """Return whether quantizing a node gives too large an error in the angle, which is `gain` times its own error."""
    if node.op_type == "Gather" and (table := plan.constant(node.input[0])) is not None:
        return 2 * gain * float(np.abs(table).max(initial=0)) / 255 > _LARGEST_STEP
    if plan.mode is Mode.DYNAMIC:
        return node.op_type in _LAYERS and gain * _error_gain(plan, node) > _LARGEST_GAIN
    extremes, steps = plan.extremes(node.output[0]), plan.request.activation_steps
    return bool(extremes and steps and gain * (max(extremes[1], 0) - min(extremes[0], 0)) / steps > _LARGEST_STEP)


def _keep_angles_exact(plan: Plan) -> None:
    sines = [node for node in plan.all_nodes if walk.is_op(node, "Sin", "Cos")]
    gains, path, culprits = {node.input[0]: 1.0 for node in sines}, list[NodeProto](), list[NodeProto]()
    for node in reversed(plan.all_nodes if sines else []):
        gain = max(gains.get(name, 0) for name in node.output)
        is_followed = node.op_type in dataflow.ARITHMETIC or node.op_type in ("CumSum", "Mod", "Gather")
        if not gain or not (is_followed or node.op_type in _LAYERS) or not plan.is_float(node.output[0]):
            continue
        has_frequencies = _has_frequencies(plan, node)
        if is_culprit := has_frequencies or _is_too_coarse(plan, node, gain):
            culprits.append(node)
        if is_followed or is_culprit:
            path.insert(0, node)
        if is_followed or has_frequencies:  # Any other layer ends the search.
            gain *= _error_gain(plan, node)
            gains.update({name: max(gain, gains.get(name, 0)) for name in node.input})
    results = [node.output[0] for node in culprits]
    exact = dataflow.upstream(path, results, dataflow.AllBut()) | dataflow.downstream(path, results, dataflow.AllBut())
    nodes = [node for node in path if node.output[0] in exact] + [node for node in sines if node.input[0] in exact]
    keep_exact(plan, nodes, "it computes angles for a Sin or Cos, which 8 bits cannot hold")


def _probe_large_angles() -> bool:
    text = "g (float[8, 1] x) => (float[8, 4] y) { angles = MatMul(x, rates)  y = Sin(angles) }"
    source = probing.model(text, rates=np.array([[1000, 700, 500, 300]], np.float32))
    return probing.differs(source, probing.dynamic(source))


LARGE_ANGLES = Fix(
    name="large-angles",
    fault="Large angles, as in the embedding of a time step, are rounded to noise before their Sin or Cos.",
    probe=_probe_large_angles,
    cure=(Step(PLAN, _keep_angles_exact), READ_UNROUNDED),
)


# --- log-spectra ---
# In dynamic quantization, the layers that compute a spectrogram stay float if a Log or a small power follows.
#
# Eight bits round the quiet frequency bands to noise, and the Log makes those count as much as the loud ones. The
# layers in question are the Fourier transform, which comes before a squaring, and the filter bank, whose weights are
# not negative.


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
    """Return whether a layer's weight has no negative values, or is computed by nodes, which a trained one is not."""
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


def _keep_spectrograms_float(plan: Plan) -> None:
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


def _probe_log_spectra() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { a = Mul(x, sizes)  p = Mul(a, a)  m = MatMul(p, bank)  y = Log(m) }"
    source = probing.model(text, sizes=np.array([100, 1, 1, 1], np.float32), bank=np.eye(4, dtype=np.float32))
    return probing.differs(source, probing.dynamic(source))


LOG_SPECTRA = Fix(
    name="log-spectra",
    fault="Dynamic quantization of a spectrogram before a Log turns its quiet bands into noise.",
    probe=_probe_log_spectra,
    cure=(Step(PLAN, _keep_spectrograms_float),),
)
