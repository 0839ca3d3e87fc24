"""Tests of the fixes in `fixes/model_files.py`."""

import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from fix_support import NOTHING
from onnx import helper
from onnxruntime import quantization
from support import assert_close, dense, files, needs_quantizer, no_warning, posix, refuses, upstream, warns

from ortquant_fixes.fixes import model_files, probing, seams
from ortquant_fixes.graph import weights
from ortquant_fixes.runtime import release
from ortquant_fixes.storage import saving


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


WIDTH = 40


def preprocess(source, output, external=False, **options):
    tool = seams.upstream("quantization.shape_inference").quant_pre_process
    tool(source, output, save_as_external_data=external, **{"all_tensors_to_one_file": True, **options})


def static(source, output, external=False, **options):
    reader = probing.Reader(probing.samples(dense(WIDTH)))
    quantization.quantize_static(
        source, output, reader, use_external_data_format=external, reduce_range=True, **options
    )


def dynamic(source, output, external=False, **options):
    quantization.quantize_dynamic(source, output, use_external_data_format=external, reduce_range=True, **options)


every_tool = pytest.mark.parametrize(
    "tool", [preprocess, *(pytest.param(tool, marks=needs_quantizer) for tool in (static, dynamic))]
)


@pytest.fixture
def source(tmp_path, monkeypatch):
    for name in ("in put é", "out", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    onnx.save(dense(WIDTH), path := Path("in put é/model.onnx"), save_as_external_data=True, location="weights")
    return path


@every_tool
def test_only_the_output_is_written_with_plain_permissions(tool, source):
    source.with_name("model-inferred.onnx").write_text("the user's")
    before = files()
    tool(source, Path("out/é.onnx"))
    assert files() == before | files("out") and len(files("out")) == 1
    assert Path("out/é.onnx").stat().st_mode == source.stat().st_mode
    assert_close(dense(WIDTH), "out/é.onnx")


@needs_quantizer
@pytest.mark.parametrize("tool", [preprocess, static, dynamic])
def test_the_callers_objects_are_untouched(tool):
    options = {} if tool is preprocess else {"extra_options": {"WeightSymmetric": True}, "nodes_to_exclude": ["first"]}
    model, before = dense(WIDTH), copy.deepcopy(options)
    tool(model, "out.onnx", **options)
    assert model == dense(WIDTH) and options == before


@posix
@every_tool
def test_a_model_and_data_that_are_symbolic_links(tool, source):
    for index, path in enumerate(sorted(source.parent.iterdir())):
        path.symlink_to(path.rename(f"blob{index}").resolve())
    tool(source, "out/m.onnx")
    assert_close(dense(WIDTH), "out/m.onnx")


@every_tool
def test_threads_share_an_input(tool, source):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: tool(source, f"out/{index}.onnx"), range(8)))
    for index in range(8):
        assert_close(dense(WIDTH), f"out/{index}.onnx")


@every_tool
def test_a_rerun_replaces_its_own_data_and_keeps_the_mode(tool, source):
    tool(source, "out/m.onnx", external=True)
    first = files("out")
    os.chmod("out/m.onnx", 0o640)
    mode = os.stat("out/m.onnx").st_mode  # Windows keeps only whether the file is writable.
    tool(source, "out/m.onnx", external=True)
    assert {name: len(data) for name, data in files("out").items()} == {name: len(data) for name, data in first.items()}
    assert os.stat("out/m.onnx").st_mode == mode
    tool(source, "out/m.onnx")
    assert list(files("out")) == ["out/m.onnx"]


@every_tool
def test_a_strangers_file_is_never_replaced(tool, source):
    Path("out/m.onnx.data").write_text("not ours")
    with warns("m.onnx.data' exists"):
        tool(source, "out/m.onnx", external=True)
    assert Path("out/m.onnx.data").read_text() == "not ours"
    assert_close(dense(WIDTH), "out/m.onnx")


@every_tool
def test_in_place_with_external_data(tool, source):
    tool(source, source, external=True)
    assert_close(dense(WIDTH), source)


