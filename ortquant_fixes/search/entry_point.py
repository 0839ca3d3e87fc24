"""`quantize_to_target`: check the arguments, and start the search for one model or for a folder."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import api
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.measure.answers import AppSource
from ortquant_fixes.measure.comparison import is_application
from ortquant_fixes.measure.results import QuantizeResult
from ortquant_fixes.measure.targets import MetricSource, parse_target
from ortquant_fixes.runtime import release
from ortquant_fixes.search.applications import FolderSearch
from ortquant_fixes.search.candidates import Clock
from ortquant_fixes.search.profiles import OBJECTIVES, PROFILES
from ortquant_fixes.search.recipes import BLOCK_OPTIONS, STATIC_OPTIONS, names, one_of, pinned_fields
from ortquant_fixes.search.search import Goal, Search
from ortquant_fixes.storage.overwrites import refuse_overwrites


def _check_numbers(time_limit: object, threads: object) -> None:
    if not (isinstance(time_limit, Real) and float(time_limit) > 0):
        raise OrtQuantError(f"time_limit cannot be {time_limit!r}. Give a number of seconds above 0.")
    if not (isinstance(threads, Integral) and int(threads) >= 0):
        raise OrtQuantError(f"threads cannot be {threads!r}. Give a whole number, or 0 to let onnxruntime choose.")


def quantize_to_target(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    data: Any = None,
    *,
    app: AppSource | None = None,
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

    `model` and `output` may be folders. `app(folder)` then returns a function from one item of `data` to its answer,
    and the target is on those answers, where it may also be "wer=0.1" or "equal=0.95".
    """
    _check_numbers(time_limit, threads)
    clock, pinned, wanted = Clock(time.monotonic(), time_limit), pinned_fields(options), parse_target(target, metric)
    where, objective = PROFILES[one_of("profile", profile, PROFILES)], one_of("objective", objective, OBJECTIVES)
    outputs = None if outputs is None else names("outputs", outputs)
    if not where.is_cpu and (unfit := sorted(name for name in (*BLOCK_OPTIONS, "dynamic") if pinned.get(name))):
        raise OrtQuantError(f"The profile {profile} cannot use {unfit[0]}, as it is only for a CPU. Leave it out.")
    is_static = pinned.keys() & STATIC_OPTIONS or pinned.get("weight_type", "").endswith("16") or not where.is_cpu
    is_folder = is_application(Path(model), app, data, wanted)
    if (
        data is None
        and app is None
        and (wanted or eval_data is not None or outputs or is_static or pinned.get("dynamic") is False)
    ):
        raise OrtQuantError(
            "A target, evaluation data, chosen outputs, static options and the profiles for accelerators all need "
            "samples. Give them with --data."
        )
    if not release.release_is(release.QUANTIZER_RELEASES):
        raise OrtQuantError(f"This needs onnxruntime 1.18 or later, not {release.version()}. Upgrade onnxruntime.")
    if not any(fix.active for fix in api.status()):
        api.install()
    source, destination = Path(model), Path(output)
    if not is_folder:
        refuse_overwrites([source], [data, eval_data, metric], destination)
    goal = Goal(source, destination, wanted, outputs, where, objective, pinned, clock, threads, preprocess)
    with scratch() as weights:
        if is_folder:
            folder = FolderSearch(goal, weights)
            return folder.without_application() if app is None else folder.with_application(app, data, eval_data)
        search = Search(goal, weights)
        return search.without_samples() if data is None else search.with_samples(data, eval_data)
