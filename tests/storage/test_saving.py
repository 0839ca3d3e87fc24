import errno
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import dense, files, no_warning, refuses, warns

from ortquant_fixes.errors import MissingFileError
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.storage import data_files, loading, saving, transaction
from ortquant_fixes.storage.saving import External

OUT = Path("m.onnx")


def quantized():
    """Its weights w and v take 1,600 bytes each, and its bias b takes 80."""
    model = dense(20)
    model.producer_name = "onnx.quantize"
    return model


def save(external=None, model=None, path=OUT):
    with weights.scratch() as store:
        saving.save(store.set_aside(model or quantized()), path, store, external)


def locations(path=OUT):
    model = onnx.load(str(path), load_external_data=False)
    return {each.name: weights.reference(each).get("location") for each, _ in walk.tensors(model)}


@pytest.mark.parametrize("external", [None, External()], ids=["inline", "external"])
def test_a_rerun_keeps_the_data_that_a_neighbouring_model_uses(external):
    save(External())
    Path("copy.onnx").write_bytes(OUT.read_bytes())
    before, other = onnx.load("copy.onnx"), dense(24)
    with warns(r"^'m.onnx.data' exists .* goes to 'm.onnx.1.data'") if external else no_warning():
        save(external, other)
    assert onnx.load("copy.onnx") == before
    assert onnx.load(str(OUT)).graph.initializer[0].raw_data == other.graph.initializer[0].raw_data


def test_a_rerun_beside_a_strangers_file_warns_only_the_first_time():
    Path("m.onnx.data").write_bytes(b"theirs")
    with warns("may be another model's"):
        save(External())
    first = files()
    with no_warning():
        save(External())
    assert files() == first and locations()["w"] == "m.onnx.1.data"


def test_only_the_data_of_our_own_results_may_be_replaced():
    save(External())
    assert data_files.own_files(OUT, []) == {"m.onnx.data"}
    assert data_files.own_files(OUT, [Path("m.onnx.data").resolve()]) == set()
    for name in ("notes.onnx", ".ortquant-draft.onnx"):  # Neither is a model that needs the data.
        Path(name).write_bytes(OUT.read_bytes() if name.startswith(".") else b"not a model")
    assert data_files.own_files(OUT, []) == {"m.onnx.data"}
    with open("m.onnx.data", "ab") as file:
        file.write(b"someone else's")
    assert data_files.own_files(OUT, [], "m.onnx.data") == set()


def test_an_exporters_data_is_replaced_only_under_the_wanted_name():
    model = dense(20)
    save(External("w.bin"), model)
    assert data_files.own_files(OUT, []) == set() and data_files.own_files(OUT, [], "w.bin") == {"w.bin"}
    helper.set_model_props(model, {"onnx.quant.pre_process": "onnxruntime.quant"})
    save(External("w.bin"), model)
    assert data_files.own_files(OUT, []) == {"w.bin"}


@pytest.mark.parametrize("where", ["../data", "absolute", "missing"])
def test_data_outside_the_folder_is_never_ours(where):
    Path("out").mkdir()
    Path("data").write_bytes(bytes(1600))
    model = quantized()
    weights.point_at(model.graph.initializer[0], os.path.abspath("data") if where == "absolute" else where, 0, 1600)
    Path("out/m.onnx").write_bytes(model.SerializeToString())
    assert data_files.own_files(Path("out/m.onnx"), []) == set()


def test_the_inputs_data_is_kept_unless_the_input_is_replaced():
    save(External())
    Path("in.model").write_bytes(OUT.read_bytes())
    with weights.scratch() as store:
        saving.save(loading.load("in.model", store), OUT, store, source=Path("in.model"))
    assert sorted(files()) == ["in.model", "m.onnx", "m.onnx.data"]
    Path("in.model").replace(OUT)
    with weights.scratch() as store:
        saving.save(loading.load(OUT, store), OUT, store, source=OUT)
    assert list(files()) == ["m.onnx"]


