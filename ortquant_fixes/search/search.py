"""From a float model to a checked, accurate, faster one."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import api
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.measure.hardware import hardware_named
from ortquant_fixes.measure.results import QuantizeResult
from ortquant_fixes.measure.targets import MetricSource, parse_target
from ortquant_fixes.runtime import release
from ortquant_fixes.search.job import Goal, Search
from ortquant_fixes.search.profiles import OBJECTIVES, PROFILES
from ortquant_fixes.search.recipes import OPTIONS, STATIC_OPTIONS
from ortquant_fixes.search.trials import Clock
from ortquant_fixes.storage.overwrites import refuse_overwrites


def _pinned(options: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - OPTIONS):
        raise TypeError(f"Unknown option {unknown[0]!r}. The options are: {', '.join(sorted(OPTIONS))}.")
    given = {key: value for key, value in options.items() if value is not None}
    return {
        key: tuple(value) if isinstance(value, list) else getattr(value, "name", value) for key, value in given.items()
    }


def quantize_to_target(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    data: Any = None,
    *,
    target: str | float | None = None,
    metric: MetricSource | None = None,
    eval_data: Any = None,
    outputs: Sequence[str] | None = None,
    objective: str = "speed",
    profile: str = "cpu",
    time_limit: float = 300,
    threads: int = 1,
    preprocess: bool = True,
    **options: Any,
) -> QuantizeResult:
    """Write the fastest or smallest quantized model that meets `target`, or else the most accurate one that was found.

    `data` and `eval_data` are paths, CalibrationDataReaders, or anything that yields samples. `target` is "top1=0.98",
    "cosine=0.99", "sqnr=30", "detections=0.9", "text=0.95", "mask=0.9", "accuracy_drop=0.01" or "perplexity_rise=0.02";
    or a number that `metric(float_outputs, quantized_outputs)` must reach. This installs the fixes if none is on.
    """
    clock, pinned, wanted = Clock(time.monotonic(), time_limit), _pinned(options), parse_target(target, metric)
    hardware = hardware_named(profile)
    if objective not in OBJECTIVES:
        raise OrtQuantError(f"There is no objective {objective!r}. Choose speed or size.")
    if data is None:
        if wanted or eval_data is not None or outputs or pinned.keys() & STATIC_OPTIONS or hardware.rules:
            raise OrtQuantError(
                "A target, evaluation data, chosen outputs, static options and the profiles for accelerators all need "
                "samples. Give them with --data."
            )
        pinned["dynamic"] = True
    if not release.release_is(release.QUANTIZER_RELEASES):
        raise OrtQuantError(f"This needs onnxruntime 1.18 or later, not {release.version()}. Upgrade onnxruntime.")
    if not any(fix.active for fix in api.status()):
        api.install()
    source, destination = Path(model), Path(output)
    refuse_overwrites([source], [data, eval_data, metric], destination)
    goal = Goal(source, destination, wanted, outputs, PROFILES[profile], objective, pinned, clock, threads, preprocess)
    with scratch() as weights:
        search = Search(goal, weights)
        return search.without_samples() if data is None else search.with_samples(data, eval_data)
