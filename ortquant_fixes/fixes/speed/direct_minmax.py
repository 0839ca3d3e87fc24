"""Where a sample's activations are small, numpy finds their extremes sooner than four more nodes per tensor do."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import calibration
from ortquant_fixes.fixes.hosts.calibration import MINMAX_SHORTCUT, Extremes, Feed
from ortquant_fixes.fixes.hosts.job import job_of
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.fixes.speed.joined_outputs import session_for
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Fix, Kind, Patch, Step

_MOST_ELEMENTS = 2**23


class _Direct:
    """Stands in for the augmented graph until a sample comes that may be too large."""

    def __init__(self, calibrator: Any, weights: Weights) -> None:
        selected, infos = calibrator.select_tensors_to_calibrate(calibrator.model)
        self.weights, self.names, self.session = weights, sorted(selected), None
        self.reduced: list[str] | None = None  # The outputs of the augmented graph, once that is in use.
        self.widths = dict.fromkeys(self.names, 1)
        shapes = (dims_of(infos[name].type) for name in selected)
        self.shapes = Counter((None,) if dims is None else tuple(dims) for dims in shapes)
        self.inputs = {value.name: dims_of(value.type) or () for value in calibrator.model.graph.input}

    def session_for(self, calibrator: Any, values: Iterable[ValueInfoProto]) -> Any:
        def open_session(model: ModelProto) -> Any:
            return calibration.open_session(calibrator, self.weights.stage(model))

        wanted = {value.name: value.type.tensor_type.elem_type for value in values}
        return session_for(calibrator.model, calibrator.num_model_outputs, wanted, open_session)

    def fits(self, feed: Feed) -> bool:
        sizes: dict[Any, float] = {}
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                sizes.update(zip(self.inputs.get(name, ()), value.shape, strict=False))
        sizes.pop(None, None)
        total = sum(
            count * math.prod(d if isinstance(d, int) and d >= 0 else sizes.get(d, math.inf) for d in dims)
            for dims, count in self.shapes.items()
        )
        return total <= _MOST_ELEMENTS

    def extremes(self, calibrator: Any, feed: Feed) -> Extremes:
        if self.session is None:
            infos = walk.value_infos(calibrator.model.graph)
            self.session = self.session_for(calibrator, (infos[name] for name in self.names))
        values = calibration.run(self.session, self.names, feed)
        sizes = np.array([value.size for value in values], np.intp)
        low, high = np.full(len(values), np.inf, np.float32), np.full(len(values), -np.inf, np.float32)
        if (filled := sizes > 0).any():
            flat, starts = np.concatenate(values, axis=None), (sizes.cumsum() - sizes)[filled]
            low[filled], high[filled] = np.fmin.reduceat(flat, starts), np.fmax.reduceat(flat, starts)
        return Extremes(self.widths, low, high)


def _postpone_graph(proceed: Any, calibrator: Any) -> None:
    """Only inside `quantize_static`: a client that owns a calibrator may use its graph and its session."""
    job = job_of(calibrator)
    if (
        job
        and job.light_path
        and "_ortquant_direct" not in vars(calibrator)
        and not getattr(calibrator, "per_channel", False)
    ):
        calibrator._ortquant_direct = _Direct(calibrator, job.weights)
    else:
        proceed(calibrator)


def _postpone_session(proceed: Any, calibrator: Any) -> None:
    if getattr(calibrator, "_ortquant_direct", None) is None:
        proceed(calibrator)


def _shortcut(calibrator: Any, feed: Feed) -> Extremes | None:
    direct: _Direct | None = getattr(calibrator, "_ortquant_direct", None)
    if direct is None:
        return None
    if direct.reduced is None:
        if direct.fits(feed):
            return direct.extremes(calibrator, feed)
        direct.session = None
        calibrator.augment_graph()
        results = calibrator.model.graph.output[calibrator.num_model_outputs :]
        direct.reduced, direct.session = [value.name for value in results], direct.session_for(calibrator, results)
    return calibration.reduced_extremes(direct.session, direct.reduced, feed)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    written = len(probing.static(source).graph.node)
    return probing.calls(lambda: probing.static(source), "make_node") > written


FIX = Fix(
    name="direct-minmax",
    kind=Kind.SPEED,
    fault="MinMax calibration runs four more nodes for each tensor, however small.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Step(MINMAX_SHORTCUT, _shortcut),
        Patch(seams.MINMAX_AUGMENT, _postpone_graph),
        Patch(seams.CALIBRATOR_SESSION, _postpone_session),
    ),
    relies_on=(seams.CALIBRATION,),
    needs=("quantize-weights", "minmax-fold"),
)
