"""Small matrix products run on one thread, and the program's own thread count comes back."""

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from ortquant_fixes import equalize
from ortquant_fixes.fixes import probing
from ortquant_fixes.passes.equalization.scale_choice import Simulation
from ortquant_fixes.runtime import blas


def threads():
    return max((each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"), default=0)


pytestmark = pytest.mark.skipif(threads() < 2, reason="numpy has no BLAS library with several threads")


def test_the_count_comes_back_after_nested_blocks_and_errors():
    before = threads()
    with pytest.raises(KeyError), blas.one_thread_if_small():
        with blas.one_thread_if_small(1000):
            pass
        assert threads() == 1
        raise KeyError
    assert threads() == before


def test_a_large_product_keeps_its_threads():
    with blas.one_thread_if_small(1e12):
        assert threads() > 1


def test_equalization_tries_its_candidates_on_one_thread(tmp_path, monkeypatch):
    counts, error = set(), Simulation.error
    monkeypatch.setattr(Simulation, "error", lambda *arguments: counts.add(threads()) or error(*arguments))
    model = probing.model("g (float[N, 16] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=(16, 16))
    feeds = [{"x": x} for x in np.random.default_rng(0).standard_normal((8, 4, 16)).astype(np.float32)]
    equalize(model, tmp_path / "out.onnx", feeds)
    assert counts == {1}
