"""An equalized model must give the float model's results, and a rewrite that does not is found."""

import numpy as np
import pytest

from ortquant_fixes.fixes import probing
from ortquant_fixes.passes.equalization.equalize import ExpectedOutputs, sound_subset, tolerance_for


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def matches(expected, actual):
    reference = ExpectedOutputs(1e-3)
    for output in expected:
        reference.add([np.ones(1), output])
    assert reference._file.tell() < 35_000 * len(expected)  # Only excerpts are kept.
    return reference.matches([np.ones(1), output] for output in actual)


@pytest.mark.parametrize("size", [3, 100_000])
def test_results_may_differ_by_rounding_only(size):
    values = normal(size)
    assert matches([values, values], [values, values * 1.0009])
    assert not matches([values, values], [values, values * 1.0011])


@pytest.mark.parametrize(
    ("to", "dtype", "tolerance"), [(1, np.float32, 2e-4), (10, np.float32, 1e-2), (1, np.float16, 1e-2)]
)
def test_float16_anywhere_widens_the_tolerance(to, dtype, tolerance):
    model = probing.model(f"g (float[N] x) => (float[N] y) {{ y = Cast<to={to}>(x) }}", w=np.ones(1, dtype))
    assert tolerance_for(model) == tolerance


def test_an_output_near_zero_is_judged_by_its_usual_size():
    expected = np.array([[2.0], [0], [0], [0]])
    assert matches(expected, expected + 0.0009) and not matches(expected, expected + 0.0011)


def test_values_that_are_not_finite_must_stay_in_place():
    values = np.array([1, -np.inf, np.nan])
    assert matches([values], [values])
    for other in ([np.inf, -np.inf, np.nan], [np.nan, -np.inf, np.nan], [1, 0, np.nan], [2, -np.inf, np.nan], [1]):
        assert not matches([values], [np.array(other, float)])


def test_a_few_integers_may_change():
    values = np.arange(200)
    assert matches([values], [values + (values < 2)]) and not matches([values], [values + (values < 3)])


def test_sequences_maps_and_text_are_compared():
    maps, text = [{"a": 0.25, "b": 0.75}], np.array(["cat"], object)
    for output, other in [(maps, [{"a": 0.5, "b": 0.5}]), (text, np.array(["dog"], object)), (None, maps), ([], maps)]:
        assert matches([output], [output]) and not matches([output], [other])


@pytest.mark.parametrize("culprits", [{0}, {37}, {5, 63}])
def test_culprits_are_found_by_halving(culprits):
    asked = []

    def is_sound(indexes):
        asked.append(indexes)
        return culprits.isdisjoint(indexes)

    assert sound_subset(list(range(64)), is_sound) == sorted(set(range(64)) - culprits)
    assert len(asked) <= 12 * len(culprits)


def test_of_two_rewrites_that_clash_the_first_stays():
    assert sound_subset([0, 1, 2, 3], lambda indexes: not {0, 3} <= set(indexes)) == [0, 1, 2]
