"""Learn from the float model's outputs on a few samples how to read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortquant_fixes.accuracy.pairing import DecoderPair, as_array
from ortquant_fixes.accuracy.reference import Outputs, Reference
from ortquant_fixes.accuracy.ruin import Judge
from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.measure.metrics import METRICS, Metric
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.measure.tasks.detections import Detections
from ortquant_fixes.measure.tasks.reading import Evidence, Reading, TargetSettings, are_probabilities
from ortquant_fixes.runtime.sessions import Feed

LAYOUT_SAMPLES, _MOST_BYTES = 16, 2**26


@dataclass
class OutputLayout:
    """Says how each output is scored. A key is the name of an output, or `output[part]`."""

    task: Metric | None = None  # The metric of the readings.
    readings: Sequence[Reading] = ()
    judge: Judge = field(default_factory=lambda: Judge([]))
    assumptions: list[str] = field(default_factory=list)
    answerless: set[str] = field(default_factory=set)  # Boxes and maps, which have no top-1.
    small: set[str] = field(default_factory=set)  # Outputs from -1 to 1, whose large rows keep their weight.
    read: set[str] = field(default_factory=set)  # The outputs that a task metric scores.


def _is_map(shape: tuple[int, ...]) -> bool:
    return len(shape) > 3 and shape[2] > 1 and sum(size > 1 for size in shape[1:]) > 1


def _settle_answers(evidence: Evidence, settings: TargetSettings, keys: Sequence[str]) -> list[str]:
    """Apply the target's `threshold` and `axis`. Return a sentence for each output that is not read as usual."""
    pairing, assumptions = evidence.pairing, []
    if "threshold" in settings:
        pairing.thresholds = dict.fromkeys(keys, settings.number("threshold", 0))
    if "axis" in settings:
        settings.index("axis", max(evidence.example(name).ndim for name in evidence.outputs), None)
        pairing.set_class_axis(int(settings["axis"]))
    for name in (key for key in keys if key in evidence.outputs):
        axis = evidence.class_axis(name, TargetSettings())
        if axis is None and name in pairing.thresholds:
            assumptions.append(
                f"Each number of {name!r} is a yes or a no, with threshold={pairing.thresholds[name]:g}."
            )
        elif axis is not None and axis < evidence.example(name).ndim - 1:
            assumptions.append(f"The classes of {name!r} are read with axis={axis}.")
    return assumptions


def infer_layout(reference: Reference, runs: Iterable[tuple[Feed, Outputs]], target: Target | None) -> OutputLayout:
    """Infer the layout from float outputs and the target's settings, and configure the reference's pairing for it."""
    pairing, feeds, size = reference.pairing, [], 0
    outputs, values = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
    if target and "tokens" in target.settings:
        pairing.reads_last_token = target.settings.choice("tokens", ("last", "all"), "") == "last"
    has_prompts, examined = False, []
    for feed, expected in runs:
        feeds.append(feed)
        examined.append((feed, expected))
        for name in pairing.names:
            outputs[name].append(as_array(expected[name]))
            size += outputs[name][-1].nbytes
        for key, pair in reference.pairs(feed, expected, expected).items():
            has_prompts |= isinstance(pair, DecoderPair) and pair.has_classes and not np.all(pair.is_last)
            if pair and pair.is_float:
                values[key].append(pair.expected)
        if size > _MOST_BYTES:
            break
    evidence, found = Evidence(pairing, feeds, outputs), OutputLayout()
    found.small = {key for key, arrays in values.items() if are_probabilities(map(np.abs, arrays))}
    pairing.thresholds = {key: 0.5 for key in found.small if are_probabilities(values[key])}
    if target and target.metric.reading:
        found.task, found.readings = target.metric, target.metric.reading.find(evidence, target.settings)
        if doubt := next((each.doubt for each in found.readings if each.doubt), None):
            raise OrtQuantError(f"The target {target.name} cannot tell how to read the model's outputs. {doubt}")
    elif not (target and target.settings):
        found.task = METRICS["detections"]
        found.readings = [each for each in Detections.find(evidence, TargetSettings()) if each.is_unmistakable]
    found.answerless = pairing.keys_of(name for each in found.readings for name in each.outputs)
    found.readings = [each for each in found.readings if not each.doubt]
    found.assumptions = [each.assumed for each in found.readings]
    if found.readings and (target is None or target.metric is found.task):
        found.read = set(found.answerless)
    if has_prompts and (target is None or target.metric is METRICS["top1"]):
        found.assumptions.append("Top-1 counts only the token that generation reads in each step, with tokens=last.")
    if target and target.metric.are_counts and not target.metric.reading:
        keys = [key for key in values if key not in found.answerless]
        found.assumptions += _settle_answers(evidence, target.settings, keys)
    else:
        found.answerless |= pairing.keys_of(name for name in outputs if _is_map(evidence.example(name).shape))
    pairs = ({**reference.pairs(feed, each, each), **pairing.state_pairs(each, each)} for feed, each in examined)
    found.judge = Judge(pairs)
    return found
