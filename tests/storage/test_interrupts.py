"""No signal costs a model, and a rerun clears what a kill leaves."""

import os
import shutil
import signal
from pathlib import Path

import onnx
import pytest
from support import dense, files, posix, python

from ortquant_fixes.graph import weights
from ortquant_fixes.storage import loading, saving, transaction
from ortquant_fixes.storage.saving import External

OUT = Path("m.onnx")
pytestmark = posix


@pytest.fixture(autouse=True)
def _ctrl_c_is_heard():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def save(width, external=None):
    with weights.scratch() as store:
        saving.save(store.set_aside(dense(width)), OUT, store, external)


def width(path=OUT):
    return onnx.load(str(path)).graph.initializer[0].dims[0]


def interrupting(function, at):
    calls = iter(range(99))

    def wrapper(*arguments):
        if next(calls) == at:
            signal.raise_signal(signal.SIGINT)
        return function(*arguments)

    return wrapper


def test_the_second_name_of_an_output_keeps_the_old_model_and_its_data():
    save(20, External())
    os.link(OUT, "backup.model")
    with weights.scratch() as store:
        saving.save(loading.load("backup.model", store), OUT, store, source=Path("backup.model"))
    assert not OUT.samefile("backup.model") and width() == width("backup.model") == 20


@pytest.mark.parametrize("new", [16, 24])
def test_a_file_that_is_held_open_is_finished_before_ctrl_c_counts(new, monkeypatch):
    save(20)
    monkeypatch.setattr(shutil, "copyfileobj", interrupting(shutil.copyfileobj, 0))
    with open(OUT, "rb") as held, pytest.raises(KeyboardInterrupt):
        save(new)
    assert width() == new and list(files()) == [OUT.name] and held.closed


@pytest.mark.parametrize("step", range(3))
def test_ctrl_c_between_the_renames_leaves_no_data_behind(step, monkeypatch):
    save(20, External())
    monkeypatch.setattr(os, "replace", interrupting(os.replace, step))
    with pytest.raises(KeyboardInterrupt):
        save(24, External())
    assert width() == 24 and sorted(files()) == ["m.onnx", "m.onnx.data"]


def test_a_rerun_clears_the_drafts_of_a_killed_run():
    save(20, External())
    program = """
import os, pathlib, support
from ortquant_fixes.graph import weights
from ortquant_fixes.storage import saving
os.fsync = lambda _: os._exit(9)
with weights.scratch() as store:
    saving.save(support.dense(24), pathlib.Path("m.onnx"), store, saving.External())
"""
    Path("tmp").mkdir()
    assert python("-c", program, TMPDIR=os.path.abspath("tmp")).returncode == 9
    shutil.rmtree("tmp")
    assert width() == 20 and len(files()) > 2
    save(24, External())
    assert sorted(files()) == ["m.onnx", "m.onnx.data"]


def test_the_drafts_of_a_run_in_progress_stay():
    with transaction.clearing_dead_drafts(OUT), transaction.transaction(OUT) as other:
        (draft := other.draft(OUT)).touch()
        save(20)
        assert draft.exists()
