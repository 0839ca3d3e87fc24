import copy
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import assert_close, dense, files, needs_quantizer, posix, refuses, upstream, warns

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph import weights
from ortquant_fixes.storage import saving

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
