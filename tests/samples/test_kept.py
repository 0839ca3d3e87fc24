"""The samples that are kept for the check are few, in memory, the same in any order, and safe from the reader."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import dense, needs_quantizer, no_warning, posix

from ortquant_fixes.fixes import probing
from ortquant_fixes.samples import kept


def numbers_kept(numbers, size=4):
    samples = kept.KeptSamples(dense().graph)
    for number in numbers:
        samples.offer({"x": np.full((size, 4), number, "f")})
    return [int(sample.feed["x"][0, 0]) for sample in samples.samples]


def test_the_same_few_are_kept_in_any_order():
    assert len(numbers_kept(range(500))) == 32 and numbers_kept(range(500)) == numbers_kept(reversed(range(500)))


def test_large_samples_are_kept_within_a_fixed_size(monkeypatch):
    monkeypatch.setattr(kept, "_MOST_FEED_BYTES", 2**16)
    assert len(numbers_kept(range(40), 2**10)) == 4 and len(numbers_kept(range(40), 2**14)) == 2


def refilled_ortvalue(arrays):
    value = onnxruntime.OrtValue.ortvalue_from_numpy(arrays[0].copy())
    return (value.update_inplace(each) or value for each in arrays)


def refilled_list(arrays):
    rows = []
    return (rows.clear() or rows.extend(each.tolist()) or rows for each in arrays)


@needs_quantizer
@pytest.mark.parametrize("form", [refilled_ortvalue, refilled_list, lambda arrays: map(np.ma.masked_invalid, arrays)])
def test_any_form_that_onnxruntime_takes_is_checked_rightly(form):
    arrays = [feed["x"] for feed in probing.samples(dense(64), 8, 128)]
    with no_warning():
        probing.static(dense(64), ({"x": each} for each in form(arrays)), reduce_range=True)


@posix
@needs_quantizer
def test_no_file_holds_a_sample_and_none_stays_open(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path().resolve()))
    given, found, open_files = probing.samples(dense(64), 8, 128), [], []

    def feeds():
        for feed in given:
            open_files.append(len(list(Path("/dev/fd").iterdir())))
            yield feed
        found.extend(path.read_bytes() for path in Path().rglob("*") if path.is_file())

    probing.static(dense(64), feeds(), reduce_range=True)
    assert found and not any(feed["x"].tobytes() in data for feed in given for data in found)
    assert open_files[-1] <= open_files[1]