@pytest.mark.parametrize(
    "external",
    [
        External("d"),
        External("d", attributes=True),
        External("d", threshold=80),
        External("d", threshold=1600),
        External("d", threshold=2000),
        External(one_file=False),
    ],
    ids=str,
)
def test_external_data_is_laid_out_as_onnx_does(external):
    model = quantized()
    model.graph.node.append(helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(np.ones(200), "k")))
    Path("theirs").mkdir(), Path("ours").mkdir()
    save(external, model, Path("ours/m.onnx"))
    onnx.save_model(
        model,
        "theirs/m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=external.one_file,
        location=external.location,
        size_threshold=external.threshold,
        convert_attribute=external.attributes,
    )
    ours, theirs = ({Path(name).name: data for name, data in files(side).items()} for side in ("ours", "theirs"))
    assert ours == theirs


def test_a_text_format_is_chosen_by_the_suffix():
    save(path=Path("m.textproto"))
    assert b"producer_name" in Path("m.textproto").read_bytes() and onnx.load("m.textproto") == quantized()


def test_a_model_that_is_too_large_even_with_external_data_is_refused(monkeypatch):
    monkeypatch.setattr(saving, "MOST_FILE_BYTES", 2000)
    with refuses("^'m.onnx' would exceed 2 GB. Lower external_data_size_threshold"):
        save(External(threshold=5000))
    assert files() == {}


def test_attributes_leave_a_model_that_is_too_large(monkeypatch):
    monkeypatch.setattr(saving, "MOST_FILE_BYTES", 2000)
    model = quantized()
    model.graph.node.append(helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(np.ones(400), "k")))
    with warns("^'m.onnx' would exceed the 2 GB"):
        save(model=model)
    assert locations() == {"w": "m.onnx.data", "v": "m.onnx.data", "b": None, "k": "m.onnx.data"}


@pytest.mark.parametrize("limit", [2000, 4000])
def test_a_scratch_file_holds_its_weights_if_they_fit(limit, monkeypatch):
    monkeypatch.setattr(saving, "MOST_FILE_BYTES", limit)
    with weights.scratch() as store:
        path = saving.save_scratch(store.set_aside(quantized()), store)
        assert (locations(path)["w"] is None) == (limit == 4000)
        assert onnx.load(str(path)).graph.initializer[0].raw_data == quantized().graph.initializer[0].raw_data


