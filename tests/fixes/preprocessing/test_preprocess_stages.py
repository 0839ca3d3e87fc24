"""Tests of the fixes in `fixes/preprocessing/preprocess_stages.py`."""

import itertools

import onnx
import pytest
from fix_support import preprocess
from onnx import helper, numpy_helper
from support import assert_close, assert_parity, dense, files, warns

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.preprocessing import preprocess_stages
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.opsets import upgraded
from ortquant_fixes.runtime import release


@pytest.mark.parametrize(
    ("version", "newest"), [("1.22.1", 6), ("1.23.0", 9), ("1.24.0", 10)], ids=["1.22", "1.23", "1.24"]
)
def test_old_opsets_are_upgraded_as_each_release_does(version, newest, pipeline_run, monkeypatch):
    monkeypatch.setattr(release, "version", lambda: version)
    for opset, expected in ((newest, 11), (newest + 1, newest + 1)):
        source = probing.model("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset)
        assert walk.default_opset(preprocess_stages._upgrade_as_release_does(source, pipeline_run)) == expected


def test_the_options_of_symbolic_inference_reach_it():
    source = probing.model("g (float[N] x, float[M] z) => (float[K] y) { y = Add(x, z) }")
    assert_parity(lambda: probing.preprocessed(source, auto_merge=True, skip_optimization=True))


@pytest.mark.parametrize("version", ["1.23.0", "1.24.0", "1.31.0"])
@pytest.mark.parametrize("body", ["y = Neg(x)", "t = Neg(w)  y = Add(x, t)"], ids=["unchanged", "folded"])
def test_the_optimizers_work_is_dropped_only_if_there_was_none(version, body, pipeline_run, monkeypatch):
    monkeypatch.setattr(release, "version", lambda: version)
    source = probing.model(f"g (float[2] x) => (float[2] y) {{ {body} }}", w=(2,))
    assert (preprocess_stages._optimize(source, pipeline_run) is source) == (
        version == "1.24.0" and body == "y = Neg(x)"
    )


def test_a_failure_of_the_optimizer_or_of_onnxs_inference_is_one_warning(monkeypatch, caplog):
    def fail(*_):
        raise onnx.shape_inference.InferenceError("broken\nhere")

    monkeypatch.setattr(preprocess_stages, "optimized", fail)
    monkeypatch.setattr(onnx.shape_inference, "infer_shapes", fail)
    ortquant_fixes.install(skip="verification")
    with warns("failed") as caught:
        preprocess(dense(), "out.onnx", skip_symbolic_shape=True)
    assert [str(each.message) for each in caught] == [
        "The given ModelProto: onnxruntime's optimizer failed, so the model stays unoptimized: broken here "
        "onnx's shape inference failed: broken here"
    ]
    assert caplog.messages == ["The optimizer failed: broken here"]


SKIPS = ("skip_optimization", "skip_onnx_shape", "skip_symbolic_shape")
every_skip = pytest.mark.parametrize(
    "flags", [dict(zip(SKIPS, row, strict=True)) for row in itertools.product([False, True], repeat=3)], ids=str
)


@every_skip
@pytest.mark.parametrize("external", [False, True])
def test_external_weights_survive(flags, external, tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(dense(32), "in/m.onnx", save_as_external_data=True, location="weights")
    preprocess("in/m.onnx", "out.onnx", save_as_external_data=external, **flags)
    (tmp_path / "in").rename("gone")
    assert_close(dense(32), "out.onnx", 1e-6)


@every_skip
def test_constants_keep_their_types_also_as_text(flags):
    text = """g (float[N, 4] x) => (uint8[N, 4] q, float scale, uint8 zero, int64[N, 4] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  s = Shape(x)  k = Constant<value_int = 3>()
        f = ConstantOfShape<value = int64[1] {7}>(s)  y = Mul(f, k) }"""
    result = probing.preprocessed(source := probing.model(text), **flags)
    assert_close(source, result, 0)
    for tensor in result.graph.initializer:  # The printer of older onnx releases leaves out raw data.
        tensor.CopyFrom(
            helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, numpy_helper.to_array(tensor).ravel())
        )
    assert_close(source, onnx.parser.parse_model(onnx.printer.to_text(result)), 0)


OLD = {
    "upsample": (
        9,
        "g (float[1, 1, 3, 3] x) => (float[1, 1, 6, 6] y) <float[4] s = {1, 1, 2, 2}> "
        '{ y = Upsample<mode = "linear">(x, s) }',
    ),
    "shrinking": (
        10,
        "g (float[1, 1, 5, 5] x) => (float[1, 1, 3, 3] y) <float[4] s = {1, 1, 0.6, 0.6}> { y = Resize(x, s) }",
    ),
    "hardmax": (11, "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Hardmax(x) }"),
    "split": (13, "g (float[4] x) => (float[2] y, float[2] z) { y, z = Split(x) }"),
    "scan": (
        8,
        """g (float[2, 3] s, float[2, 5, 3] x) => (float[2, 3] y) { y = Scan(s, x) <num_scan_inputs = 1,
        body = b (float[3] a, float[3] e) => (float[3] r) { r = Add(a, e) }> }""",
    ),
}


@pytest.mark.parametrize(("opset", "text"), OLD.values(), ids=OLD)
def test_an_opset_upgrade_keeps_the_results(opset, text):
    source = probing.model(text, opset)
    if opset == 8:
        source.graph.node[0].input.insert(0, "")  # No sequence_lens, which older parsers cannot write.
    assert_close(source, probing.preprocessed(source), 1e-6)
    assert_close(source, upgraded(copy_of(source), 19), 1e-6)


def test_an_unknown_operator_gives_a_valid_model_and_one_warning():
    source = probing.model("g (float[2] x) => (float[2] y) { t = example.Mystery(x)  u = Relu(t)  y = Relu(u) }")
    source.opset_import.append(helper.make_opsetid("example", 1))
    with warns("optimizer failed.*--custom-ops-library.*Mystery node that gives 't' is unknown") as caught:
        result = probing.preprocessed(source)
    onnx.checker.check_model(result)
    assert len(caught) == 1 and result.graph.output == source.graph.output and files() == {}
