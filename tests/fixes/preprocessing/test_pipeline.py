"""Tests of the arguments of `quant_pre_process`, and of how it reads and writes models."""

import io
from pathlib import Path

import onnx
import pytest
from fix_support import preprocess
from support import assert_close, dense, files, needs_quantizer, op_types, refuses

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime import optimizer, sessions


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
