"""The budget of time, the ranking of tensors and the builder's cache, on a clock that the test moves."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import dense, needs_quantizer

from ortquant_fixes import quantize_to_target
from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import weights
from ortquant_fixes.measure.bounds import Losses
from ortquant_fixes.measure.conforming import Inputs
from ortquant_fixes.measure.samples import OutOfTime, read_samples
from ortquant_fixes.search import ranking, trials
from ortquant_fixes.search.building import Builder
from ortquant_fixes.search.profiles import DYNAMIC, PROFILES
from ortquant_fixes.search.recipes import CORRECT_BIAS, EQUALIZE, Precision, Recipe

pytestmark = needs_quantizer
BLOCKS, BITS_16, FLOAT = Precision


def model(body, **constants):
    return probing.model(f"g (float[2, 4] x, int64[2] i) => (float[2, 4] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    ("body", "recipe", "expected"),
    [
        ("y = MatMulInteger(x, table)", Recipe(), True),
        ("y = Gather(table, i)", Recipe(), False),
        ("y = Gather(table, i)", Recipe(embeddings=True), True),
        ("y = Gather(table, i)", Recipe(op_types=("Gather",)), True),
        ("y = Gather(x, table)", Recipe(embeddings=True), False),
        ("y = Cast<to = 1>(table)", Recipe(embeddings=True), False),
        ("y = DequantizeLinear(table, x)", Recipe(), False),
        ("y = DequantizeLinear(table, x)", Recipe(op_types=("Add",)), True),
        ("y = DequantizeLinear(table, x)", Recipe(op_types=("Add", "Conv")), False),
        ("y = DequantizeLinear(table, x)", Recipe(op_types=("Add", "MatMul")), False),
        ("y = Add(x, x)", Recipe(op_types=("Add",)), False),
    ],
)
def test_what_counts_as_quantized(body, recipe, expected):
    assert trials.is_quantized(model(body, table=np.int8([1])), recipe) == expected


def test_the_mean_width_of_the_layers():
    source = model("a = QGemm(x)  b = QGemm(x)  c = QGemm(x)  y = MatMul(x, x)")
    assert trials._mean_bits(Recipe(), source) == (3 * 8 + 32) / 4
    assert trials._mean_bits(Recipe(activation_type="QUInt16"), source) == (3 * 16 + 32) / 4
    assert trials._mean_bits(Recipe().raising([("a", BITS_16), ("b", BLOCKS)]), source) == (8 + 2 * 16 + 32) / 4
    assert trials._mean_bits(Recipe().raising((name, BLOCKS) for name in "abcd"), source) == (3 * 16 + 32) / 4
    assert trials._mean_bits(Recipe(), model("y = QGemm(x)")) == 8


class Deadlined(list):
    def until(self, deadline):
        return deadline


@pytest.fixture
def real(monkeypatch):
    """Trials that began at second 100, have 30 s, and leave 10 samples to the verdict."""
    builder = SimpleNamespace(calibration=Deadlined(), has_yet_to_equalize=lambda recipe: EQUALIZE in recipe.passes)
    parts = SimpleNamespace(selection=Deadlined(), held_out=range(10))
    made = trials.RealTrials(builder, None, parts, PROFILES["cpu"], "speed", trials.Clock(100, 30))
    made.now = 100
    monkeypatch.setattr(trials, "time", SimpleNamespace(monotonic=lambda: made.now))
    return made


@pytest.mark.parametrize(("per_sample", "for_verdict"), [(0.5, 6.5), (9, 10.5)])
def test_the_deadline_leaves_time_for_the_verdict_the_timing_and_the_trace(real, per_sample, for_verdict):
    real._set_deadline(2, per_sample)
    deadline = 130 - for_verdict - 1 - 2 - 2 * 2
    assert real.selection == real.builder.calibration == deadline
    real.now = 105
    assert real.share_of_time_used() == pytest.approx(5 / (deadline - 100))


def test_a_candidate_is_begun_only_if_it_can_be_finished(real, monkeypatch):
    monkeypatch.setattr(real, "_measure", lambda recipe: recipe.title)
    real._deadline, real._durations, real.now = 120, [1, 3], 118
    assert real.attempt(DYNAMIC) == DYNAMIC.title and real.ran_out is False
    assert real.attempt(Recipe(passes=(EQUALIZE,))) is None and real.ran_out is True
    real.now = 118.1
    assert real.attempt(Recipe()) is None and real.attempt(DYNAMIC) == DYNAMIC.title


def test_a_recipe_that_fails_or_runs_out_of_time_is_not_tried_again(real, monkeypatch):
    errors = [OutOfTime(), trials._RecipeError(ValueError("It\nbroke."))]

    def fail(_recipe):
        raise errors.pop()

    monkeypatch.setattr(real, "_measure", fail)
    assert real.attempt(DYNAMIC) is real.attempt(DYNAMIC) is None and not real.ran_out
    assert real.failure_notes() == [f"The recipe '{DYNAMIC.title}' failed: It broke."]
    assert real.attempt(Recipe()) is None and real.ran_out is True
    assert real.ladder(DYNAMIC) == [FLOAT]


def culprits(recipe, harm, encoded=(), size_matters=False):
    """For each culprit in order, its harm and the names on each step."""
    body = """e = Gather(table, i)  a = MatMul(e, small)  r = Relu(a)  t = Transpose(r)  b = Gemm(t, large, bias)
        c = Conv(b, kernel)  n = Neg(c)  y = MatMul(n, small)"""
    source = model(body, table=(100, 4), small=(2, 2), large=(4, 4), kernel=(2, 4, 1), bias=(99,))
    for node in source.graph.node:
        node.name = node.output[0].upper()
    producers = {node.output[0]: node for node in source.graph.node}
    trace = SimpleNamespace(graph=source.graph, producers=producers, harm=harm, encodings=dict.fromkeys(encoded))
    return [
        (
            each.harm,
            {
                step: "".join(sorted({name for names in groups for name, _ in names}))
                for step, groups in each.remedies.items()
            },
        )
        for each in ranking.culprits(recipe, source, trace, size_matters)
    ]


def test_a_tensor_stays_float_with_all_that_shares_its_scale_or_its_weights():
    ((_, remedies),) = culprits(Recipe(), {"a": 1}, encoded="eatb")
    assert remedies == {FLOAT: "ABRTY", BLOCKS: "ABRTY", BITS_16: "at"}


def test_only_matrix_products_can_go_to_blocks():
    source = model("a = Gemm(x, w)  b = MatMul(a, v)  y = Conv(b, k)", w=(4, 4), v=(4, 4), k=(4, 4, 1))
    producers = {node.output[0]: node for node in source.graph.node}
    trace = SimpleNamespace(graph=source.graph, producers=producers, harm={"a": 3, "b": 2, "y": 1}, encodings={})
    found = [set().union(*each.remedies[BLOCKS]) for each in ranking.culprits(DYNAMIC, source, trace, False)]
    assert found == [{("Gemm#a", BLOCKS)}, {("MatMul#b", BLOCKS)}, {("Conv#y", FLOAT)}]


@pytest.mark.parametrize(
    ("recipe", "size_matters", "order"),
    [(Recipe(), False, [9, 8, 6, 3]), (DYNAMIC, False, [3, 6, 8, 9]), (Recipe(), True, [3, 8, 6, 9])],
    ids=["static-by-harm", "dynamic-by-harm-per-weight", "size-counts-the-table"],
)
def test_the_most_harm_for_the_least_cost_comes_first(recipe, size_matters, order):
    found = culprits(recipe, {"a": 3, "b": 8, "n": 6, "e": 9}, size_matters=size_matters)
    assert [harm for harm, _ in found] == order


def test_a_large_table_that_harms_far_more_than_any_layer_still_comes_first():
    assert culprits(DYNAMIC, {"a": 3, "b": 8, "n": 6, "e": 60})[0][0] == 60


def test_the_builder_runs_each_float_step_once_and_drops_a_pass_that_changes_nothing():
    onnx.save(dense(), "in.onnx")
    with weights.scratch() as store:
        samples = read_samples(probing.samples(dense(), 4), Inputs(dense()), store.folder)
        builder, recipe = Builder(Path("in.onnx"), store, samples, True), Recipe(passes=(EQUALIZE, CORRECT_BIAS))
        assert builder.has_yet_to_equalize(recipe) and not builder.has_yet_to_equalize(Recipe())
        assert builder.seconds_in_float_steps == 0
        done, first = builder.build(recipe)
        seconds = builder.seconds_in_float_steps
        assert 0 < seconds < math.inf and not builder.has_yet_to_equalize(recipe)
        assert done.passes == tuple(step.name for step in first.calls[1:-1])
        assert [first.calls[0].name, first.calls[-1].name] == ["preprocessed", "quantized"]
        _, second = builder.build(recipe)
        assert builder.seconds_in_float_steps == seconds and second.path.read_bytes() == first.path.read_bytes()
        assert builder.float_model(recipe) is builder.float_model(recipe)
        assert builder.build(Recipe(exclude=("frist",)))[1].notes[0].startswith("Unknown node name")


@pytest.mark.parametrize(("objective", "room"), [("speed", 0.5), ("size", 0)])
def test_a_candidates_forecasts_are_for_the_held_out_samples_and_the_target(objective, room, monkeypatch):
    asked, made, candidate = set(), [], trials.Candidate

    def forecast(_losses, count, allowed, cautious):
        asked.add((count, round(allowed, 6)))
        return {False: 1e-6, True: 2e-6}[cautious]

    monkeypatch.setattr(Losses, "forecast", forecast)
    monkeypatch.setattr(Losses, "outlier_allowance", lambda *_: 0.5)
    monkeypatch.setattr(trials, "Candidate", lambda *fields: made.append(candidate(*fields)) or made[-1])
    monkeypatch.setattr(trials.RealTrials, "_has_time", lambda self, _: not self.results)
    onnx.save(dense(8), "in.onnx")
    samples = probing.samples(dense(8), 31)
    options = {"eval_data": samples[20:], "target": "cosine=0.9", "objective": objective, "time_limit": 5}
    quantize_to_target("in.onnx", "out.onnx", samples[:20], **options)
    assert asked == {(11, 0.1)}
    assert [(each.forecast, each.cautious_forecast) for each in made] == [(1e-6, 2e-6 + room)]
