"""What preprocessing does with each option, and what it says when a stage fails."""

import io
from pathlib import Path

import onnx
import pytest
from onnx import helper
from support import assert_close, assert_parity, dense, files, needs_quantizer, no_warning, op_types, refuses, warns

import ortquant_fixes
from ortquant_fixes.fixes import model_files, probing, seams
from ortquant_fixes.fixes.hosts import pipeline
from ortquant_fixes.fixes.preprocessing import optimizer_faults, preprocess_stages, validity
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime import optimizer, release, sessions

NOTHING = {"skip_optimization": True, "skip_onnx_shape": True, "skip_symbolic_shape": True}


def preprocess(*arguments, **options):
    seams.upstream("quantization.shape_inference").quant_pre_process(*arguments, **options)


@pytest.fixture
def run():
    with weights.scratch() as store:
        yield pipeline.Run(None, dict(NOTHING), store, None, "'in.onnx'", dense())


def test_both_paths_are_needed():
    with refuses(r"^quant_pre_process needs an input model and output_model_path\.$"):
        preprocess(None, "out.onnx")
    with refuses("needs an input model"):
        preprocess(dense(), None)


def test_streams_and_the_old_name_of_the_input():
    preprocess(io.BytesIO(dense(32).SerializeToString()), stream := io.BytesIO())
    onnx.save(dense(32), "in.onnx")
    preprocess(input_model_path="in.onnx", output_model_path="out.onnx")
    assert onnx.load_from_string(stream.getvalue()) == onnx.load("out.onnx")


@pytest.mark.parametrize("skip", [[], ["preprocess-outputs"], ["preprocess-stages"]], ids=str)
def test_the_options_for_external_data(skip):
    ortquant_fixes.install(skip=skip)
    options = {"save_as_external_data": True, "external_data_size_threshold": 100}
    preprocess(dense(32), "one.onnx", all_tensors_to_one_file=True, external_data_location=Path("data"), **options)
    preprocess(dense(32), "each.onnx", **options)
    sizes = {name: len(data) for name, data in files().items() if not name.endswith(".onnx")}
    assert sizes == {"data": 8320, "w": 4096, "v": 4096, "b": 128}
    assert_close(dense(32), "one.onnx", 1e-6)


def test_a_location_outside_the_folder_is_refused_only_where_it_is_used():
    options = {"save_as_external_data": True, "external_data_location": "../data"}
    with refuses("must be a relative path inside"):
        preprocess(dense(), "out.onnx", all_tensors_to_one_file=True, **options)
    preprocess(dense(), "out.onnx", **options)
    assert list(files()) == ["out.onnx"]


@needs_quantizer
def test_unloaded_data_passes_only_when_no_stage_reads_it():
    onnx.save(dense(32), "in.onnx", save_as_external_data=True, location="data")
    model = onnx.load("in.onnx", load_external_data=False)
    preprocess(copy_of(model), "out.onnx", skip_optimization=True, skip_onnx_shape=True)
    assert_close(dense(32), "out.onnx", 0)
    for options in ({"skip_optimization": True}, {"skip_onnx_shape": True}):
        with refuses("lacks the external data"):
            preprocess(model, "out.onnx", **options)