@every_tool
@pytest.mark.parametrize("step", range(3))
def test_each_moment_of_a_rerun_shows_a_whole_model(tool, source, step, monkeypatch):
    preprocess(source, "out/m.onnx", external=True)
    before, replace, calls = files("out"), os.replace, iter(range(9))

    def interrupted(*paths):
        assert_close(dense(WIDTH), "out/m.onnx")  # What a kill here would leave.
        if next(calls) == step:
            raise KeyboardInterrupt
        replace(*paths)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tool(source, "out/m.onnx", external=True)
    assert_close(dense(WIDTH), "out/m.onnx")
    assert files("tmp") == {} and not list(Path("out").glob(".*")) and (step or files("out") == before)


@every_tool
@pytest.mark.parametrize("external", [False, True])
def test_a_full_disk_leaves_everything_as_it_was(tool, source, external, monkeypatch):
    tool(source, "out/m.onnx", external)
    before = files()

    def full(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"m\.onnx.*No space"):
        tool(source, "out/m.onnx", external)
    assert files() == before


@every_tool
def test_a_result_that_is_too_large_gets_external_data(tool, source, monkeypatch):
    monkeypatch.setattr(saving, "MOST_FILE_BYTES", 3500)
    with warns("2 GB"):
        tool(source, "out/m.onnx")
    assert sorted(files("out")) == ["out/m.onnx", "out/m.onnx.data"]
    assert_close(dense(WIDTH), "out/m.onnx")


def test_a_tensors_name_never_becomes_a_path():
    model = probing.model("g (float[1, 40] x) => (float[1, 40] y) { y = MatMul(x, w) }", w=(40, 40))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "../..\\up"
    onnx.save(model, "in.onnx")
    preprocess("in.onnx", "out.onnx", external=True, all_tensors_to_one_file=False)
    assert sorted(files()) == ["in.onnx", "out.onnx", "out.onnx.1.data"]


def edit(path, change):
    change(model := onnx.load(path, load_external_data=False))
    path.write_bytes(model.SerializeToString())


def relocate(location):
    return lambda path: edit(
        path, lambda model: weights.point_at(model.graph.initializer[0], location, 0, 4 * WIDTH**2)
    )


SPOILT = {
    "does not exist": Path.unlink,
    "is a folder": lambda path: (path.unlink(), path.mkdir()),
    "is empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:90]),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "ORT format": lambda path: path.write_bytes(b"\x14\0\0\0ORTM" + bytes(40)),
    "is missing": lambda path: path.with_name("weights").unlink(),
    "too short": lambda path: path.with_name("weights").write_bytes(bytes(2000)),
    "outside the model's folder": relocate("../weights"),
    "lies outside": relocate("C:\\weights"),
    "IR version 99": lambda path: edit(path, lambda model: setattr(model, "ir_version", 99)),
    "opset 99": lambda path: edit(path, lambda model: setattr(model.opset_import[0], "version", 99)),
    "reads 'x'": lambda path: edit(path, lambda model: model.graph.ClearField("input")),
}


@every_tool
@pytest.mark.parametrize("cause", SPOILT)
def test_a_bad_file_is_named_with_the_cause(tool, source, cause):
    SPOILT[cause](source)
    with refuses(rf"model\.onnx.*{cause}"):
        tool(source, "out/m.onnx")
    assert files("out") == {}


@every_tool
def test_a_missing_output_folder(tool, source):
    with pytest.raises(FileNotFoundError, match=r"nowhere.*does not exist"):
        tool(source, "nowhere/m.onnx")


@needs_quantizer
@pytest.mark.parametrize("external", [False, True])
def test_a_model_whose_data_the_caller_has_not_loaded_is_saved_as_upstream_saves_it(external):
    onnx.save(dense(WIDTH), "in.onnx", save_as_external_data=True, location="in.data")

    def save(folder):
        model = onnx.load("in.onnx", load_external_data=False)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1024, "f"), "added"))
        Path(folder).mkdir()
        wrapper = seams.upstream("quantization.onnx_model").ONNXModel(model)
        wrapper.save_model_to_file(f"{folder}/out.onnx", use_external_data_format=external)
        return {Path(path).name: content for path, content in files(folder).items()}

    with upstream():
        theirs = save("theirs")
    assert save("ours") == theirs and ("out.onnx.data" in theirs) == external
