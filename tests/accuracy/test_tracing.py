"""Errors of a known size are planted in a copy of a model, and must be found where they arise."""

import math
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import needs_quantizer, refuses

import ortquant_fixes
from ortquant_fixes.accuracy import tracing
from ortquant_fixes.accuracy.reference import Reference
from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import weights
from ortquant_fixes.measure import comparison, evaluation
from ortquant_fixes.measure.results import Comparison
from ortquant_fixes.measure.targets import parse_target
from ortquant_fixes.measure.timing import Loaded, Speed
from ortquant_fixes.runtime.sessions import Runner
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.sources import read_samples

CHAIN = "a = MatMul(x, u)  n = Neg(a)  b = MatMul(n, v)  c = MatMul(b, w)  y = Neg(c)"


def chain(u=1, v=1, w=1, body=CHAIN, inputs=""):
    """Each MatMul multiplies by one number."""
    factors = {name: np.eye(4, dtype="f") * np.float32(factor) for name, factor in {"u": u, "v": v, "w": w}.items()}
    return probing.model(f"g (float[2, 4] x{inputs}) => (float[2, 4] y) {{ {body} }}", **factors)


@contextmanager
def judging_of(original, feeds=None, target=None):
    onnx.save(original, "float.onnx")
    with weights.scratch() as store:
        samples = read_samples(feeds or probing.samples(original, 2), Inputs(original), store.folder)
        judge = evaluation.Evaluator.of(
            Loaded.of(Path("float.onnx"), store), store, parse_target(target, None), None, 1
        )
        yield samples, judge, store


def traced(original, changed, feeds=None, deadline=math.inf, every_tensor=True):
    with weights.scratch() as store:
        trace = tracing.Trace(
            original, changed, feeds or probing.samples(original, 2), Reference(original, store), store
        )
        trace.run(deadline, every_tensor)
    return trace


def rounded(trace):
    return [
        (each.name, each.op_type, round(each.sqnr), round(each.lost), each.output_sqnr and round(each.output_sqnr))
        for each in trace.tensors()
        if each.sqnr < 100
    ]


def test_each_error_is_charged_to_the_tensor_at_which_it_arises():
    assert rounded(traced(chain(), chain(u=1.001, w=1.1))) == [
        ("a", "MatMul", 60, 0, 60),
        ("n", "Neg", 60, 0, None),
        ("b", "MatMul", 60, 0, None),
        ("c", "MatMul", 20, 40, 20),
        ("y", "Neg", 20, 0, None),
    ]


def test_for_a_ranking_only_the_harms_are_measured():
    trace = traced(chain(), chain(v=1.1), every_tensor=False)
    assert trace.tensors() == [] and trace.harm == pytest.approx({"b": 0.01}, rel=1e-3)


def test_a_quantized_input_is_read_through_its_encoding():
    changed = chain(body="q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  " + CHAIN.replace("(x", "(d"))
    changed.graph.initializer.extend(
        probing.model("g () => () {}", s=np.array(3, "f"), z=np.array(7, "u1")).graph.initializer
    )
    trace = traced(chain(), changed, [{"x": np.full((2, 4), 10, "f")}])  # 10 becomes 9.
    assert rounded(trace)[0] == ("x", "input", 20, 0, 20) and list(trace.harm) == ["x"]


@pytest.mark.parametrize("condition", ["k", "same"], ids=["given", "computed"])
def test_the_branch_that_most_samples_take_is_traced(condition):
    body = f"""same = Identity(k)  y = If({condition}) <then_branch = t () => (float[2, 4] p) {{ p = MatMul(x, u) }},
        else_branch = e () => (float[2, 4] q) {{ q = MatMul(x, v) }}>"""
    feeds = [{"x": np.full((2, 4), index + 1, "f"), "k": np.array(index == 0)} for index in range(3)]
    trace = traced(chain(body=body, inputs=", bool k"), chain(2, 1.1, body=body, inputs=", bool k"), feeds)
    assert trace.harm == pytest.approx({"q": 0.01}, rel=1e-3)


def test_short_of_time_stretches_are_measured_from_the_end(monkeypatch):
    # Each look at the clock takes a second. There is time for the two stretches and for one tensor.
    monkeypatch.setattr(tracing, "time", SimpleNamespace(monotonic=count().__next__))
    trace = traced(chain(), chain(1.01, 1.01, 1.1), deadline=4.5)
    assert trace.harm == pytest.approx({"a": 2e-4, "b": 2e-4, "c": 0.0104}, rel=0.03)
    assert [each.output_sqnr for each in trace.tensors()] == [None] * 5


