"""Run every job of the parity matrix in this process, and print the digest of what each one writes."""

import hashlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

if sys.argv[1] == "patched":
    import ortquant_fixes.apply  # noqa: F401

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
from onnxruntime.quantization.shape_inference import quant_pre_process

from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime.release import release_is

NETWORK = """g (float[N, 4, 6, 6] x, int64[N] token) => (float[N, 16] y) <int64[2] rows = {0, -1}> {
    c = Conv<pads = [1, 1, 1, 1]>(x, k, kb)  n = BatchNormalization(c, gain, kb2, mean, var)  r = Relu(n)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)  f = Reshape(p, rows)  h = Gemm<transB = 1>(f, w, wb)
    e = Gather(table, token)  a = Add(h, e)  t = Transpose(v)  m = MatMul(a, t)  o = MatMul(m, u)  y = Softmax(o) }"""
SHAPES = {"k": (8, 4, 3, 3), "kb": (8,), "kb2": (8,), "mean": (8,), "w": (16, 72), "wb": (16,), "table": (20, 16)}
TYPES = [(QuantType.QUInt8, QuantType.QUInt8), (QuantType.QUInt8, QuantType.QInt8), (QuantType.QInt8, QuantType.QInt8)]
SWITCHES = "ActivationSymmetric WeightSymmetric CalibMovingAverage DedicatedQDQPair AddQDQPairToWeight UseQDQContribOps"


def network(opset=17):
    model = probing.model(
        NETWORK,
        opset,
        var=probing.np.ones(8, "f"),
        gain=(8,),
        v=(16, 16),
        u=(16, 16),
        **SHAPES,
    )
    for node in model.graph.node:
        node.name = f"to.{node.output[0]}"
    return model


def jobs():
    for skips in itertools.product([False, True], repeat=3):
        # Upstream drops the optimizer's work in silence in the first case, and loses its file in the second.
        is_wrong = (skips[2] and release_is(">=1.24,<1.31")) or (skips[1] and release_is("<1.31"))
        if skips[0] or not is_wrong:
            yield (
                quant_pre_process,
                "inline.onnx",
                dict(zip(("skip_optimization", "skip_onnx_shape", "skip_symbolic_shape"), skips, strict=True)),
            )
    yield quant_pre_process, "external.onnx", {}
    yield quant_pre_process, "inline.onnx", {"auto_merge": True}
    yield quant_pre_process, "old.onnx", {}
    one_file = {"all_tensors_to_one_file": True, "external_data_location": "weights.data"}
    yield quant_pre_process, "inline.onnx", {"save_as_external_data": True, **one_file}
    if release_is("<1.18"):
        return
    methods = [CalibrationMethod.MinMax, CalibrationMethod.Entropy, CalibrationMethod.Percentile]
    for form, method, (activation, weight), per_channel in itertools.product(
        QuantFormat, methods, TYPES, [False, True]
    ):
        options = {
            "quant_format": form,
            "calibrate_method": method,
            "activation_type": activation,
            "weight_type": weight,
        }
        yield static, "inline.onnx", {**options, "per_channel": per_channel}
    for name in SWITCHES.split():
        yield static, "inline.onnx", {"extra_options": {name: True}}
    yield static, "inline.onnx", {"activation_type": QuantType.QUInt16}
    yield (
        static,
        "inline.onnx",
        {"extra_options": {"QuantizeBias": False, "MinimumRealRange": 0.5}, "per_channel": True},
    )
    for tool, options in ((static, {}), (quantization.quantize_dynamic, {"weight_type": QuantType.QUInt8})):
        for source in ("inline.onnx", "external.onnx", "proto"):
            if (tool, source) != (static, "proto") or release_is(">=1.21"):  # Earlier, upstream loses the weights.
                yield tool, source, options
        yield tool, "inline.onnx", {**options, "use_external_data_format": True}
        yield tool, "inline.onnx", {**options, "nodes_to_exclude": ["to.o"], "per_channel": True, "reduce_range": True}


def static(source, output, **options):
    feeds = [feed | {"token": probing.np.arange(4, dtype="int64")} for feed in probing.samples(network())]
    quantization.quantize_static(source, output, probing.Reader(feeds), **options)


def digest(path):
    if path.suffix == ".onnx" and release_is("<1.19"):
        # These releases write value_info in an order that depends on memory addresses.
        model = onnx.load(path, load_external_data=False)
        model.graph.value_info.sort(key=lambda value: value.name)
        return hashlib.sha256(model.SerializeToString()).hexdigest()
    return hashlib.sha256(path.read_bytes()).hexdigest()


def main():
    onnx.save(network(), "inline.onnx")
    onnx.save(network(10), "old.onnx")
    onnx.save(network(), "external.onnx", save_as_external_data=True)
    digests = {}
    for tool, source, options in jobs():
        name = f"{tool.__name__} {source} {options}"
        with tempfile.TemporaryDirectory() as folder:
            tool(network() if source == "proto" else source, f"{folder}/out.onnx", **options)
            digests[name] = {path.name: digest(path) for path in Path(folder).iterdir()}
    Path(sys.argv[2]).write_text(json.dumps(digests))


main()