@pytest.mark.parametrize(
    ("version", "newest"), [("1.22.1", 6), ("1.23.0", 9), ("1.24.0", 10)], ids=["1.22", "1.23", "1.24"]
)
def test_old_opsets_are_upgraded_as_each_release_does(version, newest, run, monkeypatch):
    monkeypatch.setattr(release, "version", lambda: version)
    for opset, expected in ((newest, 11), (newest + 1, newest + 1)):
        source = probing.model("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset)
        assert walk.default_opset(preprocess_stages._upgrade_as_release_does(source, run)) == expected


def test_the_options_of_symbolic_inference_reach_it():
    source = probing.model("g (float[N] x, float[M] z) => (float[K] y) { y = Add(x, z) }")
    assert_parity(lambda: probing.preprocessed(source, auto_merge=True, skip_optimization=True))


@pytest.mark.parametrize("version", ["1.23.0", "1.24.0", "1.31.0"])
@pytest.mark.parametrize("body", ["y = Neg(x)", "t = Neg(w)  y = Add(x, t)"], ids=["unchanged", "folded"])
def test_the_optimizers_work_is_dropped_only_if_there_was_none(version, body, run, monkeypatch):
    monkeypatch.setattr(release, "version", lambda: version)
    source = probing.model(f"g (float[2] x) => (float[2] y) {{ {body} }}", w=(2,))
    assert (preprocess_stages._optimize(source, run) is source) == (version == "1.24.0" and body == "y = Neg(x)")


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


def test_folded_weights_that_do_not_fit_one_file_are_written_beside_it(monkeypatch):
    def only_external(staged, store, external, run_optimizer=optimizer._run_optimizer):
        if not external:
            raise RuntimeError("too large")
        return run_optimizer(staged, store, external)

    text = "g (float[2, 32] x) => (float[2, 32] y) { t = Transpose(w)  h = MatMul(x, t)  y = MatMul(h, v) }"
    source = probing.model(text, w=(32, 32), v=(32, 32))
    monkeypatch.setattr(optimizer, "_run_optimizer", only_external)
    with weights.scratch() as store:
        monkeypatch.setattr(optimizer, "MOST_FILE_BYTES", 4 * 8193)
        with pytest.raises(RuntimeError, match="too large"):
            optimizer.optimized(store.set_aside(source), store)
        monkeypatch.setattr(optimizer, "MOST_FILE_BYTES", 4 * 8192)
        store.bring_all_in(result := optimizer.optimized(store.set_aside(source), store))
    assert op_types(result) == ["MatMul", "MatMul"]
    assert_close(source, result, 1e-6)


def test_a_model_that_preprocessing_spoilt_is_not_written(run):
    spoilt = dense()
    spoilt.graph.node[1].input[0] = "nothing"
    with refuses(r"^Preprocessing made 'in.onnx' invalid, so nothing was written: .*nothing.* Try skip_optimization"):
        validity._verify(spoilt, run)


def test_a_model_that_only_onnx_rejects_gets_a_note(run):
    run.source.graph.name = ""
    validity._verify(run.source, run)
    (note,) = run.notes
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
def test_a_missing_library_or_kernel_says_nothing_against_a_model(kind, node, is_accepted, run):
    model = probing.model(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = {node} }}")
    model.opset_import.append(helper.make_opsetid("example", 1))
    assert validity._is_refused(model, run) != is_accepted


def test_an_output_keeps_its_declared_type_and_no_annotation_is_empty():
    source = probing.model("g (float[2] x) => (float[2] y) { t = example.Mystery(x)  y = example.Mystery(t) }")
    source.opset_import.append(helper.make_opsetid("example", 1))
    source.graph.value_info.add(name="t")
    result = probing.preprocessed(source, **NOTHING)
    assert result.graph.output == source.graph.output and not result.graph.value_info


def with_function(body, opsets='"": 17'):
    text = f"""g (float[2, 4] x) => (float[2, 4] y) {{ h = MatMul(x, w)  f = local.F(h, w)  y = MatMul(f, w) }}
        <domain: "local", opset_import: [{opsets}]> F (a, b) => (c) {{ {body} }}"""
    source = probing.model(text, w=(4, 4))
    source.graph.node[1].name = "call"
    return source


def test_a_function_without_anything_to_quantize_stays():
    source = with_function("c = Neg(a)")
    assert op_types(probing.preprocessed(source, skip_optimization=True)) == op_types(source)


def test_a_function_around_an_unknown_operator_asks_for_its_library():
    source = with_function("c = example.Mystery(a)", '"example": 1')
    source.opset_import.append(helper.make_opsetid("example", 1))
    with refuses(r"cannot be optimized\. onnxruntime does not know the operator 'Mystery' of domain 'example'"):
        probing.preprocessed(source)


@needs_quantizer
def test_a_listed_call_stands_for_its_body_and_no_more():
    source = with_function("t = MatMul(a, b)  u = Neg(t)  c = MatMul(u, b)")
    assert op_types(probing.dynamic(source, nodes_to_exclude=["call"])).count("MatMulInteger") == 2
    result = probing.dynamic(source, nodes_to_quantize=["call"])
    assert op_types(result)[-1] == "MatMul" and op_types(result).count("MatMulInteger") == 2
    assert "F" in op_types(probing.dynamic(with_function("c = Neg(a)")))


@pytest.mark.parametrize(("loads", "is_hoisted"), [([True], False), ([False, False], False), ([False, True], True)])
def test_branch_constants_move_only_if_that_makes_the_model_load(loads, is_hoisted, run, monkeypatch):
    source = probing.model("""g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] u) <float[2] k = {3, 4}> { u = Mul(x, k) },
        else_branch = b () => (float[2] v) { v = Neg(x) }> }""")
    assert optimizer_faults._loads_optimized(source) and not optimizer_faults._loads_optimized(onnx.ModelProto())
    answers = iter(loads)
    monkeypatch.setattr(optimizer_faults, "_loads_optimized", lambda model: model.HasField("graph") and next(answers))
    assert bool(optimizer_faults._hoist_in_unoptimized(source, run).graph.initializer) == is_hoisted
    assert not optimizer_faults._hoist_if_it_helps(dense(), run)


