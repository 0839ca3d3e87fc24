"""Measure the time and peak memory of one job. Linux only, as the memory comes from /proc.

A job is run by several "sides", each in a process of its own and reading its samples from disk one at a time:

- upstream: `quant_pre_process` and `quantize_static` as onnxruntime ships them.
- ours: the same calls after `import ortquant_fixes.apply`.
- floor: what any tool has to do, which is to open one session, run each sample once, and load and save the model.
- nncf: NNCF's `quantize`, with its defaults.

A job's options are those of `quantize_static`, with enums by name, and two more: `dynamic`, and `preprocess`, which
holds the arguments of `quant_pre_process`, or None to leave that call out.
"""

import hashlib
import importlib
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")

import numpy as np
import onnx
from processes import descendants, mebibytes

FORMATS = {"QDQ": {}, "QOperator": {"quant_format": "QOperator"}, "dynamic": {"dynamic": True}}
NNCF_SECONDS = 120


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    digest: str  # Of the model that was written.


def _quantize(source, prepared, result, feeds, options):
    from onnxruntime import quantization

    class Reader:
        def get_next(self):
            return next(feeds, None)

    enums = {"calibrate_method": quantization.CalibrationMethod, "quant_format": quantization.QuantFormat}
    options = {key: enums[key][value] if key in enums else value for key, value in options.items()}
    preprocess = options.pop("preprocess", {})
    if preprocess is not None:
        quantization.quant_pre_process(source, prepared, **preprocess)
        source = prepared
    if options.pop("dynamic", False):
        quantization.quantize_dynamic(source, result, weight_type=quantization.QuantType.QUInt8, **options)
    else:
        quantization.quantize_static(source, result, Reader(), **options)


def _work(folder, side):
    """What each side's process runs. It leaves its `Cost` in a file named after the side."""
    import onnxruntime
    import onnxruntime.quantization
    import onnxruntime.tools.symbolic_shape_infer  # So that no side is timed importing.

    logging.disable(logging.CRITICAL)
    source, prepared, result = (f"{folder}/{name}.onnx" for name in ("model", f"{side}-prepared", side))
    files = sorted(Path(folder).glob("*.npz"))
    feeds = (dict(np.load(path)) for path in files)
    tool = importlib.import_module({"ours": "ortquant_fixes.apply", "nncf": "nncf"}.get(side, "onnxruntime"))
    start = time.perf_counter()
    if side == "floor":
        session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        for feed in feeds:
            session.run(None, feed)
        del session
        onnx.save(onnx.load(source), result)
    elif side == "nncf":
        data = tool.Dataset(files, lambda path: dict(np.load(path)))
        onnx.save(tool.quantize(onnx.load(source), data, subset_size=len(files)), result)
    else:
        _quantize(source, prepared, result, feeds, json.loads(Path(folder, "options").read_text()))
    seconds = time.perf_counter() - start
    peak = sum(mebibytes(process, "VmHWM") for process in (os.getpid(), *descendants(os.getpid())))
    Path(folder, side).write_text(json.dumps([seconds, peak, hashlib.sha256(Path(result).read_bytes()).hexdigest()]))


def _run(folder, side):
    command = [sys.executable, os.path.abspath(__file__), folder, side]
    try:
        subprocess.run(
            command, cwd=folder, capture_output=True, check=True, timeout=NNCF_SECONDS if side == "nncf" else None
        )
    except subprocess.CalledProcessError:
        return "fails"
    except subprocess.TimeoutExpired:
        return f"over {NNCF_SECONDS} s"
    return Cost(*json.loads(Path(folder, side).read_text()))


def median(runs):
    """The median `Cost` of several runs. If one has a string in its place, such as "fails", that string."""
    if failure := next((run for run in runs if isinstance(run, str)), None):
        return failure
    seconds, peaks, digests = zip(*runs, strict=True)
    return Cost(statistics.median(seconds), statistics.median(peaks), digests[0])


def measure(model, feeds, options, sides, runs=1):
    """The median for each side. The sides take turns, so that a slow spell of the machine affects them all."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/model.onnx")
        Path(folder, "options").write_text(json.dumps(options))
        for index, feed in enumerate(feeds):
            np.savez(f"{folder}/{index:04}.npz", **feed)
        found = {side: [] for side in sides}
        for side in sides * runs:
            if not any(isinstance(run, str) for run in found[side]):
                found[side].append(_run(folder, side))
        return {side: median(each) for side, each in found.items()}


def print_row(*cells, is_header=False):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if is_header:
        print(f"{'|---' * len(cells)}|")


if __name__ == "__main__":
    _work(*sys.argv[1:])
