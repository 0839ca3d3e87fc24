"""Quantize a task's model with NNCF at several settings, to find its most accurate one. Needs `pip install nncf`.

    python benchmarks/nncf_accuracy.py FOLDER/TASK RESULTS --target top1=0.9 [--transformer] [SETTING ...]

Each setting's model is written to RESULTS, and judged on the task's `test/`. task_folder.py describes the folder.
"""

import argparse
import logging
import multiprocessing
import os
import time
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")  # Neither sends usage data then.

import nncf
import numpy as np
import onnx
import onnxruntime
import task_folder
from measuring import print_row
from nncf.quantization.advanced_parameters import AdvancedSmoothQuantParameters

CALIBRATION_SAMPLES = 32
PER_CHANNEL_OPSET = 13
COMMON = ["default", "accuracy-control", "weights-only"]
SETTINGS = {
    True: ["smooth-0.5", "weighted-only-0.5", "weighted-only-0.75", *COMMON],
    False: ["mixed", "slow-bias-correction", *COMMON],
}


def _options(setting, model, is_transformer):
    """`smooth-A` sets SmoothQuant's strength. `weighted-only-A` also leaves all but the layers with weights float."""
    options = {"subset_size": CALIBRATION_SAMPLES}
    if is_transformer:
        options["model_type"] = nncf.ModelType.TRANSFORMER
    if setting != "default":
        options["preset"] = nncf.QuantizationPreset.MIXED
    if setting == "slow-bias-correction":
        options["fast_bias_correction"] = False
    if setting.startswith(("smooth", "weighted-only")):
        alphas = AdvancedSmoothQuantParameters(matmul=float(setting.rpartition("-")[2]))
        options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(smooth_quant_alphas=alphas)
    if setting.startswith("weighted-only"):
        weights = {tensor.name for tensor in model.graph.initializer}
        layers = ("MatMul", "Gemm", "Conv")
        others = [node.name for node in model.graph.node if node.op_type not in layers or node.input[1] not in weights]
        options["ignored_scope"] = nncf.IgnoredScope(names=others, validate=False)
    return options


def _with_accuracy_control(model, task, calibration, target, options):
    """NNCF's own search, which puts layers back to float until the target holds on further samples of `data/`."""
    metric, _, value = target.partition("=")
    feeds = list(task_folder.feeds(task / "data", CALIBRATION_SAMPLES, 3 * CALIBRATION_SAMPLES))
    original = task_folder.session(model.SerializeToString())
    items = [(feed, original.run(None, feed)[0]) for feed in feeds]

    def validate(candidate, chosen):
        session = task_folder.session(candidate.SerializeToString())
        scores = [task_folder.agreement(expected, session.run(None, feed)[0])[metric] for feed, expected in chosen]
        return float(np.mean(scores)), scores

    options["advanced_quantization_parameters"] = options.pop("advanced_parameters", None)
    validation = nncf.Dataset(items, lambda item: item[0])
    return nncf.quantize_with_accuracy_control(
        model, calibration, validation, validate, max_drop=1 - float(value), **options
    )


def _quantize(setting, arguments, output):
    nncf.set_log_level(logging.ERROR)
    source = arguments.task / "model.onnx"
    if arguments.fold_constants:
        folding = onnxruntime.SessionOptions()
        folding.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        folding.optimized_model_filepath = str(output)
        onnxruntime.InferenceSession(source, folding)
        source = output
    model = onnx.load(source)
    if model.opset_import[0].version < PER_CHANNEL_OPSET:  # Or NNCF rounds weights per tensor.
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    calibration = nncf.Dataset(list(task_folder.feeds(arguments.task / "data", 0, CALIBRATION_SAMPLES)))
    if setting == "weights-only":
        result = nncf.compress_weights(model)
    elif setting == "accuracy-control":
        options = _options("smooth-0.5" if arguments.transformer else "mixed", model, arguments.transformer)
        result = _with_accuracy_control(model, arguments.task, calibration, arguments.target, options)
    else:
        result = nncf.quantize(model, calibration, **_options(setting, model, arguments.transformer))
    onnx.save(result, output)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("settings", nargs="*", metavar="SETTING")
    parser.add_argument("--target", required=True, help="for accuracy-control: top1=X or cosine=X")
    parser.add_argument("--transformer", action="store_true")
    parser.add_argument("--fold-constants", action="store_true", help="NNCF fails on a weight behind a Transpose")
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for each setting")
    arguments = parser.parse_intermixed_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    source = arguments.task / "model.onnx"
    print_row("Task", "Setting", "Top-1", "Cosine", "Speed", "Size", "Time", is_header=True)
    for setting in arguments.settings or SETTINGS[arguments.transformer]:
        output, start = arguments.results / f"{arguments.task.name}-{setting}.onnx", time.perf_counter()
        process = multiprocessing.Process(target=_quantize, args=(setting, arguments, output))
        process.start()
        process.join(arguments.time_limit)
        seconds = time.perf_counter() - start
        if process.exitcode != 0:
            print_row(arguments.task.name, setting, "over the time limit" if process.is_alive() else "fails")
            process.kill()
            continue
        ((top1, cosine, speed),) = task_folder.judge(source, [output], task_folder.feeds(arguments.task / "test"))
        size = output.stat().st_size / source.stat().st_size
        print_row(
            arguments.task.name,
            setting,
            f"{top1:.3f}",
            f"{cosine:.4f}",
            f"{speed:.2f}x",
            f"{size:.2f}",
            f"{seconds:.0f} s",
        )


if __name__ == "__main__":
    main()