def too_new(ir_version=8, opset=17, ml_opset=1, body="y = Neg(x)"):
    model = probing.model(f"g (float[2] x) => (float[2] y) {{ {body} }}", opset, ir_version)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", ml_opset))
    return model


def test_all_that_is_too_new_is_named():
    with refuses("newer") as caught:
        model_files._check_versions(too_new(99, 98, 97, "y = ai.onnx.ml.Binarizer(x)"), "'m'", False)
    assert str(caught.value) == (
        f"'m' has IR version 99 and opset 98 and opset 97 ai.onnx.ml, newer than onnxruntime {release.version()} "
        "supports. Upgrade onnxruntime, or export the model for an older version."
    )
    with no_warning():
        model_files._check_versions(too_new(ml_opset=97), "'m'", True)  # No node uses that domain.
        model_files._check_versions(too_new(body="y = ai.onnx.ml.Binarizer(x)"), "'m'", True)


def test_a_model_that_onnx_knows_is_refused_only_if_a_session_is_needed(monkeypatch):
    monkeypatch.setattr(model_files, "_is_supported", lambda *_: False)
    newest = too_new(onnx.IR_VERSION, onnx.defs.onnx_opset_version())
    with warns("newer than"):
        model_files._check_versions(newest, "'m'", False)
    with refuses("newer than"):
        model_files._check_versions(newest, "'m'", True)
    with no_warning():
        model_files._check_versions(too_new(7, 13), "'m'", True)  # Every supported release takes these.
    with warns("newer than"):
        probing.preprocessed(newest, **NOTHING)
    monkeypatch.setattr(model_files, "release_is", lambda releases: release.covers(releases, "1.30.0"))
    with refuses("newer than"):
        probing.preprocessed(newest)


def test_a_library_that_is_missing_or_no_library_is_refused():
    with pytest.raises(FileNotFoundError, match=r"absent\.so' does not exist"):
        ortquant_fixes.register_custom_ops_library("absent.so")
    Path("empty.so").touch()
    with refuses("empty.so' does not load as a custom operator library"):
        ortquant_fixes.register_custom_ops_library("empty.so")
    assert not any(name.endswith("empty.so") for name in sessions.registered_libraries())


def test_a_session_that_only_loads_neither_packs_weights_nor_logs():
    settings = sessions.for_loading(sessions.BASIC).session_options()
    assert settings.get_session_config_entry("session.disable_prepacking") == "1" and not settings.enable_mem_pattern
    assert (int(settings.graph_optimization_level), settings.log_severity_level) == (sessions.BASIC, 4)


@needs_quantizer
@pytest.mark.parametrize("is_patched", [False, True], ids=["ours", "around-a-patcher"])
def test_upstreams_loaders_and_saver_touch_only_their_output(is_patched, monkeypatch):
    tools, saver = (seams.upstream(f"quantization.{name}") for name in ("quant_utils", "onnx_model"))
    if is_patched:
        for module, name in (
            (tools, "generate_identified_filename"),
            (tools, "load_model_with_shape_infer"),
            (saver.ONNXModel, "_check_init"),
        ):
            if original := getattr(module, name, None):
                monkeypatch.setattr(module, name, lambda *args, original=original: original(*args))
    onnx.save(dense(32), "in.onnx", save_as_external_data=True, location="data")
    Path("in-inferred.onnx").write_bytes(b"the user's")
    before, given = files(), dense(32)
    for model in (
        tools.load_model_with_shape_infer(Path("in.onnx")),
        tools.save_and_reload_model_with_shape_infer(given),
    ):
        assert len(model.graph.value_info) == 2 and given == dense(32) and files() == before
        assert model.graph.initializer[0].HasField("data_location")
        assert_close(dense(32), model, 0)
    saver.ONNXModel(dense(32)).save_model_to_file(stream := io.BytesIO())
    assert onnx.load_from_string(stream.getvalue()) == dense(32)
    Path("out").mkdir()
    for _ in range(2):
        saver.ONNXModel(dense(32)).save_model_to_file("out/m.onnx", use_external_data_format=True)
    assert len(files("out")["out/m.onnx.data"]) == 8192
    saver.ONNXModel(dense(32)).save_model_to_file("out/one.onnx")
    assert files().keys() - before.keys() == {"out/m.onnx", "out/m.onnx.data", "out/one.onnx"}
