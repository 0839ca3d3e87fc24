"""Models and helpers that the tests of several modules of fixes share."""

import warnings

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod
from packaging.specifiers import SpecifierSet
from support import assert_close, dense, graphs, op_types, upstream

from ortquant_fixes import OrtQuantWarning
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.request import Mode, NameList, Request, static_op_types
from ortquant_fixes.patching import selection

unchecked = pytest.mark.usefixtures("unchecked")
ignores_warnings = pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")


# --- The quantizers ---


def with_scalars(body, **more):
    numbers = {"s": np.array(0.1, "f"), "z": np.array(3, "i1"), "low": np.array(-0.5, "f"), "high": np.array(0.5, "f")}
    return probing.model(f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}", **numbers, **more)


def rows_of_width(body, opset=17, width=4, **weights):
    return probing.model(f"g (float[4, {width}] x) => (float[?, ?] y) {{ {body} }}", opset, **weights)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(each.message) for each in caught if each.category is OrtQuantWarning)


def initializer_values(model, name):
    return next(numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == name)


UINT8, INT8, INT16 = TensorProto.UINT8, TensorProto.INT8, TensorProto.INT16


def pretend_release(monkeypatch, module, release):
    monkeypatch.setattr(module, "release_is", lambda releases: release in SpecifierSet(releases))


def with_step(monkeypatch, stage, step):
    """Run a step as if its fix were on."""
    steps = selection.steps
    monkeypatch.setattr(selection, "steps", lambda asked: [*steps(asked), step] if asked is stage else steps(asked))


def square(body, outputs="float[4, 4] y", **weights):
    return probing.model(f"g (float[4, 4] x) => ({outputs}) {{ {body} }}", **weights)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def assert_cured(source, quantize, feeds, unseen=None, tolerance=0.08):
    """Upstream's result is far off on the sample, and ours is close and has a quantized weight."""
    feed = unseen or feeds[0]
    with upstream(), pytest.raises(Exception):  # noqa: B017  (It may not even run.)
        assert_close(source, quantize(source, feeds=feeds, reduce_range=True), 2 * tolerance, feed, optimize=True)
    result = quantize(source, feeds=feeds, reduce_range=True)
    assert_close(source, result, tolerance, feed, optimize=True)
    assert any(tensor.name == "w_quantized" for tensor in result.graph.initializer)


RATES = (10000 ** (-np.arange(8) / 8)).astype("f")


def seeded_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f")


def is_quantized(result, name):
    return name not in {tensor.name for tensor in result.graph.initializer}


def with_own_quantizer(source, feeds):
    """Calibrate and quantize as Optimum does."""
    onnx.save(source, "in.onnx")
    op_types = ["MatMul", "Mul", "Add"]
    calibrator = quantization.create_calibrator("in.onnx", op_types)
    calibrator.collect_data(probing.Reader(feeds))
    ranges, unsigned = calibrator.compute_data(), quantization.QuantType.QUInt8
    quantizer = quantization.QDQQuantizer(
        onnx.load("in.onnx"), False, False, unsigned, unsigned, ranges, [], [], op_types, {}
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model


calibrating = pytest.mark.parametrize(
    "quantize", [probing.static, probing.operators, with_own_quantizer], ids=["qdq", "operators", "client"]
)


def inside():
    return {"extra_options": {"EnableSubgraph": True}, "reduce_range": True}


def branching(then="u = MatMul(x, w)", otherwise="h = MatMul(x, v)  u = Tanh(h)", **weights):
    """Both branches call their result `u`. The first value of x chooses."""
    text = f"""g (float[2, 4] x) => (float[2, 4] y) <int64[2] at = {{0, 0}}, float zero = {{0}}> {{
        first = GatherND(x, at)  c = Greater(first, zero)  y = If(c) <
        then_branch = a () => (float[2, 4] u) {{ {then} }},
        else_branch = b () => (float[2, 4] u) {{ {otherwise} }}> }}"""
    return probing.model(text, **(weights or {"w": (4, 4), "v": (4, 4)}))


def float_weights(model):
    scopes = graphs(model.graph)
    return [t.name for scope in scopes for t in scope.initializer if len(t.dims) > 1 and t.data_type == t.FLOAT]


IMAGE = "g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) "
ROWS = "g (float[3, 4] x) => (float[3, 4] y) "


def quantized_count(model):
    dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    fed = sum(
        node.op_type in ("Conv", "Gemm", "MatMul") and dequantized >= set(node.input[:2]) for node in model.graph.node
    )
    return fed + sum(
        op.endswith("Integer") or op in ("QLinearConv", "QLinearMatMul", "QGemm") for op in op_types(model)
    )


def rows(body, kind="float", opset=17, **weights):
    return probing.model(f"g ({kind}[4, 4] x) => ({kind}[4, 4] y) {{ {body} }}", opset, **weights)


def request_for(mode=Mode.QDQ, **fields):
    return Request(mode, NameList(static_op_types()), **fields)


def stored(model, element_type, rank):
    return sum(tensor.data_type == element_type and len(tensor.dims) == rank for tensor in model.graph.initializer)


# --- Calibration ---

METHODS = [CalibrationMethod.MinMax, CalibrationMethod.Entropy, CalibrationMethod.Percentile]
every_method = pytest.mark.parametrize("method", METHODS, ids=str)
seeds = st.integers(0, 2**32 - 1)


def calibrate(batches, method, model=None, **options):
    onnx.save(model or dense(), "model.onnx")
    calibrator = quantization.create_calibrator("model.onnx", calibrate_method=method, extra_options=options)
    for batch in batches:
        calibrator.collect_data(probing.Reader(batch))
    return calibrator.compute_data()


def draw(random, rows):
    """A random sample. Every other one is rounded, so that it has many equal values and zeros."""
    values = random.standard_normal((rows, 4)) * random.choice([0.5, 1, 3])
    return {"x": (values if random.random() < 0.5 else values.round()).astype("f")}


# The size of Compress's output depends on the data, so MinMax cannot tell that it is small, and augments the graph.
FIRST_NODES = ["a = Identity(x)", "a = Compress<axis = 0>(x, keep)"]
NAN, EMPTY = np.full((1, 4), np.nan, "f"), np.zeros((0, 4), "f")


def between(low, high):
    return np.float32([[low, high, low, high]])


def calibrator(model=None, **options):
    onnx.save(model or dense(), "model.onnx")
    return quantization.create_calibrator("model.onnx", extra_options=options)


ROW_VALUES = np.linspace(-1, 3, 400, dtype="f").reshape(-1, 4)

# --- Preprocessing ---

NOTHING = {"skip_optimization": True, "skip_onnx_shape": True, "skip_symbolic_shape": True}


def preprocess(*arguments, **options):
    seams.upstream("quantization.shape_inference").quant_pre_process(*arguments, **options)
