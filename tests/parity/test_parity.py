"""Each job runs on upstream and with the fixes, in a process for each. Where upstream is right, the bytes are equal."""

import functools
from pathlib import Path

import numpy as np
import onnx
import pytest
from parity import jobs, models
from support import assert_close, python, run, stable_bytes

from ortquant_fixes.runtime.release import release_is


def cases(upstream_is_right):
    chosen = [number for number, job in enumerate(jobs.JOBS) if job.upstream_is_right == upstream_is_right]
    return pytest.mark.parametrize("number", chosen, ids=lambda number: str(jobs.JOBS[number]))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of_side(side):
        folder = tmp_path_factory.mktemp(side)
        done = python(jobs.__file__, side, folder)
        assert done.returncode == 0, done.stderr[-2000:]
        return folder

    return lambda side, number: of_side(side) / str(number)


def content(path):
    if path.suffix != ".onnx" or release_is(">=1.19"):
        return path.read_bytes()
    return stable_bytes(onnx.load(str(path), load_external_data=False))


def written(folder):
    return {path.name: content(path) for path in Path(folder).iterdir()}


@cases(upstream_is_right=True)
def test_the_bytes_are_upstreams(number, results):
    theirs, ours = written(results("upstream", number)), written(results("patched", number))
    assert "out.onnx" in theirs, theirs
    if ours != theirs:
        assert written(results("upstream-again", number)) == theirs, "upstream does not agree with itself"
    assert ours == theirs


def assert_right(job, folder):
    assert not (folder / "error").exists(), (folder / "error").read_text("utf-8")
    source = models.constant("value") if job.model.startswith("constant") else jobs.MODELS[job.model]()
    result, feed = onnx.load(str(folder / "out.onnx")), models.feeds(source)[0]
    assert_close(source, result, 1e-6 if job.tool == "preprocess" else 0.05, feed)
    np.testing.assert_allclose(run(result, feed, optimize=True), run(result, feed), atol=0.1)


@cases(upstream_is_right=False)
def test_the_model_is_right_where_upstreams_is_not(number, results):
    assert_right(jobs.JOBS[number], results("patched", number))
    with pytest.raises(Exception):  # noqa: B017  (onnxruntime's errors share no base class.)
        assert_right(jobs.JOBS[number], results("upstream", number))
