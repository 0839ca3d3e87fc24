import numpy as np
import pytest

from ortquant_fixes.samples.inputs import Sample
from ortquant_fixes.samples.sources import OutOfTime, Samples
from ortquant_fixes.samples.split import distinct, split


def samples(values, **more):
    feeds = [{"x": np.float32([v]), **{name: make(v) for name, make in more.items()}} for v in values]
    return Samples({index: lambda feed=feed: Sample(feed, None, "") for index, feed in enumerate(feeds)})


def values(parts):
    return [[int(feed["x"][0]) for feed in part] for part in (parts.calibration, parts.selection, parts.held_out)]


@pytest.mark.parametrize(("count", "sizes"), [(18, [4, 4, 10]), (64, [16, 16, 32]), (1000, [32, 256, 712])])
def test_three_parts_share_no_sample(count, sizes):
    parts = values(split(samples(range(count)), None, selects=True))
    assert list(map(len, parts)) == sizes and sorted(value for part in parts for value in part) == list(range(count))
    assert parts == values(split(samples(range(count)), None, selects=True))


@pytest.mark.parametrize(("count", "sizes"), [(2, (1, 1)), (6, (4, 2)), (17, (10, 7))])
def test_a_few_samples_both_calibrate_and_select_but_never_judge(count, sizes):
    calibration, selection, held_out = values(split(samples(range(count)), None, selects=True))
    assert calibration == selection and (len(calibration), len(held_out)) == sizes
    assert sorted(calibration + held_out) == list(range(count))


def test_sorted_data_is_shuffled():
    assert all(min(part) < 30 and max(part) > 70 for part in values(split(samples(range(100)), None, selects=True)))


def test_with_nothing_to_choose_half_calibrates():
    calibration, _, held_out = values(split(samples(range(24)), None, selects=False))
    assert (len(calibration), len({*calibration, *held_out})) == (12, 24)
    assert values(split(samples(range(50)), samples([99]), selects=False))[0] == list(range(50))


@pytest.mark.parametrize("first", [{"flag": lambda v: np.array([v % 50 > 0])}, {"past": lambda v: np.zeros(v % 50)}])
def test_every_part_gets_the_rare_first_steps(first):
    for part in values(split(samples(range(400), **first), None, selects=True)):
        assert 0 < sum(value % 50 == 0 for value in part) <= 0.04 * len(part)


def test_evaluation_data_is_held_out_whole_and_kept_out_of_the_rest():
    parts = split(samples(range(13)), samples([2, 1, 0]), selects=True)
    calibration, selection, held_out = values(parts)
    assert held_out == [2, 1, 0] and len(calibration) == 5 and sorted(calibration + selection) == list(range(3, 13))
    assert parts.notes == ["3 samples repeat others, and were left out."]


def test_evaluation_data_that_is_the_data_is_split():
    parts = split(samples(range(6)), samples(range(6)), selects=True)
    assert list(map(len, values(parts))) == [4, 4, 2] and "split instead" in parts.notes[0]


def test_repeats_are_no_evidence():
    parts = split(samples([7] * 100), None, selects=True)
    assert values(parts) == [[7]] * 3 and parts.held_out is parts.calibration and len(parts.notes) == 2
    assert distinct(samples([3, 1, 3, 2]))[0].indexes == [0, 1, 3]


def test_samples_with_nan_are_pointed_out():
    assert [each.indexes for each in split(samples([1, np.nan, 2]), None, selects=True).not_finite] == [[1]]


def test_a_deadline_stops_whoever_reads():
    with pytest.raises(OutOfTime):
        list(samples([1]).until(0).spread(1))
