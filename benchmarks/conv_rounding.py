"""Which rounding costs a 2-D convolutional network its accuracy? Each is imitated alone, in the float model.

    python benchmarks/conv_rounding.py MODEL.onnx SAMPLES

SAMPLES is a folder of .npz files, which give the ranges and are judged on too. Prints the worst output's SQNR in dB.
"""

import argparse
import copy
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import task_folder
from onnx import helper, numpy_helper
from onnxruntime.quantization import quant_pre_process

import ortquant_fixes.apply  # noqa: F401


def _results(model, feeds):
    session = task_folder.session(model.SerializeToString())
    return [session.run(None, feed) for feed in feeds]


def _channel_ranges(model, feeds):
    """For each Conv's input and result, after its Relu if it has one: the lows and the highs of its channels."""
    after_relu = {node.input[0]: node.output[0] for node in model.graph.node if node.op_type == "Relu"}
    convs = [node for node in model.graph.node if node.op_type == "Conv"]
    names = {conv.input[0] for conv in convs} | {after_relu.get(conv.output[0], conv.output[0]) for conv in convs}
    names = sorted(names.difference(feeds[0]))
    model = copy.deepcopy(model)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    ranges = dict.fromkeys(names, (0, 0))
    for values in _results(model, feeds):
        for name, value in zip(names, values, strict=True):
            low, high = ranges[name]
            ranges[name] = np.minimum(low, value.min((0, 2, 3))), np.maximum(high, value.max((0, 2, 3)))
    return ranges


def _with_rounded_activations(model, ranges, steps, per_channel):
    model, nodes = copy.deepcopy(model), []
    for node in model.graph.node:
        nodes.append(node)
        if (name := node.output[0]) in ranges:
            low, high = ranges[name]
            width = np.maximum(high - low if per_channel else high.max() - low.min(), 1e-9)
            step = (width / steps).astype(np.float32).reshape(-1, 1, 1)
            model.graph.initializer.append(numpy_helper.from_array(step, f"{name}/step"))
            node.output[0] = f"{name}/exact"
            nodes.append(helper.make_node("Div", [f"{name}/exact", f"{name}/step"], [f"{name}/steps"]))
            nodes.append(helper.make_node("Round", [f"{name}/steps"], [f"{name}/whole"]))
            nodes.append(helper.make_node("Mul", [f"{name}/whole", f"{name}/step"], [name]))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def _with_rounded_weights(model, largest):
    model = copy.deepcopy(model)
    names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in model.graph.initializer:
        if tensor.name in names:
            weight = numpy_helper.to_array(tensor)
            step = np.maximum(np.abs(weight).max((1, 2, 3), keepdims=True), 1e-30) / largest
            tensor.CopyFrom(numpy_helper.from_array(np.rint(weight / step) * step, tensor.name))
    return model


def _worst_sqnr(expected, actual):
    """A decoder may stop at another step, so only the common part of an output is compared."""
    sums = np.zeros((len(expected[0]), 2))
    for wanted, got in zip(expected, actual, strict=True):
        for index, (a, b) in enumerate(zip(wanted, got, strict=True)):
            common = tuple(map(slice, np.minimum(a.shape, b.shape)))
            sums[index] += np.square(a[common], dtype=float).sum(), np.square(a[common] - b[common], dtype=float).sum()
    return 10 * np.log10(sums[:, 0] / sums[:, 1]).min()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("samples", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        quant_pre_process(arguments.model, f"{scratch}/prepared.onnx")
        model = onnx.load(f"{scratch}/prepared.onnx")
    feeds = list(task_folder.feeds(arguments.samples))
    expected, ranges = _results(model, feeds), _channel_ranges(model, feeds)
    variants = {
        "8-bit activations": _with_rounded_activations(model, ranges, 2**8 - 1, per_channel=False),
        "8-bit activations, per channel": _with_rounded_activations(model, ranges, 2**8 - 1, per_channel=True),
        "16-bit activations": _with_rounded_activations(model, ranges, 2**16 - 1, per_channel=False),
        "7-bit weights, per channel": _with_rounded_weights(model, 64),
        "8-bit weights, per channel": _with_rounded_weights(model, 127),
    }
    for title, variant in variants.items():
        print(f"{title}: {_worst_sqnr(expected, _results(variant, feeds)):.0f} dB")


if __name__ == "__main__":
    main()
