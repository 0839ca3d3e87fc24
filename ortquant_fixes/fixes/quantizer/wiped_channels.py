"""Use per-channel, weight-only quantization for layers whose weights have outlier channels.

By default, dynamic quantization gives each weight one scale. If a few channels are much larger than the rest, most
channels round to almost zero ("are wiped out"). Such a weight is stored in int8 with a scale per channel, and its layer
computes in float. There are no calibration samples, so the decision rests on the weights alone.

A Conv with such channels has equally uneven activations in the layers around it, so all of the model's Convs are
treated alike. Each matrix is judged by itself, along both axes. Its rows differ if each input feature has its own unit,
and no integer kernel takes a scale per row.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.exact_nodes import is_callers_choice
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, roles
from ortquant_fixes.graph import dataflow, layers, walk, weights
from ortquant_fixes.graph.dataflow import Array, Dataflow
from ortquant_fixes.passes.weight_only import store_weights
from ortquant_fixes.patching.fix import Fix, Step

# If the largest channel is this many times the median one, the median channel keeps only 4 of its 8 bits.
_MOST_CONV_SPREAD = 16
# Matrices are judged by each channel's mean magnitude, because single outliers are common and far less harmful. This
# maps a quantile of the channels to the most that the largest one may exceed it by. In the layers and embedding rows of
# nine trained transformers, that ratio is at most 22 for the median and 27 for the lower quartile.
_LIMITS = {0.5: 48, 0.25: 96}
# The columns of position embeddings reach a ratio of 153, which is harmless beside the larger token embeddings.
_TABLE_COLUMN_LIMITS = {0.5: 256}
# A layer that reads the model's input needs each of its rows, so there the smallest one counts too.
_FEATURE_LIMITS = {**_LIMITS, 0: 256}
_VALUES_PER_CHANNEL = 256  # Enough to estimate a mean.


def _spread(sizes: Array, quantile: float = 0.5) -> float:
    """Return how many times larger the largest channel is than a quantile of them all."""
    sizes = sizes[sizes > sizes.max(initial=0) * 1e-9].astype(np.float64)  # A pruned channel has nothing to lose.
    return float(sizes.max() / np.quantile(sizes, quantile)) if sizes.size else 1


def _mean_sizes(matrix: Array, axis: int) -> Array:
    channels = np.moveaxis(matrix, axis, 0)
    sample = channels[:, :: max(1, channels.shape[1] // _VALUES_PER_CHANNEL)]
    return np.asarray(np.abs(sample).reshape(len(sample), -1).mean(1, dtype=np.float32))


def _wipes_conv_channels(values: Array) -> bool:
    ranges = np.abs(values).max(tuple(range(1, values.ndim)), initial=0)
    return _spread(ranges[ranges > float(ranges.max(initial=0)) * 1e-6]) > _MOST_CONV_SPREAD


def _wiped_axes(node: NodeProto, matrix: Array, reads_features: bool) -> list[int]:
    """Return the axes along which a MatMul's or Gather's weight needs scales, the more unequal one first."""
    outputs = layers.channel_axis(node, matrix.ndim)
    inputs = matrix.ndim - 2 if node.op_type == "MatMul" else 1 - outputs
    input_limits = _TABLE_COLUMN_LIMITS if node.op_type == "Gather" else _FEATURE_LIMITS if reads_features else _LIMITS

    def excess(values: Array, axis: int) -> float:
        sizes, limits = _mean_sizes(values, axis), input_limits if axis == inputs else _LIMITS
        return max(_spread(sizes, quantile) / limit for quantile, limit in limits.items())

    (worst, first), (_, second) = sorted(((excess(matrix, axis), axis) for axis in (outputs, inputs)), reverse=True)
    if not worst > 1:
        return []
    sizes = np.abs(matrix).max(tuple(axis for axis in range(matrix.ndim) if axis != first), keepdims=True)
    return [first, second] if excess(matrix / np.where(sizes, sizes, 1), second) > 1 else [first]


def _refuses_channels(plan: Plan) -> bool:
    """Return whether the caller passed `per_channel=False` explicitly."""
    job = RUNNING_JOB.get()
    return job is not None and "per_channel" in job.request.passed and not plan.request.per_channel


def _conv_axes(plan: Plan) -> dict[str, int]:
    """Return axis 0 for every Conv if any of them has outlier channels, or else nothing."""
    convs = [node for node in plan.wanted if walk.is_op(node, "Conv")]
    convs = [node for node in convs if plan.float_initializer(node.input[1]) and node.input[1] not in plan.overrides]
    culprit = next((n for n in convs if _wipes_conv_channels(weights.to_array(plan.initializers[n.input[1]]))), None)
    if culprit is None:
        return {}
    cause = f"One scale would wipe out most channels of the {walk.describe(culprit)}"
    if _refuses_channels(plan):
        plan.note(cause, "the result is likely ruined. Leave out per_channel=False")
        return {}
    plan.note(cause, "Conv nodes get int8 weights per channel, and compute in float")
    return {plan.key(node): 0 for node in convs}


def _matrix_axes(plan: Plan) -> dict[str, int]:
    """Return the axis of the scales for each node whose matrix is to be stored in int8 per channel.

    A node whose matrix would need scales along both axes is kept in float.
    """
    given = (value.name for value in plan.graph.input if value.name not in plan.initializers)
    features, found = dataflow.downstream(plan.all_nodes, given, dataflow.MOVERS | {"Concat"}), {}
    for node in [node for node in plan.wanted if walk.is_op(node, "MatMul", "Gather")]:
        slot = 0 if node.op_type == "Gather" else 1
        tensor, role = plan.float_initializer(node.input[slot]), roles(plan, node).get(slot)
        if not tensor or not role or tensor.name in plan.overrides or is_callers_choice(plan, node):
            continue
        if len(tensor.dims) < 2 or 0 in tensor.dims or (len(tensor.dims) > 2 and not slot):
            continue
        matrix = weights.to_array(tensor)
        if not np.isfinite([matrix.min(), matrix.max()]).all():
            continue
        axes = _wiped_axes(node, matrix, node.input[0] in features)
        if not axes or (role.form is Form.CHANNELS and axes == [role.axis]):
            continue
        if len(axes) > 1 or _refuses_channels(plan):
            plan.keep_float(node, "the rows or columns of its weight differ by orders of magnitude")
        else:
            what = "Computing in float from int8 weights per channel, as rows or columns differ by orders of magnitude"
            plan.note(what, walk.describe(node))
            found[plan.key(node)] = axes[0]
    return found


def _store_per_channel(plan: Plan) -> None:
    if plan.mode is not Mode.DYNAMIC or not (axes := _conv_axes(plan) | _matrix_axes(plan)):
        return
    flow = Dataflow(plan.model, overridable=False)
    nodes = (node for scope in flow.scopes for node in scope.nodes if plan.request.wants(node.proto))
    found = {plan.key(node.proto): weight for node in nodes if (weight := layers.weight_of(node))}
    # A layer that is tied to one of these weights reads the same integers, so that the floats can go.
    tied = {found[key].stored: axis for key, axis in axes.items() if key in found}
    chosen = [(weight, axes.get(key, tied[weight.stored])) for key, weight in found.items() if weight.stored in tied]
    stored = store_weights(flow, chosen)
    plan.float_nodes |= stored.layers | stored.added
    plan.names.taken.update(*map(walk.defined_names, walk.graphs(plan.graph)))
    plan.refresh()


def _probe() -> bool:
    sizes = np.array([1000, 1, 1, 1], np.float32).reshape(4, 1, 1)
    weight = np.random.default_rng(0).standard_normal((4, 4, 1)).astype(np.float32) * sizes
    text = "g (float[1, 4, 8] x) => (float[1, 4, 8] y) { c = Conv(x, w)  y = Div(c, sizes) }"
    source = probing.model(text, w=weight, sizes=sizes.reshape(4, 1))
    return probing.differs(source, probing.dynamic(source))


WIPED_CHANNELS = Fix(
    name="wiped-channels",
    fault="Dynamic quantization gives a weight one scale, so a few outlier channels, rows or columns make the rest "
    "round to 0.",
    probe=_probe,
    cure=(Step(PLAN, _store_per_channel),),
)