def test_stretches_are_measured_first_when_time_is_short(monkeypatch):
    runs, real = [], tracing._Disturbable.run
    monkeypatch.setattr(tracing._Disturbable, "run", lambda *given, **keys: runs.append(1) or real(*given, **keys))
    monkeypatch.setattr(tracing, "time", SimpleNamespace(monotonic=runs.__len__))  # Each run takes a second.
    # Two runs find the errors, and two measure the stretches.
    trace = traced(chain(), chain(1.01, 1.01, 1.1), deadline=3.5)
    assert trace.harm == pytest.approx({"a": 2e-4, "b": 2e-4, "c": 0.0104}, rel=0.03)


def test_a_mask_does_not_hide_a_difference_and_rounding_is_none():
    values = np.float32([0, 1, 1, 1, -1e30])
    assert tracing._differ(values, values + np.float32([1e-4, 0, 0, 0, 0]))
    assert not tracing._differ(values * 100, (values + np.float32([5e-6, 0, 0, 0, 0])) * 100)


def test_the_worst_tensors_come_first_and_a_failure_to_trace_is_a_note():
    facts = Comparison(1, 1, 0, 0)
    with judging_of(chain()) as parts:
        comparison.add_trace(facts, [chain(), chain(1.01, 1.1)], *parts, math.inf)
        assert [each.name for each in facts.worst_tensors] == ["b", "a"]
        comparison.add_trace(facts, [chain(), chain(body="y = Mystery(x)")], *parts, math.inf)
    (note,) = facts.notes
    assert note.startswith(
        "The error could not be traced through the network. onnxruntime cannot load the quantized model:"
    )


def runner(model):
    onnx.save(model, "changed.onnx")
    return Runner(Path("changed.onnx"), "it")


def test_a_selection_keeps_the_float_outputs_and_the_verdict_has_every_metric(monkeypatch):
    with judging_of(chain(), target="sqnr=30") as (samples, judge, _):
        final = judge.evaluate(runner(chain(1.1)), samples, final=True)
        assert final.noise == {} and final.agreement == {
            "y": pytest.approx({"top1": 1, "cosine": 1, "sqnr": 20}, rel=1e-4)
        }
        judge._cache.clear()
        judge._cached_bytes = 0
        monkeypatch.setattr(evaluation, "_MOST_CACHED_BYTES", 32)
        chosen = judge.evaluate(runner(chain(1.1)), samples, final=False)
        assert chosen.noise == pytest.approx({0: 0.01, 1: 0.01}, rel=1e-3) and list(chosen.agreement["y"]) == ["sqnr"]
        assert list(judge._cache) == [(False, 0)] and judge.expected(None, (False, 0)) is judge._cache[False, 0]


def test_past_the_deadline_ten_samples_are_still_judged():
    with judging_of(chain(), probing.samples(chain(), 32)) as (samples, judge, _):
        assert judge.evaluate(runner(chain()), samples, final=True, deadline=0).samples == 10


@pytest.mark.parametrize(("samples", "notes"), [(19, 2), (20, 1)])
def test_the_notes_of_a_measurement(samples, notes):
    facts, judge = (
        Comparison(1, 1, 0, 0),
        SimpleNamespace(pairing=SimpleNamespace(hid_padding=True), layout=SimpleNamespace(assumptions=[]), target=None),
    )
    comparison.add_measurements(facts, judge, evaluation.Evaluation(samples, agreement={"y": {}}), Speed(2, 1, 3))
    assert (facts.samples, facts.agreement, facts.speedup, facts.speedup_interval) == (samples, {"y": {}}, 2, [1, 3])
    expected = [
        "Positions that the attention mask hides are not judged.",
        "19 samples are too few to trust these figures; judge on 20 or more.",
    ]
    assert facts.notes == expected[:notes]


def test_a_target_that_fits_no_output_is_refused():
    with judging_of(chain(), target="accuracy_drop=0.1") as (samples, judge, _), refuses("^No output can"):
        judge.require_judgeable(samples)


@needs_quantizer
def test_a_layer_that_runs_in_float_between_conversions_is_named():
    body = "q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  g = Gemm<alpha = 2.0>(d, d, x)  y = Relu(g)"
    onnx.save(probing.model(f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}", s=np.array(1, "f")), "m.onnx")
    result = ortquant_fixes.compare("m.onnx", "m.onnx", [{"x": np.ones((4, 4), "f")}])
    (name,) = result.comparison.unfused_nodes
    assert result.ok is True and name
