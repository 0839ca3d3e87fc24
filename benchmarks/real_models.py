"""Preprocess real models with default arguments, upstream and fixed, and hold each result against a real run.

python benchmarks/zoo.py FOLDER && python benchmarks/real_models.py FOLDER
"""

from __future__ import annotations

import argparse
import contextlib
import filecmp
import logging
import os
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import zoo
from onnxruntime.quantization.shape_inference import quant_pre_process

import ortquant_fixes


def run(model, feed, level="ORT_DISABLE_ALL"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level = 3
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def false_annotations(path, feed):
    """The tensors whose rank, fixed size or symbol is not borne out. A symbol has one size in the whole run."""
    model = onnx.load(path)
    made = {name for node in model.graph.node for name in node.output} - {value.name for value in model.graph.output}
    infos = [
        value for value in model.graph.value_info if value.name in made and value.type.tensor_type.HasField("shape")
    ]
    claims = {
        v.name: [
            d.dim_param or (d.dim_value if d.HasField("dim_value") else None) for d in v.type.tensor_type.shape.dim
        ]
        for v in infos
    }
    del model.graph.value_info[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in claims)
    values, sizes = run(model.SerializeToString(), feed), {}

    def holds(claim, size):
        return claim is None or size == (claim if isinstance(claim, int) else sizes.setdefault(claim, size))

    return [
        n for n, dims in claims.items() if len(dims) != values[n].ndim or not all(map(holds, dims, values[n].shape))
    ]


def outcome(folder, result):
    start = time.perf_counter()
    try:
        quant_pre_process(str(folder / "model.onnx"), str(result))
    except Exception as error:
        return f"fails: {str(error)[:45] or type(error).__name__}"
    seconds, feed = time.perf_counter() - start, zoo.samples(folder, 1, 2)[0]
    # The original runs with the optimizations that preprocessing applies: Kokoro's vocoder amplifies their rounding.
    before, after = run(str(folder / "model.onnx"), feed, "ORT_ENABLE_BASIC"), run(str(result), feed)
    error = max(np.linalg.norm(before[name] - after[name]) / np.linalg.norm(before[name]) for name in before)
    return f"{seconds:.1f} s, output error {error:.0e}, {len(false_annotations(result, feed))} false shapes"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("names", nargs="*", default=list(zoo.BUILDERS))
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    print("| Model | Upstream | With the fixes | Same bytes |\n|---|---|---|---|")
    for name in arguments.names:
        # Upstream litters the working directory when it gives up.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            ortquant_fixes.uninstall()
            theirs = outcome(arguments.folder / name, Path("theirs.onnx"))
            ortquant_fixes.install()
            ours = outcome(arguments.folder / name, Path("ours.onnx"))
            same = Path("theirs.onnx").exists() and ("yes" if filecmp.cmp("theirs.onnx", "ours.onnx", False) else "no")
        print(f"| {name} | {theirs} | {ours} | {same or ''} |", flush=True)


if __name__ == "__main__":
    main()
