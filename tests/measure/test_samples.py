from pathlib import Path

import numpy as np
import onnx
import pytest
from support import refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.measure.conforming import Inputs
from ortquant_fixes.measure.samples import read_samples

MODEL = probing.model("g (float[N, 3] x, int64[N] i) => (float[N, 3] y) { y = Neg(x) }")
X, IDS = np.arange(36, dtype="f").reshape(12, 1, 3), np.arange(12).reshape(12, 1)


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
