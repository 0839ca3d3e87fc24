"""What each function that we replace accepts, returns, changes and logs. Every test runs on upstream too."""

import contextlib
import io
import logging
import os
import re
import tempfile
import threading
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType, quant_utils
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.quantization.shape_inference import quant_pre_process
from support import assert_close, dense, needs_quantizer, op_types, posix, upstream

from ortquant_fixes.fixes import probing, seams

SHAPES = seams.upstream("tools.symbolic_shape_infer").SymbolicShapeInference
every_writer = pytest.mark.parametrize(
    "write",
    [
        quant_pre_process,
        pytest.param(lambda *paths: quantization.quantize_dynamic(*paths, reduce_range=True), marks=needs_quantizer),
    ],
    ids=["preprocess", "dynamic"],
)


@pytest.fixture(autouse=True, params=[upstream, contextlib.nullcontext], ids=["upstream", "fixes"])
def _on_both(request, _installed_in_an_empty_folder):
    onnx.save(dense(24), "in.onnx")
    with request.param():
        yield


def calibrator(method=CalibrationMethod.MinMax):
    return quantization.create_calibrator("in.onnx", calibrate_method=method)


def reader():
    return probing.Reader(probing.samples(dense(24)))


# quant_pre_process, ONNXModel.save_model_to_file


@every_writer
def test_accepts_a_file_object_as_output(write):
    output = io.BytesIO()
    assert write("in.onnx", output) is None
    assert_close(dense(24), onnx.load_from_string(output.getvalue()))


def test_accepts_a_file_object_as_input():
    quant_pre_process(io.BytesIO(Path("in.onnx").read_bytes()), "out.onnx")
    assert_close(dense(24), "out.onnx")


@every_writer
@pytest.mark.parametrize("content", [b"", b"an earlier result"])
def test_writes_into_an_output_that_is_held_open(write, content):
    Path("out.onnx").write_bytes(content)
    with open("out.onnx", "rb") as held:
        write("in.onnx", "out.onnx")
        assert_close(dense(24), onnx.load(held))
    assert sorted(os.listdir()) == ["in.onnx", "out.onnx"]


@posix
@every_writer
def test_writes_into_a_nameless_file_and_a_pipe(write):
    with tempfile.TemporaryFile() as nameless:
        write("in.onnx", f"/dev/fd/{nameless.fileno()}")
        nameless.seek(0)
        expected = nameless.read()
    os.mkfifo("pipe")
    received = []
    thread = threading.Thread(target=lambda: received.append(Path("pipe").read_bytes()), daemon=True)
    thread.start()
    write("in.onnx", "pipe")
    thread.join()
    assert len(expected) == len(received[0]) > 1000


def test_accepts_a_plugin_operator_in_the_default_domain():
    model = dense()
    model.graph.node[1].op_type = "Plugin_TRT"
    assert "Plugin_TRT" in op_types(probing.preprocessed(model, skip_optimization=True, skip_symbolic_shape=True))


@needs_quantizer
def test_accepts_a_model_without_its_external_data_if_no_stage_reads_that():
    onnx.save(dense(24), "light.onnx", save_as_external_data=True, location="weights")
    light = onnx.load("light.onnx", load_external_data=False)
    quant_pre_process(light, "out.onnx", skip_optimization=True, skip_onnx_shape=True, skip_symbolic_shape=True)
    assert_close(dense(24), "out.onnx")


def test_accepts_the_old_keyword_marks_the_result_and_logs(caplog):
    with caplog.at_level(logging.INFO, "onnxruntime.quantization.shape_inference"):
        quant_pre_process(input_model_path="in.onnx", output_model_path="out.onnx")
    assert quant_utils.model_has_pre_process_metadata(onnx.load("out.onnx"))
    assert "symbolic shape inference" in caplog.text


# SymbolicShapeInference.infer_shapes, _infer_impl, _onnx_infer_subgraph, _infer_Loop, _broadcast_shapes


@pytest.mark.parametrize(("verbose", "logs"), [(0, False), (3, True)])
def test_shape_inference_returns_a_copy_and_logs_each_node_on_request(verbose, logs, caplog):
    model = dense()
    with caplog.at_level(logging.DEBUG, SHAPES.__module__):
        result = SHAPES.infer_shapes(model, verbose=verbose)
    assert model == dense() and len(result.graph.value_info) == 3
    assert ("Tanh: squash" in caplog.text) == logs


def test_a_pass_of_shape_inference_leaves_its_tables():
    inference = SHAPES(2**31 - 1, False, False, 0)
    inference._preprocess(probing.model("g (float[N, 4] x) => (int64[2] y) { y = Shape(x) }"))
    assert inference._infer_impl() is True and inference.run_ is False
    assert list(map(str, inference.sympy_data_["y"])) == ["N", "4"]
    assert inference.input_symbols_ == {"N"} and set(inference.known_vi_) == {"x", "y"}
    assert inference._broadcast_shapes([1, "N"], [3, 5, 1]) == [3, 5, "N"]


