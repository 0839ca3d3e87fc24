"""MinMax calibration that takes each tensor's minimum and maximum with numpy, as long as the activations are small.

Upstream augments the graph with four nodes per tensor. On a large graph of small tensors, building and loading that
graph costs far more than running it. Here the session returns the tensors themselves. That holds all of a sample's
activations in memory at once, so the first sample that may be too large switches to the augmented graph after all.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, ValueInfoProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import calibration
from ortquant_fixes.fixes.hosts.calibration import MINMAX_SHORTCUT, SESSION_OPTIONS, Extremes, Feed
from ortquant_fixes.fixes.hosts.job import job_of
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.exposing import expose, expose_in_sequences
from ortquant_fixes.graph.types import Dim, dims_of
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Fix, Kind, Patch, Step

# The most values, over all calibrated tensors, that one sample may bring into memory: 32 MiB of float32.
_MOST_ELEMENTS = 2**23
# For each value that it computes, onnxruntime scans all outputs. So more than these are packed into sequences.
_FEW_OUTPUTS = 2048
_SEQUENCE_OPSET = 11  # The first with SequenceConstruct.


class _JoinedSession:
    """Runs like a session whose outputs include the tensors in the sequences."""

    def __init__(self, session: Any, sequences: dict[str, list[str]]) -> None:
        self.session = session
        self.sequences = sequences  # For each sequence output, the names of its tensors.

    def run(self, outputs: Sequence[str], feed: Any) -> list[Any]:
        fetched = [value.name for value in self.session.get_outputs()]
        found = dict(zip(fetched, self.session.run(fetched, feed), strict=True))
        for sequence, names in self.sequences.items():
            found.update(zip(names, found[sequence], strict=True))
        return [found[name] for name in outputs]


class _DirectMinMax:
    """Takes the place of a calibrator's augmented graph and of its session."""

    def __init__(self, calibrator: Any, weights: Weights) -> None:
        selected, infos = calibrator.select_tensors_to_calibrate(calibrator.model)
        self.weights = weights
        self.names = sorted(selected)
        self.widths = dict.fromkeys(self.names, 1)
        self.session: Any = None
        self.augmented_outputs: list[str] | None = None  # Set once we have switched to the augmented graph.
        # How many tensors have each shape. A tensor of unknown rank counts as one axis of unknown size.
        shapes = (dims_of(infos[name].type) for name in selected)
        self.shape_counts = Counter((None,) if dims is None else tuple(dims) for dims in shapes)
        self.input_dims = {value.name: dims_of(value.type) or () for value in calibrator.model.graph.input}

    def extremes(self, calibrator: Any, feed: Feed) -> Extremes:
        if self.augmented_outputs is None:
            if self._activation_size(feed) <= _MOST_ELEMENTS:
                return self._reduce_with_numpy(calibrator, feed)
            self.session = None  # Free it before the next one is opened.
            calibrator.augment_graph()
            added = calibrator.model.graph.output[calibrator.num_model_outputs :]
            self.augmented_outputs = [value.name for value in added]
            self.session = self._open_session(calibrator, added)
        return calibration.reduced_extremes(self.session, self.augmented_outputs, feed)

    def _open_session(self, calibrator: Any, outputs: Iterable[ValueInfoProto]) -> Any:
        """Return a session whose `run` can give these tensors. The calibrator's model is not edited."""
        wanted = {value.name: value.type.tensor_type.elem_type for value in outputs}
        model = copy_of(calibrator.model)
        del model.graph.output[calibrator.num_model_outputs :]
        if len(wanted) <= _FEW_OUTPUTS or (walk.default_opset(model) or 0) < _SEQUENCE_OPSET:
            expose(model.graph, wanted)
            return calibration.open_session(calibrator, self.weights.stage(model))
        sequences = expose_in_sequences(model.graph, wanted)
        return _JoinedSession(calibration.open_session(calibrator, self.weights.stage(model)), sequences)

    def _activation_size(self, feed: Feed) -> float:
        """Return how many values the calibrated tensors have for this sample, or infinity if that is unknown."""
        symbol_sizes: dict[Any, float] = {}
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                symbol_sizes.update(zip(self.input_dims.get(name, ()), value.shape, strict=False))
        symbol_sizes.pop(None, None)  # Two axes without a name need not have the same size.

        def size_of(dim: Dim) -> float:
            return dim if isinstance(dim, int) and dim >= 0 else symbol_sizes.get(dim, math.inf)

        return sum(count * math.prod(map(size_of, dims)) for dims, count in self.shape_counts.items())

    def _reduce_with_numpy(self, calibrator: Any, feed: Feed) -> Extremes:
        if self.session is None:
            infos = walk.value_infos(calibrator.model.graph)
            self.session = self._open_session(calibrator, (infos[name] for name in self.names))
        tensors = calibration.run(self.session, self.names, feed)
        sizes = np.array([tensor.size for tensor in tensors], np.intp)
        low, high = np.full(len(tensors), np.inf, np.float32), np.full(len(tensors), -np.inf, np.float32)
        has_values = sizes > 0
        if has_values.any():
            # One call for all tensors: on small ones, the overhead of a numpy call is most of its time.
            joined = np.concatenate(tensors, axis=None)
            starts = (sizes.cumsum() - sizes)[has_values]
            low[has_values], high[has_values] = np.fmin.reduceat(joined, starts), np.fmax.reduceat(joined, starts)
        return Extremes(self.widths, low, high)


