"""Made-up inputs fit the model that they are made for."""

import numpy as np

from ortquant_fixes.fixes import probing
from ortquant_fixes.samples.synthetic import KINDS, made_up_samples


def made_for(inputs, body="", state=None, run=lambda feed: {}, **weights):
    source = probing.model(f"g ({inputs}) => (float y) {{ {body}  y = Constant<value_float = 1.0>() }}", **weights)
    return list(made_up_samples(source.graph, state or {}, run))


def test_ids_stay_within_their_table_and_masks_and_positions_are_plain():
    inputs = "int64[B, S] ids, int64[B, S] attention_mask, int64[B, S] position_ids, int32[B] lengths"
    samples = made_for(inputs, "flat = Flatten(ids)  e = Gather(table, flat)", table=(11, 4))
    feed = samples[0].feed
    assert {int(each) for sample in samples for each in sample.feed["ids"].flat} == set(range(11))
    assert feed["attention_mask"].all() and feed["position_ids"].tolist() == [list(range(32))]
    assert feed["lengths"].tolist() == [32] and feed["lengths"].dtype == np.int32


def test_a_wave_comes_in_every_kind_and_the_same_each_time():
    samples, again = made_for("float[B, T] wave"), made_for("float[B, T] wave")
    assert {sample.group[0] for sample in samples} == set(KINDS) and samples[0].feed["wave"].shape == (1, 16000)
    assert all(np.array_equal(a.feed["wave"], b.feed["wave"]) for a, b in zip(samples, again, strict=True))
    assert not samples[-1].feed["wave"][0, -4000:].any()


def test_a_picture_is_smooth_like_a_photo():
    picture = made_for("float[B, 3, H, W] x")[0].feed["x"]
    assert picture.shape == (1, 3, 224, 224) and np.diff(picture).std() < picture.std()


def test_other_sizes_are_tried_and_kinds_that_fail_are_dropped():
    def run(feed):
        return {} if feed["x"].shape == (1, 512) and feed["x"].min() >= 0 else None

    assert {sample.group[0] for sample in made_for("float[B, T] x", run=run)} == {"from 0 to 1"}
    assert made_for("float[B, T] x", run=lambda _: None) == []


def test_a_merged_decoder_gets_first_steps_and_later_ones_from_its_own_cache():
    inputs = """int64[B, S] input_ids, int64[B, total] attention_mask, float[B, E, 8] encoder_hidden_states,
        float[B, 2, P, 4] past_key, bool[1] use_cache_branch"""
    present = np.full((1, 2, 32, 4), 7, "f")
    first, later, *_ = made_for(
        inputs, "e = Gather(table, input_ids)", {"present": "past_key"}, lambda _: {"present": present}, table=(9, 4)
    )
    shapes = [[list(value.shape) for value in each.feed.values()] for each in (first, later)]
    assert shapes[0] == [[1, 32], [1, 32], [1, 32, 8], [1, 2, 0, 4], [1]]
    assert shapes[1] == [[1, 1], [1, 33], [1, 32, 8], [1, 2, 32, 4], [1]]
    assert [each.feed["use_cache_branch"][0] for each in (first, later)] == [False, True]
    assert later.feed["past_key"] is present and first.group != later.group
    assert np.array_equal(first.feed["encoder_hidden_states"], later.feed["encoder_hidden_states"])


def test_an_input_too_large_to_hold_is_not_made():
    assert made_for("float[64, 3, 4096, 4096] x") == []
