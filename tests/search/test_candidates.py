"""The budget of time, the ranking and the builder's cache, on a clock that the test moves."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import dense, needs_quantizer

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import weights
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.sources import OutOfTime, read_samples
from ortquant_fixes.search import candidates, ranking
from ortquant_fixes.search.builder import Builder
from ortquant_fixes.search.profiles import DYNAMIC, PROFILES
from ortquant_fixes.search.recipes import CORRECT_BIAS, EQUALIZE, STORE, Precision, Recipe

pytestmark = needs_quantizer
BLOCKS, BITS_16, WEIGHTS, FLOAT = Precision


def model(body, **constants):
    return probing.model(f"g (float[2, 4] x, int64[2] i) => (float[2, 4] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    ("body", "recipe", "expected"),
    [
        ("y = MatMulInteger(x, table)", Recipe(), True),
        ("y = Gather(table, i)", Recipe(), False),
        ("y = Gather(table, i)", Recipe(passes=(STORE,)), True),
        ("y = Gather(table, i)", Recipe(op_types=("Gather",)), True),
        ("y = Gather(x, table)", Recipe(passes=(STORE,)), False),
        ("y = Cast<to = 1>(table)", Recipe(passes=(STORE,)), False),
        ("c = Cast<to = 1>(table)  w = Mul(c, x)  y = MatMul(x, w)", Recipe(passes=(STORE,)), True),
        ("y = DequantizeLinear(table, x)", Recipe(), False),
        ("y = DequantizeLinear(table, x)", Recipe(op_types=("Add",)), True),
        ("y = DequantizeLinear(table, x)", Recipe(op_types=("Add", "Conv")), False),
        ("y = Add(x, x)", Recipe(op_types=("Add",)), False),
    ],
)
def test_what_counts_as_quantized(body, recipe, expected):
    assert candidates.is_quantized(model(body, table=np.int8([1])), recipe) == expected


def test_the_mean_width_of_the_layers():
    source = model("a = QGemm(x)  b = QGemm(x)  c = QGemm(x)  y = MatMul(x, x)")
    assert candidates._mean_bits(Recipe(), source) == (3 * 8 + 32) / 4
    assert candidates._mean_bits(Recipe(activation_type="QUInt16"), source) == (3 * 16 + 32) / 4
    assert candidates._mean_bits(Recipe().raising((name, BITS_16) for name in "abcd"), source) == (3 * 16 + 32) / 4


class Deadlined(list):
    def until(self, deadline):
        return deadline


@pytest.fixture
def real(monkeypatch):
    """CandidateSource that began at second 100, have 30 s, and leave 10 samples to the verdict."""
    builder = SimpleNamespace(stop_at=lambda deadline: setattr(builder, "deadline", deadline))
    parts = SimpleNamespace(selection=Deadlined(), held_out=range(10))
    made = candidates.CandidateRunner(builder, None, parts, PROFILES["cpu"], candidates.Clock(100, 30), None)
    made.now = 100
    monkeypatch.setattr(candidates, "time", SimpleNamespace(monotonic=lambda: made.now))
    return made


@pytest.mark.parametrize(("per_sample", "for_verdict"), [(0.05, 2 + 1), (1, 10 + 12)])
def test_the_deadline_leaves_time_for_the_verdict_and_its_timing(real, per_sample, for_verdict):
    real._durations, real.seconds_per_sample = [2], per_sample
    real._set_deadline()
    deadline = 130 - for_verdict - 1
    assert real.selection == real.builder.deadline == deadline and not real.is_time_to_refine()
    real.now = (100 + deadline) / 2 + 0.1
    assert real.is_time_to_refine()


def test_a_candidate_is_begun_only_if_it_can_be_finished(real, monkeypatch):
    monkeypatch.setattr(real, "_measure", lambda recipe: recipe.title)
    real._deadline, real._durations, real.now = 120, [2, 3], 118
    assert real.attempt(DYNAMIC) == DYNAMIC.title and real.ran_out is False
    real.now = 118.1
    assert real.attempt(Recipe()) is None and real.ran_out and real.attempt(DYNAMIC) == DYNAMIC.title


def test_a_recipe_that_fails_or_runs_out_of_time_is_not_tried_again(real, monkeypatch):
    errors = [OutOfTime(), candidates._RecipeError(ValueError("It\nbroke."))]

    def fail(_recipe):
        raise errors.pop()

    monkeypatch.setattr(real, "_measure", fail)
    assert real.attempt(DYNAMIC) is real.attempt(DYNAMIC) is None and not real.ran_out
    assert real.failure_notes() == [f"The recipe '{DYNAMIC.title}' failed: It broke."]
    assert real.attempt(Recipe()) is None and real.ran_out is True


def ranked(harm, encoded=()):
    body = """e = Gather(table, i)  a = MatMul(e, small)  r = Relu(a)  t = Transpose(r)  b = Gemm(t, large, bias)
        c = Conv(b, kernel)  n = Neg(c)  y = MatMul(n, small)"""
    source = model(body, table=(100, 4), small=(2, 2), large=(4, 4), kernel=(2, 4, 1), bias=(99,))
    for node in source.graph.node:
        node.name = node.output[0].upper()
    producers = {node.output[0]: node for node in source.graph.node}
    trace = SimpleNamespace(graph=source.graph, producers=producers, harm=harm, encodings=dict.fromkeys(encoded))
    return ranking.Ranking(Recipe(), source, ranking.harms_of_tensors(trace))


def test_a_tensor_stays_float_with_all_that_shares_its_scale_or_its_weights():
    found = ranked({"a": 1, "t": 2}, encoded="eatb")
    assert found.harms == [3] and found.raising(1, FLOAT).at(FLOAT) == [*"ABRTY"]
    assert found.raising(1, BITS_16).at(BITS_16) == ["a", "t"]


def test_a_node_without_that_step_goes_to_float():
    found = ranked({"b": 1, "c": 1, "e": 1})
    assert found.raising(3, BLOCKS).raised == {("B", BLOCKS), ("C", FLOAT), ("E", FLOAT)}
    assert found.raising(3, WEIGHTS).raised == {("B", WEIGHTS), ("C", WEIGHTS), ("E", FLOAT)}


def test_the_most_harm_per_weight_comes_first():
    assert ranked({"a": 3, "b": 8, "n": 6, "e": 9}).harms == [3, 8, 6, 9]
    assert ranked({"a": 3, "b": math.inf}).raising(1, FLOAT).at(FLOAT) == ["B"]


def test_the_builder_runs_each_float_step_once_and_drops_a_step_that_changes_nothing():
    onnx.save(dense(), "in.onnx")
    with weights.scratch() as store:
        samples = read_samples(probing.samples(dense(), 4), Inputs(dense()), store.folder)
        builder = Builder(Path("in.onnx"), store, samples, True)
        recipe = Recipe(passes=(EQUALIZE, CORRECT_BIAS), rest_in_int8=True)
        done, first = builder.build(recipe)
        seconds = builder.seconds_in_float_steps
        assert 0 < seconds < math.inf and done.passes == tuple(step.name for step in first.calls[1:-1])
        assert [first.calls[0].name, first.calls[-1].name] == ["preprocessed", "quantized"]
        _, second = builder.build(recipe)
        assert builder.seconds_in_float_steps == seconds and second.path.read_bytes() == first.path.read_bytes()
        assert builder.float_model(recipe) is builder.float_model(recipe)
