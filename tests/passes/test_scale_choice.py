"""Candidate shifts and scales are simulated, and the best one is chosen."""

import numpy as np
import pytest
from graph_support import collected

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph.dataflow import Dataflow
from ortquant_fixes.passes.equalization import scale_choice
from ortquant_fixes.passes.equalization.scale_choice import (
    DYNAMIC,
    PER_TENSOR,
    STATIC,
    Costs,
    Error,
    Simulation,
    WeightSample,
    candidate_scales,
    choose,
)
from ortquant_fixes.passes.equalization.statistics import Moments
from ortquant_fixes.passes.equalization.transforms import Transform
from ortquant_fixes.passes.layer_groups import find_groups


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def weight_sample(weight, operator="MatMul", weights_in_group=1):
    model = probing.model(f"g (float[N] x) => (float[N] y) {{ y = {operator}(x, w) }}", w=weight)
    return WeightSample.of(find_groups(Dataflow(model))[0].layers[0], weights_in_group)


def trial_of(samples, *weights):
    statistics = collected(samples)
    return Simulation([weight_sample(weight) for weight in weights], statistics.held_out, statistics.moments)


@pytest.mark.parametrize(("weights_in_group", "columns"), [(1, 96), (2, 48), (9, 32)])
def test_the_sampled_columns_include_the_largest(weights_in_group, columns):
    weight = normal(4, 1000)
    weight[2, 777] = -50
    sample, norm = weight_sample(weight, weights_in_group=weights_in_group), np.linalg.norm(weight)
    assert sample.columns.shape == (4, columns) and np.allclose(sample.columns[:, 0] * norm, weight[:, 777])
    assert list(sample.column_counts[: columns // 4]) == [1] * (columns // 4)
    assert sample.column_counts.sum() == pytest.approx(1000)
    assert np.allclose(sample.channel_peaks * norm, np.abs(weight).max(axis=1))
    assert np.allclose(sample.channel_squares * norm**2, np.square(weight).sum(axis=1))


def test_a_depthwise_column_holds_its_strongest_kernel_position():
    weight = np.zeros((200, 1, 3), np.float32)
    weight[:, 0, 1], weight[:, 0, 2] = -np.arange(200, 0, -1), 0.5
    sample = weight_sample(weight, "Conv<group=200>")
    columns = sample.columns * np.linalg.norm(weight)
    assert np.allclose(columns.sum(axis=1), weight[:, 0, 1]) and np.count_nonzero(columns) == 200
    assert np.array_equal(sample.column_peaks, np.abs(sample.columns))


@pytest.mark.parametrize("scheme", [DYNAMIC, STATIC, PER_TENSOR])
def test_a_trial_measures_what_plain_rounding_does(scheme):
    samples, weight = [normal(6, 5, seed=seed) * (8 - seed) + 3 for seed in range(7)], normal(5, 4)
    shift, scale = np.float32([-30, -31, -32, -33, -34]), np.float32([1, 2, 3, 4, 5])
    moved, scaled = [(rows - shift) / scale for rows in samples], weight * scale[:, None]
    step = np.abs(scaled).max(axis=0 if scheme.is_per_channel else None) / (127 if scheme is PER_TENSOR else 64)
    errors = []
    for index in (1, 5):
        width = np.max(moved if scheme is STATIC else moved[index]) / 255  # All are above 0, which a range includes.
        rounded = (np.rint(moved[index] / width) * width) @ (np.rint(scaled / step) * step)
        errors.extend((rounded - moved[index] @ scaled) / np.linalg.norm(weight))
    error = trial_of(samples, weight).error(Transform(shift, scale), scheme)
    assert error.total == pytest.approx(np.square(errors).sum(), rel=1e-2)
    assert error.bias == pytest.approx(12 * np.square(np.mean(errors, axis=0)).sum(), rel=1e-2)


def test_leveling_helps_only_weights_that_are_rounded_per_tensor():
    weight = normal(16, 40)
    weight[0, 0] = 300
    trial, leveled = trial_of(normal(8, 8, 16) * np.float32([0] + [1] * 15), weight), Transform(levels_outputs=True)
    assert trial.error(leveled, PER_TENSOR).total < trial.error(Transform(), PER_TENSOR).total / 10
    assert trial.error(leveled, DYNAMIC) == trial.error(Transform(), DYNAMIC)


def test_the_candidates_follow_their_formulas():
    peak, norm = np.float32([1, 4, 4, 4, 256]), np.float32([16, 1, 1, 1, 1])
    moments, shift = Moments.of(np.stack([7 + peak, 7 - peak])), np.full(5, 7, np.float32)
    scales = list(candidate_scales(moments, shift, [weight_sample(norm[:, None])]))
    ends = [[0.5, 8], [2**-1.5, 8**0.5], [1 / 8, 8], [2**-2.5, 64**0.75], [0.25, 8], [0.25, 64], [0.25, 64]]
    assert np.allclose([scale[[0, 4]] for scale in scales[:7]], ends, rtol=1e-3)
    assert np.allclose([scale[4] for scale in scales[7:]], [16, 32], rtol=1e-3)
    assert all(list(scale[1:4]) == [1, 1, 1] for scale in scales)


def test_a_dead_channel_is_not_scaled_up():
    rows = normal(50, 8)
    rows[:, :5], rows[:, 7] = 0, rows[:, 7] * 100
    for scale in candidate_scales(Moments.of(rows), None, [weight_sample(np.ones((8, 4), np.float32))]):
        assert scale[0] >= scale[5:7].min()


def test_weights_of_zeros_get_no_transform():
    assert choose(trial_of(normal(4, 8, 8), np.zeros((8, 8), np.float32)), False, Costs(0, 0, 1)) is None


class Scripted:
    """A trial in which each transform gains what `gain(kind, scheme)` says, in dB."""

    def __init__(self, gain, bias=lambda kind: 0):
        self.gain, self.bias = gain, bias
        self.moments, self.samples = Moments.of(np.float32([[0, 0], [0, 0], [6, 6]])), [weight_sample(normal(2, 2))]

    def error(self, transform, scheme):
        kind = kind_of(transform)
        return Error(10 ** (-self.gain(kind, scheme) / 10) if kind else 1, self.bias(kind))


def kind_of(transform):
    shift = None if transform.shift is None else {2: "mean", 3: "center"}[transform.shift[0]]
    return " ".join(
        filter(None, [shift, transform.scale is not None and "scale", transform.levels_outputs and "level"])
    )


FREE, CONV = Costs(0, 0, None), Costs(None, 0, None)


def chosen(gain, costs=FREE, is_conv=False, **options):
    gain_of = (lambda kind, _: gain.get(kind, 0)) if isinstance(gain, dict) else gain
    choice = choose(Scripted(gain_of, **options), is_conv, costs)
    return choice and (kind_of(choice.transform), round(choice.gain_db, 2))


@pytest.mark.parametrize("kind", ["scale", "mean", "mean scale", "center scale"])
def test_the_best_candidate_wins(kind):
    assert chosen({"scale": 1, "mean": 0.9, kind: 3}) == (kind, 3)


def test_a_small_gain_is_not_taken():
    assert chosen({"scale": 0.49}) is None and chosen({"scale": 0.51}) == ("scale", 0.51)


@pytest.mark.parametrize(
    ("body", "costs"),
    [
        ("t = LayerNormalization(x, a, a)  y = Gemm(t, w)", (0, 0, 1)),
        ("t = Mul(x, a)  p = MatMul(t, w)  q = MatMul(t, v)  y = Mul(p, q)", (2, 0, 2)),
        ("y = Gemm(x, w, x)", (1.5, 1, None)),
        ("t = Conv(x, k)  y = Conv(t, k2)", (None, 0, None)),
    ],
)
def test_costs_count_the_nodes_that_would_be_added(body, costs):
    weights = {"a": (2,), "w": (2, 2), "v": (2, 2), "k": (2, 2, 1), "k2": (2, 2, 1)}
    model = probing.model(f"g (float[N] x) => (float[N] y) {{ {body} }}", **weights)
    assert Costs.in_group(find_groups(Dataflow(model))[-1]) == costs


def test_each_node_must_pay_for_itself():
    assert chosen({"scale": 1.2}, Costs(0, 1, None)) is None and chosen({"scale": 1.3}, Costs(1, 1, None))
    assert chosen({"scale": 3, "mean scale": 3.7}, Costs(1, 0, None))[0] == "scale"
    assert chosen({"scale": 3, "mean scale": 3.8}, Costs(1, 1, None))[0] == "mean scale"


@pytest.mark.parametrize("harmed", [STATIC, PER_TENSOR])
def test_a_candidate_that_loses_under_another_scheme_gives_way(harmed):
    gains = {"scale": 1, "mean scale": 9}
    assert chosen(lambda kind, scheme: -0.1 if (kind, scheme) == ("mean scale", harmed) else gains.get(kind, 0)) == (
        "scale",
        1,
    )


def test_a_conv_is_judged_statically_and_never_shifted():
    assert chosen(lambda kind, scheme: 9 if kind != "scale" else 2 if scheme == STATIC else 0, CONV, True) == (
        "scale",
        2,
    )
    assert chosen(lambda _, scheme: -1 if scheme == DYNAMIC else 2, CONV, True) is None


def test_a_shared_error_counts_more_but_excuses_no_loss():
    def bias(kind):
        return 0 if kind == "mean" else 0.1

    assert chosen({"scale": 3, "mean": 1.1}, bias=bias) == ("mean", 1.1)
    assert chosen({"scale": 3, "mean": 0.9}, bias=bias) == ("scale", 3)
    assert chosen(lambda _, scheme: -0.1 if scheme == DYNAMIC else 1, bias=bias) is None


@pytest.mark.parametrize(
    ("plain", "leveled", "layers", "kind"),
    [
        (-5, 0, 1, "scale level"),
        (0, 5.9, 1, "scale"),
        (0, 6.1, 1, "scale level"),
        (0, 11, 2, "scale"),
        (-5, 0, 4, None),
    ],
)
def test_outputs_are_leveled_where_it_is_needed_or_pays(plain, leveled, layers, kind):
    def gain(kind, scheme):
        return {"scale": plain, "scale level": leveled}.get(kind, 0) if scheme == PER_TENSOR else 3 * (kind[0] == "s")

    assert scale_choice.LEVELING_GAIN_PER_NODE_DB == 6
    assert chosen(gain, Costs(0, 0, layers)) == (kind and (kind, 3))
