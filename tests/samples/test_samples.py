import sys
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.sources import read_samples

MODEL = probing.model("g (float[N, 3] x, int64[N] i) => (float[N, 3] y) { y = Neg(x) }")
X, IDS = np.arange(36, dtype="f").reshape(12, 1, 3), np.arange(12, dtype=np.int64).reshape(12, 1)


def read(data):
    return list(read_samples(data, Inputs(MODEL), Path()))


def folder(change=lambda arrays: arrays):
    Path("data").mkdir()
    for index in range(12):
        np.savez(f"data/{index}.npz", **change({"x": X[index], "i": IDS[index]}))
    for stray in (".DS_Store", "._0.npz", "notes.txt"):
        Path("data", stray).write_text("stray")
    return "data"


def protobuf_folders():
    for index in range(12):
        Path(f"test_data_set_{index}").mkdir()
        for position, array in enumerate((X, IDS)):
            onnx.save_tensor(onnx.numpy_helper.from_array(array[index]), f"test_data_set_{index}/input_{position}.pb")
    return "."


FORMS = {
    "folder": folder,
    "wider-types": lambda: folder(lambda a: {"x": a["x"].astype(">f8"), "i": a["i"].astype(np.int32), "label": 1}),
    "no-batch-axis": lambda: folder(lambda a: {name: array[0] for name, array in a.items()}),
    "recorded": lambda: folder() and ".",
    "test-data": protobuf_folders,
    "stacked": lambda: np.savez_compressed("all.npz", x=X, i=IDS) or "all.npz",
    "one-batch": lambda: np.savez("all.npz", x=np.asfortranarray(X[:, 0]), i=IDS[:, 0]) or "all.npz",
    "reader": lambda: probing.Reader([{"x": x, "i": i} for x, i in zip(X, IDS, strict=True)]),
}


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_samples(make):
    feeds = read(make())
    np.testing.assert_equal(feeds, [{"x": x, "i": i} for x, i in zip(X, IDS, strict=True)])
    assert {(feed["x"].dtype, feed["i"].dtype) for feed in feeds} == {(X.dtype, IDS.dtype)}


AMBIGUOUS = {
    "uint8 for the input 'x'": lambda a: a | {"x": a["x"].astype(np.uint8)},
    "float64 for the input 'i'": lambda a: a | {"i": a["i"] + 0.5},
    "lacks the input 'i'": lambda a: {"x": a["x"]},
    r"shape \[3, 1\] for the input 'x'": lambda a: a | {"x": a["x"].T},
    "pickles are never loaded": lambda a: a | {"x": np.array([{}], object)},
}


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_an_ambiguous_sample_is_refused_by_name(message):
    with refuses(rf"0\.npz.*{message}"):
        read(folder(AMBIGUOUS[message]))


class Tensor:
    """As much of a PyTorch tensor that needs gradients as loaders show."""

    def __init__(self, array, dtype=None):
        self.array, self.shape, self.dtype = array, array.shape, dtype or array.dtype

    def detach(self):
        return self

    cpu = detach

    def float(self):
        return Tensor(self.array)

    def numpy(self):
        assert self.dtype != "torch.bfloat16"
        return self.array


class Dataset:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return X[index % 12], IDS[index % 12], index


def labelled(data, model=MODEL):
    samples = read_samples(data, Inputs(model), Path())
    return [samples.load(index) for index in samples.indexes]


YIELDED = {
    "tuple": lambda x, i, label: (x, i, label),
    "list of tensors": lambda x, i, label: [Tensor(x, "torch.bfloat16"), Tensor(i), Tensor(np.array(label))],
    "inputs and label": lambda x, i, label: ((x, i), label),
    "dict and label": lambda x, i, label: [{"x": Tensor(x), "i": i}, label],
    "tokenizer": lambda x, i, label: UserDict(x=x[0].tolist(), i=i.tolist(), labels=label, text="a"),
}


@pytest.mark.parametrize("make", YIELDED.values(), ids=YIELDED)
def test_what_loaders_yield(make):
    found = labelled(lambda: map(make, X, IDS, range(12)))
    np.testing.assert_equal([each.feed for each in found], [{"x": x, "i": i} for x, i in zip(X, IDS, strict=True)])
    assert [each.label for each in found] == list(range(12))


@pytest.mark.parametrize(
    "make",
    [
        Dataset,
        lambda: {"x": X, "i": IDS, "label": range(12)},
        lambda: np.savez("all.npz", x=X[:, 0], i=IDS[:, 0], labels=np.arange(12)) or "all.npz",
        lambda: folder(lambda arrays: arrays | {"label": arrays["i"][0]}),
    ],
)
def test_labels_come_with_their_samples(make):
    assert [(each.feed["i"].item(), np.asarray(each.label).item()) for each in labelled(make())] == list(
        enumerate(range(12))
    )


def test_a_lone_array_a_list_of_numbers_and_an_encoding():
    model = probing.model("g (int64[1, N] input_ids) => (int64[1, N] y) { y = Neg(input_ids) }")
    encoding = SimpleNamespace(ids=[4, 5], attention_mask=[1, 1], type_ids=[0, 0])
    found = labelled([np.array([[4, 5]]), [4, 5], [[4, 5]], encoding, (encoding, "cat")], model)
    assert [each.feed["input_ids"].tolist() for each in found] == [[[4, 5]]] * 5
    assert [each.label for each in found] == [None] * 4 + ["cat"]