def _has_float16(model: ModelProto) -> bool:
    """Return whether a tensor is float16. The CPU rounds one only when it is an output, which would move ranges."""
    values = (*model.graph.input, *model.graph.value_info, *model.graph.output)
    return any(value.type.tensor_type.elem_type == TensorProto.FLOAT16 for value in values)


def _postpone_graph(proceed: Any, calibrator: Any) -> None:
    """Skip `augment_graph` the first time. A second call is `_DirectMinMax` asking for the graph after all.

    This happens only inside `quantize_static`: a caller who builds a calibrator may use its graph and its session.
    """
    job = job_of(calibrator)
    if (
        job
        and job.light_path
        and "_ortquant_direct" not in vars(calibrator)
        and not getattr(calibrator, "per_channel", False)
        and not _has_float16(calibrator.model)
    ):
        calibrator._ortquant_direct = _DirectMinMax(calibrator, job.weights)
    else:
        proceed(calibrator)


def _skip_session(proceed: Any, calibrator: Any) -> None:
    """Open no session for a calibrator that takes the shortcut, which opens its own once it has seen a sample."""
    if getattr(calibrator, "_ortquant_direct", None) is None:
        proceed(calibrator)


def _shortcut(calibrator: Any, feed: Feed) -> Extremes | None:
    direct: _DirectMinMax | None = getattr(calibrator, "_ortquant_direct", None)
    return None if direct is None else direct.extremes(calibrator, feed)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    written = len(probing.static(source).graph.node)
    return probing.calls(lambda: probing.static(source), "make_node") > written


DIRECT_MINMAX = Fix(
    name="direct-minmax",
    kind=Kind.SPEED,
    fault="MinMax calibration runs four more nodes for each tensor, however small.",
    probe=_probe,
    cure=(
        Step(MINMAX_SHORTCUT, _shortcut),
        Patch(seams.MINMAX_AUGMENT, _postpone_graph),
        Patch(seams.CALIBRATOR_SESSION, _skip_session),
    ),
    relies_on=(seams.CALIBRATION,),
    needs=("quantize-weights", "minmax-fold"),
)


# run-order: Have a calibration session run its nodes in the order in which the model lists them. In that order each
# tensor's minimum and maximum are taken as soon as it is computed, and it can then be freed. In the default order,
# onnxruntime computes all of a sample's activations first.

_FILE_ORDER = onnxruntime.ExecutionOrder.PRIORITY_BASED


def _free_early(settings: Any) -> bool:
    settings.execution_order = _FILE_ORDER
    # A memory pattern is a second block for all activations, and planning it takes quadratic time.
    settings.enable_mem_pattern = False
    return True


def _probe_run_order() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    with probing.saved(source) as (path, augmented):
        calibrator = seams.upstream().create_calibrator(path, augmented_model_path=augmented)
    return bool(calibrator.infer_session.get_session_options().execution_order != _FILE_ORDER)


RUN_ORDER = Fix(
    name="run-order",
    kind=Kind.SPEED,
    fault="MinMax calibration computes all of a sample's activations before it reduces and frees any.",
    probe=_probe_run_order,
    cure=(Step(SESSION_OPTIONS, _free_early),),
    relies_on=(seams.CALIBRATION,),
)