def test_a_failed_write_keeps_its_error_number(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space")

    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(OSError, match=r"Cannot write .*, which is left as it was: No space") as caught:
        save(External())
    assert caught.value.errno == errno.ENOSPC and files() == {}


def test_file_names_are_free_whatever_their_case():
    Path("theirs").touch(), Path("ours").touch()
    names = data_files.FileNames(Path("M.onnx"), {"ours"})
    claimed = [names.claim(wanted) for wanted in ("W", "w", "ours", "theirs", "m.ONNX", None)]
    assert claimed == ["W", "M.onnx.1.data", "ours", "M.onnx.2.data", "M.onnx.3.data", "M.onnx.4.data"]


def test_which_tensor_names_can_be_file_names():
    assert all(map(data_files.is_plain_name, ["w", "layer.0.weight", "console", "w (1)", "x" * 181]))
    assert not any(map(data_files.is_plain_name, ["", "a/b", "a:0", "CON", "nul.txt", ".hidden", "dot.", "x" * 182]))


def test_a_location_must_be_inside_the_outputs_folder():
    Path("sub").mkdir()
    data_files.require_inside("sub/data", OUT)
    for location in ("../data", "/data", "C:data", "sub\\..\\..\\data"):
        with refuses("must be a relative path inside the output folder"):
            data_files.require_inside(location, OUT)
    with refuses("folder of the external data location 'other/data' does not exist"):
        data_files.require_inside("other/data", OUT)


def test_an_output_that_cannot_be_written_is_refused_first(monkeypatch):
    Path("folder").mkdir(), Path("old").touch()
    with refuses("^The output 'folder' is a folder"):
        transaction.require_writable(Path("folder"))
    with pytest.raises(MissingFileError, match=r"does not exist\. Create it first"):
        transaction.require_writable(Path("nowhere/new"))
    monkeypatch.setattr(os, "access", lambda _path, mode: not mode & os.W_OK)
    with refuses("^The output 'old' is not writable"):
        transaction.require_writable(Path("old"))
    with refuses("^The folder .* of the output 'new' is not writable"):
        transaction.require_writable(Path("new"))


def write(path, data=b"new"):
    with transaction.whole_file(path) as draft:
        draft.write_bytes(data)
    return draft


def test_a_draft_is_hidden_beside_its_file_and_keeps_the_suffix():
    draft = write(OUT)
    assert draft.parent == OUT.resolve().parent and draft.name.startswith(".ortquant-") and draft.suffix == ".onnx"
    assert files() == {"m.onnx": b"new"}


@pytest.mark.parametrize("old", [b"", b"old"])
def test_whoever_has_the_output_open_sees_the_new_content(old):
    OUT.write_bytes(old)
    with open(OUT, "rb") as held:
        write(OUT)
        assert held.read() == b"new"
    assert files() == {"m.onnx": b"new"}


def test_in_a_read_only_folder_the_file_itself_is_rewritten(monkeypatch):
    OUT.write_bytes(b"old")
    monkeypatch.setattr(os, "access", lambda path, _mode: not os.path.isdir(path))
    monkeypatch.delattr(os, "replace")
    assert write(OUT).parent != OUT.resolve().parent and files() == {"m.onnx": b"new"}


@pytest.mark.parametrize(("number", "content"), [(errno.EBUSY, b"new"), (errno.EACCES, b"new"), (errno.EIO, b"old")])
def test_a_file_that_cannot_be_replaced_is_rewritten(number, content, monkeypatch):
    def refuse(*_):
        raise OSError(number, "refused")

    OUT.write_bytes(b"old")
    monkeypatch.setattr(os, "replace", refuse)
    if content == b"new":
        write(OUT)
    else:
        with pytest.raises(OSError, match="refused"):
            write(OUT)
    assert files() == {"m.onnx": content}


@pytest.mark.parametrize("old", [b"", b"o"])
def test_a_file_that_is_held_open_is_as_it_was_after_a_failed_copy(old, monkeypatch):
    def half(_source, target):
        target.write(b"ha")
        raise OSError(errno.ENOSPC, "No space")

    OUT.write_bytes(old)
    monkeypatch.setattr("shutil.copyfileobj", half)
    with open(OUT, "rb"), pytest.raises(OSError, match="No space"):
        write(OUT)
    assert files() == {"m.onnx": old}


def with_reference(**entries):
    model = dense(20)
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    OUT.write_bytes(model.SerializeToString())
    return model


@pytest.mark.parametrize("entries", [{}, {"length": "0"}, {"length": "1600"}, {"offset": "4"}])
def test_the_shape_says_how_much_external_data_is_read(entries):
    offset, data = int(entries.get("offset", 0)), np.arange(400, dtype=np.float32).tobytes()
    Path("d").write_bytes(bytes(offset) + data)
    with_reference(location="d", **entries)
    with weights.scratch() as store:
        assert store.read(loading.load(OUT, store).graph.initializer[0]) == data


@pytest.mark.parametrize(
    ("entries", "content", "cause"),
    [
        ({"offset": "-4"}, bytes(1600), "has a wrong offset or length"),
        ({"length": "many"}, bytes(1600), "has a wrong offset or length"),
        ({"length": "1"}, bytes(1600), "has a wrong offset or length"),
        ({"offset": "1"}, bytes(1600), r"is too short \(truncated\): 1600 bytes, of at least 1601"),
        ({"length": "9999"}, bytes(1600), r"is too short \(truncated\): 1600 bytes, of at least 9999"),
        ({}, b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
    ],
    ids=["offset", "text", "length", "short", "long", "lfs"],
)
def test_wrong_external_data_is_named(entries, content, cause):
    Path("d").write_bytes(content)
    with_reference(location="d", **entries)
    with weights.scratch() as store, refuses(f"^'d', the external data of 'w' in 'm.onnx', {cause}"):
        loading.load(OUT, store)


def test_a_model_proto_must_be_whole():
    with weights.scratch() as store:
        with refuses("^The given ModelProto lacks the external data of 'w'"):
            loading.load(with_reference(location="d"), store)
        for field in ("graph", "opset_import"):
            model = dense()
            model.ClearField(field)
            with refuses("^The given ModelProto has no graph or no opset"):
                loading.load(model, store)
