"""Measure the lowest value, the highest value and the size of some tensors, for each of a few samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from ortquant_fixes.accuracy.check import open_runner
from ortquant_fixes.accuracy.ruin import lower_quantile
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Dataflow, Scope
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.exposing import expose, lift
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.sessions import Feed

# A sample that reaches this many times as far as a usual one takes two of the eight bits from all the others.
_STRETCH = 4


class SampleExtremes(NamedTuple):
    """Each array has a value for every sample in which the tensor had any."""

    lows: NDArray[Any]
    highs: NDArray[Any]
    sizes: NDArray[Any]

    def whole_range(self) -> tuple[float, float]:
        return float(self.lows.min()), float(self.highs.max())

    def usual_range(self) -> tuple[float, float]:
        """Return the range of all samples but the few that stretch it."""
        reach = np.maximum(self.highs, -self.lows)
        usual = reach <= _STRETCH * lower_quantile(reach, 0.75)
        return float(self.lows[usual].min()), float(self.highs[usual].max())

    def is_stretched(self, low: float, high: float) -> bool:
        """Return whether a calibrated range is far wider than the usual samples need."""
        usual_low, usual_high = self.usual_range()
        return max(high, -low) > _STRETCH * max(usual_high, -usual_low) > 0


def _summary(scope: Scope, name: str, names: Names) -> list[str]:
    """Add the nodes that give the three figures, and return their names in the main graph."""
    values, low, high, count, size = (names.fresh("summary") for _ in range(5))
    scope.graph.node.extend(
        [
            helper.make_node("Cast", [name], [values], to=TensorProto.FLOAT),
            helper.make_node("ReduceMin", [values], [low], keepdims=0),
            helper.make_node("ReduceMax", [values], [high], keepdims=0),
            helper.make_node("Size", [values], [count]),
            helper.make_node("Cast", [count], [size], to=TensorProto.FLOAT),
        ]
    )
    return [lift(scope, each, TensorProto.FLOAT, names) for each in (low, high, size)]


def _is_outside_loops(scope: Scope) -> bool:
    return scope.owner is None or (scope.owner.is_op("If") and _is_outside_loops(scope.owner.scope))


def extremes(
    model: ModelProto, wanted: Collection[str], feeds: Iterable[Feed], weights: Weights
) -> dict[str, SampleExtremes]:
    """Return the extremes of those wanted tensors that the samples reach. Names must be unique among the graphs."""
    flow = Dataflow(copy_of(model))
    names, summaries = Names.of_values(flow.model.graph), {}
    for scope in filter(_is_outside_loops, flow.scopes):
        for name in sorted(walk.defined_names(scope.graph).intersection(wanted)):
            summaries[name] = _summary(scope, name, names)
    fetched = [each for three in summaries.values() for each in three]
    if not fetched:
        return {}
    expose(flow.model.graph, fetched)
    runner, found = open_runner(flow.model, weights, "the float model", sessions.NONE), defaultdict(list)
    for feed in progress(feeds, "Measuring ranges"):
        results = runner.run(feed, fetched)
        for name, three in summaries.items():
            figures = np.concatenate([results[each].ravel() for each in three])
            if figures.size and figures[2] and np.isfinite(figures).all():
                found[name].append(figures)
    return {name: SampleExtremes(*np.transpose(figures)) for name, figures in found.items()}
