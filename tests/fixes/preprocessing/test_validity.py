"""Tests of the fixes in `fixes/preprocessing/validity.py`."""

import onnx
import pytest
from fix_support import NOTHING, preprocess
from onnx import helper
from support import assert_close, dense, files, refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.preprocessing import validity


def test_a_model_that_preprocessing_spoilt_is_not_written(pipeline_run):
    spoilt = dense()
    spoilt.graph.node[1].input[0] = "nothing"
    with refuses(r"^Preprocessing made 'in.onnx' invalid, so nothing was written: .*nothing.* Try skip_optimization"):
        validity._verify(spoilt, pipeline_run)


def test_a_model_that_only_onnx_rejects_gets_a_note(pipeline_run):
    pipeline_run.source.graph.name = ""
    validity._verify(pipeline_run.source, pipeline_run)
    (note,) = pipeline_run.notes
    assert note.startswith("The model fails onnx's verification, though a runtime may accept it: Field 'name'")


@pytest.mark.parametrize(
    ("kind", "node", "is_accepted"),
    [
        ("float", "example.Mystery(x)", True),
        ("float", "Mystery(x)", True),
        ("bfloat16", "Sigmoid(x)", True),
        ("int64", "Sigmoid(x)", False),
    ],
)
def test_a_missing_library_or_kernel_says_nothing_against_a_model(kind, node, is_accepted, pipeline_run):
    model = probing.model(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = {node} }}")
    model.opset_import.append(helper.make_opsetid("example", 1))
    assert validity._is_refused(model, pipeline_run) != is_accepted


def test_an_output_keeps_its_declared_type_and_no_annotation_is_empty():
    source = probing.model("g (float[2] x) => (float[2] y) { t = example.Mystery(x)  y = example.Mystery(t) }")
    source.opset_import.append(helper.make_opsetid("example", 1))
    source.graph.value_info.add(name="t")
    result = probing.preprocessed(source, **NOTHING)
    assert result.graph.output == source.graph.output and not result.graph.value_info


def test_the_interface_of_an_ir3_model_stays():
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { t = Transpose(w)  y = MatMul(x, t) }"
    source = probing.model(text, opset=9, ir_version=3, w=(4, 4))
    helper.set_model_props(source, {"author": "us"})
    result = probing.preprocessed(source)
    assert [value.name for value in result.graph.input] == ["x"] and result.graph.output[0] == source.graph.output[0]
    assert source.metadata_props[0] in result.metadata_props
    assert_close(source, result, 1e-6)


def test_a_model_that_fails_verification_is_named_and_not_written():
    source = probing.model("g (float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }")
    source.graph.node[0].name = "mixer"
    onnx.save(source, "in.onnx")
    with refuses("in.onnx.*verification.*mixer"):
        preprocess("in.onnx", "out.onnx")
    assert list(files()) == ["in.onnx"]
