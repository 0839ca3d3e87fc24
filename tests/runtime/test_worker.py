"""Sessions live in a worker process, whose crash, hang or hunger for memory never reaches the caller."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import posix, python, refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime import server, sessions, worker
from ortquant_fixes.runtime.server import Limits, Settings
from ortquant_fixes.runtime.sessions import Runner

NEGATION = "g (float[N] x) => (float[N] y) { y = Neg(x) }"
ENDLESS = """g (float[N] x) => (float[N] y) <bool yes = {1}, int64 most = {9000000000000}> {
    y = Loop(most, yes, x) <
    body = b (int64 i, bool on, float[N] a) => (bool again, float[N] c) { again = Identity(on)  c = Neg(a) }> }"""
FEED = {"x": np.float32([1, 2])}


def runner(text=NEGATION, name="m.onnx"):
    onnx.save(probing.model(text), name)
    return Runner(Path(name), "the model")


def negates(opened):
    return opened.run(FEED)["y"].tolist() == [-1, -2]


def test_a_run_that_never_ends_fails_alone():
    bystander, endless = runner(), runner(ENDLESS, "loop.onnx")
    with refuses("makes the model fail: it ran for too long"):
        endless.run(FEED, limits=Limits(0.2, 2**30))
    assert negates(bystander)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is watched only on Linux")
def test_a_run_that_takes_too_much_memory_is_ended():
    text = "g (int64[1] n) => (float y) { a = ConstantOfShape(n)  b = Exp(a)  c = Sin(b)  y = ReduceSum(c) }"
    with refuses("took too much memory"):
        runner(text.replace("float y", "float[1] y")).run({"n": np.int64([2**28])}, limits=Limits(60, 2**24))


def test_a_crash_is_an_error_of_the_run(monkeypatch):
    opened, send = runner(), server.send
    monkeypatch.setattr(server, "send", lambda stream, _message: send(stream, Crash()))
    with refuses("onnxruntime crashed"):
        opened.run(FEED)
    monkeypatch.undo()
    assert worker.ready().is_alive


class Crash:
    def __reduce__(self):
        return os.abort, ()


def test_a_session_is_closed_with_its_runner():
    number = (opened := runner()).session._number
    del opened
    gc.collect()
    with pytest.raises(KeyError):
        worker.ready().call("run", number, ["y"], FEED)


def test_threads_do_not_mix_their_answers():
    opened = runner()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: opened.run({"x": np.full(9999, n, "f")})["y"][-1], range(40))
    assert list(results) == [-n for n in range(40)]


@posix
def test_a_forked_process_gets_a_worker_of_its_own():
    runner()
    program = """import os, pathlib, numpy
from ortquant_fixes.runtime.sessions import Runner
opened = Runner(pathlib.Path("m.onnx"), "it")
if pid := os.fork():
    assert os.waitpid(pid, 0)[1] == 0 and opened.session._worker.is_alive
assert opened.run({"x": numpy.float32([3])})["y"] == -3"""
    assert python("-c", program).returncode == 0


def test_a_frozen_program_runs_its_sessions_itself_but_never_those_with_limits(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(worker._of_thread, "worker", None, raising=False)
    assert negates(runner()) and worker._of_thread.worker is None
    with refuses("needs a worker process"):
        runner().run(FEED, limits=Limits(1, 1))


@pytest.mark.parametrize(("threads", "tick", "seconds"), [(1, 1, 2), (2, 1, 5), (1, 0, 5)])
def test_a_run_is_timed_in_cpu_time_for_one_thread_and_a_fine_clock(threads, tick, seconds, monkeypatch):
    opened, readings = server.Sessions(), {"thread_time": [0, 2], "perf_counter": [0, 5]}
    opened.open(0, probing.model(NEGATION).SerializeToString(), Settings(sessions.NONE, threads))
    readings["thread_time_ns"] = [0, tick, 2 * tick]
    monkeypatch.setattr(server, "time", SimpleNamespace(**{k: iter(v).__next__ for k, v in readings.items()}))
    assert opened.time(0, FEED) == seconds
