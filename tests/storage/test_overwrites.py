from pathlib import Path

import onnx
import pytest
from support import dense, refuses

from ortquant_fixes.storage.overwrites import refuse_overwrites

IN, OUT, DATA = Path("in.onnx"), Path("out.onnx"), ["all.npz", Path("folder"), "mine.py:samples", None, [{}]]


@pytest.fixture(autouse=True)
def _files():
    onnx.save(dense(32), IN, save_as_external_data=True, location="in.data")
    Path("folder/test_data_set_0").mkdir(parents=True)
    for name in ("all.npz", "mine.py", "folder/0.NPZ", "folder/test_data_set_0/input_0.pb", "folder/old.onnx"):
        Path(name).touch()


@pytest.mark.parametrize("kind", ["output", "report"])
@pytest.mark.parametrize(
    ("path", "role"),
    [
        ("in.data", "external data of 'in.onnx'"),
        ("folder/../all.npz", "samples in 'all.npz'"),
        ("mine.py", "samples in 'mine.py'"),
        ("folder/0.NPZ", "samples in .*0.NPZ"),
        ("folder/test_data_set_0/input_0.pb", "samples in .*input_0.pb"),
    ],
)
def test_what_is_read_is_not_overwritten(kind, path, role):
    with refuses(f"The {kind} .* would overwrite the {role}"):
        refuse_overwrites([IN], DATA, **{kind: Path(path)})


@pytest.mark.parametrize("report", ["in.onnx", "out.onnx", "out.onnx.data", "out.onnx.2.data"])
def test_a_report_replaces_no_model(report):
    with refuses(f"The report '{report}' would overwrite"):
        refuse_overwrites([IN], DATA, OUT, Path(report))


@pytest.mark.parametrize("output", ["in.onnx", "folder/old.onnx", "new.onnx"])
def test_working_in_place_and_replacing_an_old_result_are_allowed(output):
    assert refuse_overwrites([IN], DATA, Path(output), Path("folder/new.onnx.data")) is None


def test_a_missing_folder_is_refused():
    with refuses("does not exist"):
        refuse_overwrites([IN], report=Path("no/page.html"))
