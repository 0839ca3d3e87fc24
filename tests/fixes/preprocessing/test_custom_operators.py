"""With the real onnxruntime-extensions."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from support import needs_quantizer, op_types, refuses

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime import sessions

extensions = pytest.importorskip("onnxruntime_extensions")


@pytest.fixture(autouse=True)
def _no_libraries(monkeypatch):
    monkeypatch.setattr(sessions, "_libraries", {})


def wrapped():
    text = """g (float[2, 4] x) => (float[2, 4] y) { a = local.Halves(x)  b = MatMul(a, w)  y = Tanh(b) }
        <domain: "local", opset_import: ["": 17, "ai.onnx.contrib": 1]>
        Halves (i) => (o) { n, p = ai.onnx.contrib.NegPos(i)  o = Sub(p, n) }"""
    model = probing.model(text, w=(4, 4))
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    return model


def test_a_missing_library_names_the_operator_and_the_option():
    with refuses("NegPos.*--custom-ops-library"):
        probing.preprocessed(wrapped())


def test_a_file_that_is_no_library_is_refused(tmp_path):
    (tmp_path / "ops.so").write_text("text")
    with refuses("ops.so"):
        ortquant_fixes.register_custom_ops_library("ops.so")


@pytest.mark.parametrize("skip_optimization", [False, True])
def test_the_operator_is_inlined_and_typed_and_the_users_sessions_are_untouched(skip_optimization):
    ortquant_fixes.register_custom_ops_library(extensions.get_library_path())
    result = probing.preprocessed(wrapped(), skip_optimization=skip_optimization)
    (custom,) = (node for node in result.graph.node if node.op_type == "NegPos")
    assert {v.name for v in result.graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT} >= set(
        custom.output
    )
    with pytest.raises(Exception, match="not a registered"):
        onnxruntime.InferenceSession(result.SerializeToString(), providers=["CPUExecutionProvider"])


@needs_quantizer
@pytest.mark.parametrize("prepare", [probing.preprocessed, lambda model: model], ids=["preprocessed", "direct"])
def test_the_matmul_after_it_is_quantized(prepare):
    ortquant_fixes.register_custom_ops_library(extensions.get_library_path())
    result = probing.static(prepare(wrapped()), reduce_range=True)
    assert op_types(result).count("DequantizeLinear") == 3
    feed = probing.samples(result)[0]
    wanted, got = (
        sessions.Session(model.SerializeToString(), sessions.for_few_runs(sessions.ALL)).run([], feed)[0]
        for model in (probing.preprocessed(wrapped()), result)
    )
    assert np.linalg.norm(got - wanted) <= 0.1 * np.linalg.norm(wanted)
