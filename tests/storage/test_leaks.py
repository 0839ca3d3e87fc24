"""A model can read only the files in its own folder."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import posix, refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.storage import loading

MODEL = Path("download/m.onnx")
VALUES = np.arange(4, dtype=np.float32)


def external(location):
    weights.point_at(tensor := onnx.TensorProto(name="w", data_type=1, dims=[4]), location, 0, 16)
    return tensor


def sparse(tensor):
    return helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(4, dtype=np.int64)), [4])


def function(model, **attributes):
    body = [helper.make_node("Mystery", [], ["out"], domain="example", **attributes)]
    model.functions.append(helper.make_function("local", "F", [], ["out"], body, []))
    return model.functions[-1]


PLACES = {
    "initializer": lambda model, tensor: model.graph.initializer.append(tensor),
    "sparse initializer": lambda model, tensor: model.graph.sparse_initializer.append(sparse(tensor)),
    "sparse constant": lambda model, tensor: model.graph.node.append(
        helper.make_node("Constant", [], ["w"], sparse_value=sparse(tensor))
    ),
    "default of a function": lambda model, tensor: function(model).attribute_proto.append(
        helper.make_attribute("a", tensor)
    ),
    "subgraph of a function": lambda model, tensor: function(model, body=helper.make_graph([], "b", [], [], [tensor])),
}


def download(location, place="initializer"):
    Path("download").mkdir(), Path("private").mkdir()
    VALUES.tofile("private/secret")
    PLACES[place](model := probing.model("g (float[4] x) => (float[4] y) { y = Neg(x) }"), external(location))
    MODEL.write_bytes(model.SerializeToString())
    return model


def read(path=MODEL):
    with weights.scratch() as store:
        (tensor,) = (each for each in walk.all_tensors(loading.load(path, store)) if each.name == "w")
        assert not weights.is_external(tensor)
        return numpy_helper.to_array(tensor)


@pytest.mark.parametrize("place", PLACES)
def test_data_is_read_from_the_models_folder_and_never_from_the_working_directory(place):
    model = download("data", place)
    (-VALUES).tofile("data")
    with refuses("is missing"):
        read()
    with refuses("lacks the external data of 'w'"):
        read(model)
    VALUES.tofile("download/data")
    assert (read() == VALUES).all()


def test_shape_inference_reads_no_sparse_data_from_the_working_directory():
    with refuses("sparse tensor 'w' is not loaded"):
        probing.inferred(download("private/secret", "sparse initializer"))


@posix
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("location", "target"), [("link", "../private/secret"), ("link/secret", "../private")])
def test_a_link_out_of_the_folder_is_refused(location, target, place):
    download(location, place)
    os.symlink(target, "download/link")
    with refuses("is a link to .*secret', outside the model's folder"):
        read()


@posix
def test_links_may_lead_to_the_folder_of_the_model_itself():
    download("data")
    os.symlink("../private/secret", "download/data")
    os.symlink(MODEL.rename("private/blob").resolve(), MODEL)
    assert (read() == VALUES).all()


@posix
def test_a_hard_link_is_refused_if_onnx_refuses_it():
    download("data")
    os.link("private/secret", "download/data")
    try:
        onnx.load(str(MODEL))
    except onnx.checker.ValidationError:
        with refuses("is a hard link"):
            read()
    else:
        assert (read() == VALUES).all()


REPOSITORY = Path("hub/models--owner--name")
SNAPSHOT = REPOSITORY / "snapshots/main/onnx"
SHARED = {"m.onnx": Path("hub/blobs/ab", "ab" * 32), "data": Path("hub/blobs/cd", "cd" * 32)}


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def move(path, target):
    """Leave a link behind."""
    target.parent.mkdir(parents=True, exist_ok=True)
    link(path, path.rename(target))


def cached(*shared):
    """The Hugging Face cache, with these files in the store that all repositories share."""
    download("data"), VALUES.tofile("download/data"), SNAPSHOT.mkdir(parents=True)
    for name in SHARED:
        move(Path("download", name), SNAPSHOT / name), move(SNAPSHOT / name, REPOSITORY / "blobs" / name)
        if name in shared:
            move(REPOSITORY / "blobs" / name, SHARED[name])
    Path("hub/blobs/.huggingface-shared-blobs").write_bytes(b"1\n")


@posix
@pytest.mark.parametrize("shared", [["m.onnx"], ["data"], ["m.onnx", "data"]])
def test_files_in_the_shared_store_of_the_hugging_face_cache(shared):
    cached(*shared)
    assert (read(SNAPSHOT / "m.onnx") == VALUES).all()
    assert (read() == VALUES).all()  # Through the user's own links to the snapshot.


FORGERIES = {
    "no marker": lambda: os.remove("hub/blobs/.huggingface-shared-blobs"),
    "a blob that leads elsewhere": lambda: link(REPOSITORY / "blobs/data", "private/secret"),
    "a store entry that leads elsewhere": lambda: link(SHARED["data"], "private/secret"),
    "a store that lies elsewhere": lambda: move(Path("hub/blobs"), Path("private/blobs")),
    "no blob of the repository": lambda: link(SNAPSHOT / "data", SHARED["data"]),
    "another repository's blob": lambda: (
        link(Path("hub/models--other/blobs/data"), SHARED["data"]),
        link(REPOSITORY / "blobs/data", "hub/models--other/blobs/data"),
    ),
    "a neighbour of the model in the store": lambda: link(
        SNAPSHOT / "data", SHARED["data"].rename(SHARED["m.onnx"].with_name("ab" + "0" * 62))
    ),
}


@posix
@pytest.mark.parametrize("forge", FORGERIES.values(), ids=FORGERIES)
def test_a_layout_that_only_resembles_the_cache_is_refused(forge):
    cached("m.onnx", "data"), forge()
    with refuses("outside the model's folder"):
        read(SNAPSHOT / "m.onnx")
