"""What the tests share. Models come from the probes' helpers; results are judged here, apart from the product."""

import contextlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import strategies as st

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime.release import release_is

ROOT = Path(__file__).parents[1]
needs_quantizer = pytest.mark.skipif(release_is("<1.18"), reason="the quantizer's fixes start at onnxruntime 1.18")
needs_matching_onnx = pytest.mark.skipif(
    release_is("<1.24") and not hasattr(onnx.numpy_helper, "float8e4m3_to_float32"),
    reason="this release cannot write float8 or int4 with so recent an onnx",
)
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, pipes or file modes")
MODES = {"qdq": probing.static, "operators": probing.operators, "dynamic": probing.dynamic}
every_mode = pytest.mark.parametrize("quantize", MODES.values(), ids=MODES)
static_modes = pytest.mark.parametrize("quantize", [probing.static, probing.operators], ids=["qdq", "operators"])
TIES_ZEROS_AND_EXTREMES = st.sampled_from(
    [0, -0.0, 0.5, 1.5, -2.5, 63.5, 127, -127, 255, 1e-44, 1e-36, 1e29, -1e29]
).map(np.float32)


@contextlib.contextmanager
def upstream():
    ortquant_fixes.uninstall()
    try:
        yield
    finally:
        ortquant_fixes.install()


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ortquant_fixes.OrtQuantWarning)
        yield


def warns(pattern):
    return pytest.warns(ortquant_fixes.OrtQuantWarning, match=pattern)


def refuses(pattern):
    return pytest.raises(ortquant_fixes.OrtQuantError, match=pattern)


def dense(width=4):
    text = f"g (float[N, {width}] x) => (float[N, {width}] y) {{ h = Gemm(x, w, b)  t = Tanh(h)  y = MatMul(t, v) }}"
    model = probing.model(text, w=(width, width), v=(width, width), b=(width,))
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) / np.float32(width**0.5), tensor.name)
        )
    for node, name in zip(model.graph.node, ("first", "squash", "second"), strict=True):
        node.name = name
    return model


def run(model, feed, optimize=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feed)


def assert_close(source, result, tolerance=0.08, feed=None, optimize=False):
    """The result is valid, loads with optimizations, and computes nearly what its source does."""
    onnx.checker.check_model(result if isinstance(result, onnx.ModelProto) else str(result))
    feed = feed or probing.samples(source)[0]
    run(result, feed, optimize=True)
    for wanted, got in zip(run(source, feed), run(result, feed, optimize), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        wanted, got = wanted.astype(np.float64), got.astype(np.float64)
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


def stable_bytes(model):
    if release_is("<1.19") and isinstance(model, onnx.ModelProto):  # These order the annotations by memory address.
        model.graph.value_info.sort(key=lambda value: value.name)
    return model.SerializeToString()


def assert_parity(job, skip=()):
    """`job()` returns a model."""
    with upstream():
        theirs = job()
    if skip:
        ortquant_fixes.install(skip=skip)
    assert stable_bytes(job()) == stable_bytes(theirs)


def false_annotations(annotated, feed):
    """Each annotation of the main graph that a run contradicts. A symbol must have one size throughout."""
    claims = {v.name: v.type.tensor_type for v in (*annotated.graph.value_info, *annotated.graph.output)}
    claims = {name: kind for name, kind in claims.items() if kind.elem_type}
    bare = onnx.ModelProto()
    bare.CopyFrom(annotated)
    for graph in graphs(bare.graph):
        del graph.value_info[:]
        for value in (*graph.output, *(() if graph is bare.graph else graph.input[2:])):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    del bare.graph.output[:]
    bare.graph.output.extend(onnx.ValueInfoProto(name=name) for name in claims)
    values = dict(zip(claims, run(bare, feed), strict=True)) | feed
    inputs = {value.name: value.type.tensor_type for value in annotated.graph.input if value.name in feed}
    sizes, false = {}, []

    def holds(dim, size):
        if dim.HasField("dim_value"):
            return dim.dim_value == size
        return not dim.dim_param or sizes.setdefault(dim.dim_param, size) == size

    for name, kind in (inputs | claims).items():
        value, dims = values[name], kind.shape.dim
        shape_holds = not kind.HasField("shape") or (len(dims) == value.ndim and all(map(holds, dims, value.shape)))
        if not shape_holds or onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) != value.dtype:
            false.append((name, [dim.dim_param or dim.dim_value for dim in dims], value.shape, value.dtype))
    return false


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def op_types(model):
    return [node.op_type for graph in graphs(model.graph) for node in graph.node]


def files(folder="."):
    return {path.as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def python(*arguments, **environment):
    """A fresh interpreter that imports the same ortquant_fixes."""
    path = os.pathsep.join(
        [str(Path(ortquant_fixes.__file__).parents[1]), str(ROOT / "tests"), environment.pop("PYTHONPATH", "")]
    )
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path, **environment}
    )