def test_a_loader_may_be_endless_and_reuse_its_buffers(monkeypatch):
    def endless(x, label):
        while True:
            x += 1
            label += 1
            yield x, IDS[0], label

    monkeypatch.setattr("ortquant_fixes.samples.loaders.MOST_SAMPLES", 3)
    found = labelled(endless(np.zeros((1, 3), "f"), np.zeros(1)))
    assert [(each.feed["x"].max(), each.label[0]) for each in found] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([(1, 2, 3, 4)], "Sample 0 has 4 parts, and the model takes 'x', 'i'"),
        (["a.jpg"], "Sample 0 is a str"),
        (7, "The data is a int"),
        ([], "gave no samples"),
        ("mine.py", "Name the function"),
        ("none.py:samples", "'none.py' does not exist"),
        ("mine.py:other", "has no function 'other'"),
        ("mine.py:broken", "'mine.py:broken' raised ZeroDivisionError"),
        ("mine.py:short", "Sample 0 of 'mine.py:short' lacks the input 'i'"),
    ],
)
def test_bad_data_is_named(data, message, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("mine.py").write_text("def broken(): yield 1 / 0\nshort = [{'x': 1}]", "utf-8")
    with refuses(message):
        read(data)


def test_folders_of_several_models_are_not_mixed():
    Path(folder()).rename("other")
    with refuses("several folders of samples: 'data', 'other'"):
        read(folder() and ".")


def scattered(*names):
    """A sample under each name. Return the numbers of those that are read, and the notices."""
    for number, name in enumerate(names):
        path, array = Path("data", name), np.full(3 + ("unfit" in name), number, "f")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".pb":
            onnx.save_tensor(onnx.numpy_helper.from_array(array), path)
        else:
            with open(path, "wb") as file:
                np.savez(file, x=array) if path.suffix == ".npz" else np.save(file, array)
    inputs = Inputs(probing.model("g (float[3] x) => (float[3] y) { y = Neg(x) }"))
    return [feed["x"][0] for feed in read_samples("data", inputs, Path())], " ".join(inputs.notices)


@pytest.mark.parametrize(
    "names",
    [
        ("b.npz", "a.npy", "test_data_set_0/input_0.pb"),
        ("a.npy", "input_0.pb", "test_data_set_0/input_0.pb"),
        ("inner/0.npy", "inner/1.npy"),
        ("a/b/c/0.npz", "a/b/c/1.npy"),
        ("model/test_data_set_0/input_0.pb", "model/test_data_set_1/input_0.pb"),
    ],
)
def test_every_kind_of_sample_in_a_folder_is_read(names):
    assert scattered(*names) == (list(range(len(names))), "")


@pytest.mark.parametrize(
    ("names", "named"),
    [
        (("0.npz", "unfit.npy"), "unfit.npy"),
        (("0.npz", "more/deeper/1.npy"), "deeper'"),
        (("a/0.npy", "a/b/1.npy"), "b'"),
        (("0.npz", "1.csv"), "1.csv"),
        (("a/0.npz", "1.png"), "1.png"),
    ],
)
def test_what_is_not_read_is_named(names, named):
    numbers, notices = scattered(*names)
    assert numbers == [0] and named in notices


def test_a_folder_without_samples_says_what_it_holds():
    with refuses(r"holds no samples, only '.*0\.png'"):
        scattered("0.png")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"1.5,2\n", "text"), (b"", "empty"), (b"\x80\x04N.", "a pickle"), (b"\x89PNG\0", "another format")],
)
@pytest.mark.parametrize("data", ["data", "data/0.npy"])
def test_a_file_of_another_format_is_refused_with_the_cause(content, cause, data):
    Path("data").mkdir()
    Path("data/0.npy").write_bytes(content)
    with refuses(rf"0\.npy' is no \.npz or \.npy file: .*{cause}"):
        read(data)


def test_a_loader_script_imports_its_neighbours_and_hides_no_module(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("code").mkdir()
    Path("code/neighbour_of_loader.py").write_text("ROW = [[1.0, 2, 3]]", "utf-8")
    Path("code/pytest.py").write_text("from neighbour_of_loader import ROW\ndef samples(): yield ROW, [7]", "utf-8")
    assert read("code/pytest.py:samples")[0]["x"].tolist() == [[1, 2, 3]] and sys.modules["pytest"] is pytest


def test_a_loaders_samples_are_kept_in_the_scratch_folder_which_the_caller_removes():
    Path("scratch").mkdir()
    samples = read_samples(({"x": x, "i": i} for x, i in zip(X, IDS, strict=True)), Inputs(MODEL), Path("scratch"))
    assert len(list(Path("scratch").rglob("*.npz"))) == len(samples) == 12


@pytest.mark.parametrize(
    ("parts", "names", "label"),
    [((X[1],), "x m", None), ((X[1], 7), "x m", 7), ((7,), "x", 7), ((None,), "x", None), ((None, 7), "x", 7)],
)
def test_a_part_that_fits_an_optional_input_is_no_label(parts, names, label):
    model = probing.model("g (float[N, 3] x, optional(float[N, 3]) m) => (float[N, 3] y) { y = Neg(x) }")
    sample = read_samples([(X[0], *parts)], Inputs(model), Path()).load(0)
    assert list(sample.feed) == names.split() and sample.label == label