# quantize_static, quantize_dynamic, the constructors, the loaders, replace_gemm_with_matmul


class Pattern:
    def __len__(self):
        return 1

    def __contains__(self, name):
        return bool(re.match("sec", name))


@needs_quantizer
@pytest.mark.parametrize("excluded", [("second",), {"second": 1}.keys(), "first, second", Pattern()], ids=type)
def test_accepts_any_container_of_names_and_options_that_cannot_be_copied(excluded):
    options = {"nodes_to_exclude": excluded, "extra_options": {"WeightSymmetric": threading.Lock()}}
    assert "MatMul" in op_types(probing.dynamic(dense(), **options))


@needs_quantizer
def test_a_quantizer_edits_a_loaded_model_and_keeps_the_callers_objects():
    source = calibrator()
    source.collect_data(reader())
    model, ranges = quant_utils.load_model_with_shape_infer(Path("in.onnx")), source.compute_data()
    assert quant_utils.model_has_infer_metadata(model) and all(tensor.raw_data for tensor in model.graph.initializer)
    excluded, options, signed = ["first"], {"QuantizeBias": True}, QuantType.QInt8
    quantizer = quantization.QDQQuantizer(
        model, False, False, signed, signed, ranges, [], excluded, ["MatMul"], options
    )
    assert quantizer.quantize_model() is model and "DequantizeLinear" in op_types(model)
    assert quantizer.tensors_range is ranges and quantizer.extra_options is options
    assert quantizer.nodes_to_exclude is excluded and type(quantizer.model) is ONNXModel
    assert set(quantizer.quantized_value_map) == {"t", "v", "y"}


@needs_quantizer
def test_lowering_edits_the_model_in_place():
    ONNXModel(model := dense()).replace_gemm_with_matmul()
    assert [node.name for node in model.graph.node] == ["first_MatMul", "first_Add", "squash", "second"]


@needs_quantizer
def test_the_advice_to_preprocess_is_logged(caplog):
    probing.dynamic(dense())
    assert "pre-processing" in caplog.text


# augment_graph, create_inference_session, collect_data


@needs_quantizer
def test_a_calibrator_leaves_its_file_session_and_ranges():
    made = calibrator()
    outputs = [value.name for value in onnx.load("augmented_model.onnx").graph.output]
    assert outputs == [value.name for value in made.infer_session.get_outputs()] and "x_ReduceMin" in outputs
    assert made.collect_data(reader()) is None and made.intermediate_outputs == []
    assert made.compute_data() is made.calibrate_tensors_range and set(made.compute_data()) == {"x", "h", "t", "y"}


@needs_quantizer
def test_minmax_goes_on_from_restored_ranges_or_outputs():
    first, second, third = calibrator(), calibrator(), calibrator()
    first.collect_data(reader())
    second.calibrate_tensors_range = first.compute_data()
    second.collect_data(probing.Reader([]))
    assert second.compute_data()["x"].highest == first.compute_data()["x"].highest
    outputs = third.infer_session.run(None, {"x": np.full((4, 24), 99, "f")})
    third.intermediate_outputs.append(outputs)
    third.collect_data(reader())
    assert third.compute_data()["x"].highest == 99


@needs_quantizer
@pytest.mark.parametrize("method", [CalibrationMethod.MinMax, CalibrationMethod.Entropy], ids=str)
def test_accepts_samples_that_cannot_be_pickled(method):
    class Local(np.ndarray):
        pass

    values = np.ones((4, 24), "f")
    feeds = [
        {"x": values.view(Local)},
        {"x": (2 * values).tolist()},
        {"x": onnxruntime.OrtValue.ortvalue_from_numpy(3 * values)},
    ]
    made = calibrator(method)
    made.collect_data(types.SimpleNamespace(get_next=lambda: feeds.pop() if feeds else {}))
    assert made.compute_data()["x"].highest == 3


@needs_quantizer
@pytest.mark.parametrize("method", [CalibrationMethod.MinMax, CalibrationMethod.Entropy], ids=str)
def test_errors_keep_their_classes(method):
    with pytest.raises(ValueError, match="No data is collected"):
        calibrator(method).collect_data(probing.Reader([]))
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        calibrator(method).collect_data(probing.Reader([{"x": np.ones((1, 3), "f")}]))
    with pytest.raises(KeyError, match="the reader's own"):
        calibrator(method).collect_data(probing.Reader(feed["the reader's own"] for feed in [{}]))
