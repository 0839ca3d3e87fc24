"""What Windows makes hard: files that are open or mapped, and names outside the code page. They run on every system."""

import errno
import gc
import os
import zipfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization.shape_inference import quant_pre_process
from support import assert_close, dense, files, needs_quantizer, python, refuses, warns

from ortquant_fixes.cli.main import main
from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import weights
from ortquant_fixes.samples import files as sample_files
from ortquant_fixes.samples.inputs import Inputs

pytestmark = needs_quantizer
NAME = "模型 é"
WIDTH = 256  # So that the bias is external too. Unlike a packed weight, it stays mapped.


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    """The temporary folder lies below the user's name, which may be in any script."""
    for folder in (NAME, f"{NAME} tmp"):
        Path(folder).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / f"{NAME} tmp"))
    onnx.save(dense(WIDTH), "in.onnx")
    rows = np.random.default_rng(0).standard_normal((36, WIDTH)).astype(np.float32)
    np.savez("data.npz", x=rows)


COMMANDS = {
    "preprocess": ["preprocess", "--save-as-external-data", "--all-tensors-to-one-file"],
    "equalize": ["preprocess", "--data", "data.npz", "--save-as-external-data", "--all-tensors-to-one-file"],
    "dynamic": ["quantize", "--use-external-data-format"],
    "search": ["quantize", "--data", "data.npz", "--target", "cosine=0.5", "--objective", "size", "--dynamic"],
    "static": ["quantize", "--data", "data.npz", "--quant-format", "QDQ", "--use-external-data-format"],
}
every_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


@every_command
def test_names_outside_the_code_page_and_no_scratch_file_left(command):
    source, output = Path(NAME, f"{NAME}.onnx"), Path(NAME, f"{NAME} out.onnx")
    assert main([*COMMANDS["preprocess"], "in.onnx", str(source)]) == 0
    assert main([*command, str(source), str(output)]) == 0
    assert main(["compare", str(source), str(output), "--data", "data.npz", "--report", f"{NAME}.html"]) == 0
    gc.collect()
    assert os.listdir(f"{NAME} tmp") == []


@every_command
def test_a_rerun_while_a_session_holds_the_earlier_result(command):
    assert main([*command, "in.onnx", "out.onnx"]) == 0
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # So that the weights stay mapped.
    session = onnxruntime.InferenceSession("out.onnx", options, providers=["CPUExecutionProvider"])
    feed = probing.samples(dense(WIDTH))[0]
    before = session.run(None, feed)
    assert main([*command, "in.onnx", "out.onnx"]) == 0
    assert np.array_equal(session.run(None, feed), before)
    assert_close(dense(WIDTH), "out.onnx", 0.2)


def test_data_that_cannot_be_replaced_gets_another_name(monkeypatch):
    options = {"save_as_external_data": True, "all_tensors_to_one_file": True}
    quant_pre_process("in.onnx", "out.onnx", **options)
    replace = os.replace

    def refuse_data(draft, path):
        if Path(path).name == "out.onnx.data":
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(draft, path)

    monkeypatch.setattr(os, "replace", refuse_data)
    with warns("'out.onnx.data' is in use.*goes to 'out.onnx.1.data'"):
        quant_pre_process("in.onnx", "out.onnx", **options)
    assert sorted(name for name in files() if not name.startswith("data.")) == [
        "in.onnx",
        "out.onnx",
        "out.onnx.1.data",
    ]
    assert_close(dense(WIDTH), "out.onnx")


@pytest.mark.parametrize(
    "array", [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.array(["a", "bé"]), np.zeros((0, 3))]
)
@pytest.mark.parametrize("version", [(1, 0), (2, 0)])
def test_an_archives_array_is_mapped_as_numpy_loads_it(array, version):
    with zipfile.ZipFile("one.npz", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array(member, array, version)
    mapped = sample_files._mapped_arrays(Path("one.npz"))["x"]
    assert mapped.dtype == array.dtype and np.array_equal(mapped, array)


def test_python_objects_are_never_mapped():
    np.savez("objects.npz", x=np.array([{}, {}]))
    with refuses("'objects.npz' does not hold plain arrays .x.npy holds Python objects"):
        sample_files.from_path(Inputs(dense(WIDTH)), Path("objects.npz"))


def test_a_scratch_folder_that_is_in_use_is_removed_at_exit(monkeypatch):
    at_exit = []
    monkeypatch.setattr("atexit.register", lambda *call, **options: at_exit.append(partial(*call, **options)))
    with weights.scratch():
        pass
    assert at_exit == []
    with monkeypatch.context() as in_use, weights.scratch() as store:
        store.new_path().touch()
        in_use.setattr(os, "unlink", mock.Mock(side_effect=PermissionError))
    assert store.folder.exists()
    at_exit.pop()()
    assert not store.folder.exists()


def test_a_console_that_lacks_a_character_gets_its_escape():
    done = python("-m", "ortquant_fixes.preprocess", "in.onnx", "模型.onnx", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and done.stdout.startswith(r"Wrote \u6a21\u578b.onnx")


@pytest.mark.parametrize("command", ["preprocess", "quantize"])
def test_the_null_device_as_output(command):
    before = files()
    assert main([command, "in.onnx", os.devnull]) == 0
    assert files() == before
