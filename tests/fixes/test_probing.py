"""A probe is only as good as the helpers with which it builds and judges its model."""

import logging
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ortquant_fixes.fixes import diagnosis, probing
from ortquant_fixes.runtime import release


def scaling(factor):
    return probing.model("g (float[N, 2] x) => (float[N, 2] y) { y = Mul(x, k) }", k=np.float32([factor]))


def test_models_and_samples_are_the_same_each_time():
    text = "g (float16[N, 2] x, float[3] w) => (float y) { y = com.microsoft.Gelu(x) }"
    model = probing.model(text, w=(3,))
    assert model == probing.model(text, w=(3,)) and model.ir_version == 8
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 17), ("com.microsoft", 1)]
    feeds = probing.samples(model)
    assert [{name: (each.shape, each.dtype) for name, each in feed.items()} for feed in feeds] == [
        {"x": ((4, 2), "f2")}
    ] * 3
    assert np.array_equal(feeds[0]["x"], probing.samples(model, 1)[0]["x"])


def test_a_result_differs_from_a_tenth_on():
    assert [probing.differs(scaling(1), scaling(factor)) for factor in (1.09, 1.11, np.nan)] == [False, True, True]


def test_calls_are_counted_and_cut_short():
    def work():
        return [abs(number) for number in range(3)]

    assert (probing.calls(work, "work"), probing.calls(work, "abs", most=3)) == (1, 3)
    with pytest.raises(TimeoutError, match="more than 2 calls of abs"):
        probing.calls(work, "abs", most=2)


@pytest.mark.parametrize(
    "action",
    [
        lambda: int("word"),
        lambda: warnings.warn("a word", stacklevel=1),
        lambda: logging.getLogger("x").warning("word"),
    ],
    ids=["error", "warning", "log"],
)
def test_a_complaint_must_have_the_word(action):
    handlers = logging.root.handlers
    assert probing.complains(action, "word") and not probing.complains(action, "other")
    assert logging.root.handlers is handlers


def test_a_probe_leaves_no_trace(capsys, caplog):
    def probe():
        Path("litter").touch()
        print("noise")
        logging.error("noise")

    assert diagnosis.shows_fault(SimpleNamespace(releases=">=1.16", probe=probe)) is False
    assert not Path("litter").exists() and capsys.readouterr().out == "" and caplog.messages == []


def test_a_probe_of_the_quantizer_is_not_run_on_an_older_release(monkeypatch):
    monkeypatch.setattr(release, "version", lambda: "1.17.0")
    assert diagnosis.shows_fault(SimpleNamespace(releases=">=1.18", probe=lambda: 1 / 0)) is None
    assert diagnosis.shows_fault(SimpleNamespace(releases=">=1.16", probe=lambda: 1 / 0)) is True
