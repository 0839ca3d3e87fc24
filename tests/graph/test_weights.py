import io
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.storage import loading
from ortquant_fixes.storage.saving import InlineModel


def tensor(count, dtype=np.float32, name="t"):
    return numpy_helper.from_array(np.arange(count).astype(dtype), name)


def layered():
    """A small and a large tensor in the main graph, in a branch and in an attribute."""
    model = probing.model("""g (bool c) => (float[300] y) { y = If(c) <
        then_branch = a () => (float[300] u) { u = Neg(inner) },
        else_branch = b () => (float[300] v) { v = Neg(w) }> }""")
    model.graph.initializer.extend([tensor(2, name="small"), tensor(300, name="w")])
    model.graph.node[0].attribute[0].g.initializer.extend([tensor(2, name="inner_small"), tensor(300, name="inner")])
    model.graph.node.append(helper.make_node("Constant", [], ["k"], value=tensor(400, name="constant")))
    return model


def on_disk(model):
    return [each.name for each, _ in walk.tensors(model) if weights.is_external(each)]


@pytest.mark.parametrize(
    ("element_type", "size"), [(TensorProto.FLOAT, 36), (TensorProto.BOOL, 9), (TensorProto.DOUBLE, 72), (0, 0)]
)
def test_the_size_comes_from_the_shape_and_type(element_type, size):
    assert weights.byte_size(TensorProto(data_type=element_type, dims=[3, 3])) == size


def test_two_4_bit_values_share_a_byte():
    assert [weights.byte_size(TensorProto(data_type=TensorProto.INT4, dims=[n])) for n in (1, 2, 3)] == [1, 1, 2]


def test_what_counts_as_large():
    assert weights.is_large(tensor(256)) and not weights.is_large(tensor(255))
    assert weights.is_large(tensor(2**17, np.int64)) and not weights.is_large(tensor(2**17 - 1, np.int64))
    assert not weights.is_large(helper.make_tensor("t", TensorProto.FLOAT, [300], [0] * 300))  # It has no raw data.


@pytest.mark.parametrize(("limit", "expected"), [(2800, ["w"]), (2799, ["w", "inner", "constant"])])
def test_nested_tensors_go_to_disk_only_when_they_are_too_much_together(limit, expected, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_NESTED_BYTES", limit)
    model = layered()
    with weights.scratch() as store:
        light = store.set_aside(model)
        assert on_disk(light) == expected and model == layered()
        InlineModel(light, store).write(file := io.BytesIO())
        assert file.getvalue() == model.SerializeToString()
        store.bring_all_in(light)
    assert light == model


@pytest.mark.parametrize(("limit", "expected"), [(2808, ["w"]), (2807, ["w", "inner", "constant"])])
def test_loading_leaves_the_same_tensors_on_disk(limit, expected, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_NESTED_BYTES", limit)
    onnx.save(layered(), "m.onnx", save_as_external_data=True, location="d", size_threshold=0, convert_attribute=True)
    with weights.scratch() as store:
        model = loading.load("m.onnx", store)
        assert on_disk(model) == expected and store.source_files == [Path("d").resolve()]
        assert list(store.folder.iterdir()) == []  # The user's data is not copied until onnxruntime needs it.
        staged = store.stage(model)
        assert sorted(path.name for path in store.folder.iterdir()) == ["0.data", "1.onnx"]
        assert onnx.load(str(staged)) == onnx.load("m.onnx")
        store.bring_all_in(model)
    assert model == onnx.load("m.onnx")


def test_an_outline_has_all_but_the_large_data():
    model = layered()
    model.doc_string = model.graph.doc_string = "kept"
    expected = copy_of(model)
    expected.graph.initializer[1].ClearField("raw_data")
    assert weights.outline(model) == expected
    stub = weights.outline(model, "nowhere").graph.initializer[1]
    assert weights.is_external(stub)
    assert weights.reference(stub) == {"location": "nowhere", "offset": "0", "length": "0"}


def test_a_reference_needs_neither_offset_nor_length():
    with weights.scratch() as store:
        (store.folder / "data").write_bytes(bytes(range(20)))
        bare = TensorProto(data_type=TensorProto.UINT8, dims=[3], data_location=TensorProto.EXTERNAL)
        bare.external_data.add(key="location", value="data")
        assert store.read(bare) == bytes([0, 1, 2])
        weights.point_at(bare, "data", 4, 5)
        assert store.read(bare) == bytes([4, 5, 6, 7, 8])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.int8])
@pytest.mark.parametrize("rows", [1, 600])
def test_arrays_survive_the_store(dtype, rows):
    array = np.arange(rows * 2).reshape(rows, 2).astype(dtype)
    assert not weights.is_external(weights.from_array(array, "t"))  # No job is running.
    with weights.scratch():
        stored = weights.from_array(array, "t")
        assert stored.name == "t" and weights.is_external(stored) == (rows > 1)
        found = weights.to_array(stored)
    assert found.dtype == dtype and np.array_equal(found, array)


@pytest.mark.parametrize(("dims", "values"), [([], [0.1]), ([1], [0.1]), ([2], [0.1, 3])])
def test_floats_without_raw_data(dims, values):
    found = weights.to_array(helper.make_tensor("t", TensorProto.FLOAT, dims, values))
    assert found.dtype == np.float32 and np.array_equal(found, np.float32(values).reshape(dims))


def test_the_current_store():
    with weights.current_or_scratch() as outer:
        with weights.current_or_scratch() as inner:
            assert inner is outer is weights.current()
        with weights.using(None):
            assert weights.current() is None
    assert weights.current() is None and not outer.folder.exists()


@pytest.mark.parametrize("size", [0, 127, 128, 1024, 2**14 - 1, 2**14])
def test_the_streamed_size_is_known_before_writing(size):
    model = layered()
    model.graph.initializer.append(tensor(size, np.uint8))
    with weights.scratch() as store:
        inline = InlineModel(store.set_aside(model), store)
        inline.write(file := io.BytesIO())
    assert file.getvalue() == model.SerializeToString() and abs(inline.size - model.ByteSize()) <= 2


def test_data_that_does_not_fit_its_shape_is_not_streamed():
    model = layered()
    model.graph.initializer[1].dims[0] += 1
    with weights.scratch() as store, refuses("^The data of 'w' does not fit its shape"):
        InlineModel(model, store).write(io.BytesIO())
