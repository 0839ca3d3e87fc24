"""Ways in which a ruined model could be told "met"."""

import numpy as np
import onnx
import pytest
from support import refuses

from ortquant_fixes import compare
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure.bounds import Shares, rarest_seen
from ortquant_fixes.measure.metrics import METRICS
from ortquant_fixes.measure.timing import Speed

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr("ortquant_fixes.measure.comparison.time_against", lambda *_: Speed(2, 1.9, 2.1))


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def compared(text, feeds, target, right=None, wrong=None, **same):
    """The models differ in the weight `w`, which by default is unrelated."""
    for path, weight in (("a.onnx", right), ("b.onnx", wrong)):
        onnx.save(probing.model(text, w=normal(8, 8) if weight is None else np.float32(weight), **same), path)
    return compare("a.onnx", "b.onnx", feeds, target=target)


def rows(count=30, size=4):
    return [normal(size, 8) for _ in range(count)]


@pytest.mark.parametrize("target", ["cosine=0.9", "sqnr=10"])
@pytest.mark.parametrize("huge", [[-1e9] * 2, [-1e4] * 6, [-3e38, -1e6], [1e6], [-1000]], ids=str)
def test_huge_values_do_not_hide_the_others(huge, target):
    text = "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)  y = Add(h, mask) }"
    assert compared(text, rows(), target, mask=np.float32(huge + [0] * (8 - len(huge)))).outcome == "missed"


@pytest.mark.parametrize("target", ["cosine=0.99", "sqnr=20"])
def test_an_offset_or_one_large_token_does_not_hide_the_rest(target):
    text = "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)  y = Add(h, offset) }"
    assert "large values hide" in compared(text, rows(), target, offset=np.full(8, 900, "f")).verdict
    right, offset = normal(8, 8), np.full(8, 900, "f")
    assert compared(text, rows(), target, right, right * 1.01, offset=offset).ok
    tokens = [each[None] * np.float32([[300]] + [[1]] * 7) for each in rows(size=8)]
    text = "g (float[1, N, 8] x) => (float[1, N, 8] y) { y = Add(x, w) }"
    assert compared(text, tokens, target, np.zeros(8), np.full(8, 2)).outcome == "missed"


@pytest.mark.parametrize("tail", ["Mul(c, one)", "Relu(c)", "Clip(c, , size)"])
def test_parts_are_followed_through_arithmetic_with_constants(tail):
    text = f"""g (float[N, 8] x) => (float[N, 32] y) <float size = {{640}}, float[1, 1] one = {{1}}> {{
        u = Sigmoid(x)  boxes = Mul(u, size)  l = MatMul(x, w)  scores = Sigmoid(l)
        c = Concat<axis = 1>(boxes, boxes, boxes, scores)  y = {tail} }}"""
    assert compared(text, rows(), "cosine=0.99").outcome == "missed"


def test_huge_values_are_judged_too():
    text, right = "g (float[N, 8] x) => (float[N, 8] y) { y = Add(x, w) }", np.array([1e6] + [0] * 7)
    assert compared(text, rows(), "sqnr=10", right, -right).outcome == "missed"


@pytest.mark.parametrize("target", ["cosine=0.9", "sqnr=10"])
@pytest.mark.parametrize("batch", [1, 4])
def test_a_large_row_does_not_hide_the_others(target, batch):
    data = normal(80, 8) * np.float32([[100], [1], [1], [1]] * 20)
    text = "g (float[N, 8] x) => (float[N, 8] y) { y = Add(x, w) }"
    assert compared(text, list(data.reshape(-1, batch, 8)), target, np.zeros(8), np.full(8, 3)).outcome == "missed"


@pytest.mark.parametrize(
    ("output", "body", "target"),
    [
        ("int64[N, 1] z", "z = ArgMax<axis = 1>(h)", "cosine=0.9"),
        ("bool[N, 8] z", "z = Greater(h, x)", "sqnr=10"),
        ("float[N, 1] z", "z = ReduceMean<axes = [1]>(h)", "top1=0.8"),
        ("float z", "z = ReduceMean<keepdims = 0>(h)", "top1=0.8"),
        ("float[N, 8] embedding", "embedding = Identity(h)", "top1=0.8"),
        ("float[N, 8] present_0_key", "present_0_key = Identity(h)", "cosine=0.9"),
        ("seq(float[N, 8]) z", "z = SequenceConstruct(h, h)", "cosine=0.9"),
    ],
    ids=["integer", "boolean", "one-a-row", "one-number", "embedding", "cache", "sequence"],
)
def test_every_output_is_judged(output, body, target):
    text = f"g (float[N, 8] x) => (float[N, 8] y, {output}) {{ y = Neg(x)  h = MatMul(x, w)  {body} }}"
    assert compared(text, rows(), target).outcome == "missed"
    weight = normal(8, 8)
    assert compared(text, rows(), target, weight, weight * 1.001).ok


def test_a_long_past_does_not_hide_a_caches_new_entry():
    text = """g (float[1, 8] x, float[P, 8] past) => (float[1, 8] y, float[Q, 8] grown) {
        y = Neg(x)  new = MatMul(x, w)  grown = Concat<axis = 0>(past, new) }"""
    result = compared(text, [(normal(1, 8), normal(2000, 8)) for _ in range(12)], "cosine=0.9")
    assert list(result.comparison.ruined_outputs) == ["grown"] and "ruins the output 'grown'" in result.verdict


def test_a_state_is_fed_back():
    text = """g (float[1, 8] x, float[1, 8] state) => (float[1, 8] y, float[1, 8] stateN) {
        y = Neg(state)  stateN = Mul(x, w) }"""
    result = compared(text, [(normal(1, 8), normal(1, 8)) for _ in range(12)], "sqnr=30", 1, 1.1)
    assert result.outcome == "missed" and result.score == pytest.approx(20)
    assert result.comparison.agreement["y"]["sqnr"] == 150 and not result.comparison.ruined_outputs


@pytest.mark.parametrize(
    ("shape", "tail"),
    [
        ("1, 8, 30", "y = Identity(c)"),
        ("1, 8, 30", "t = Transpose<perm = [0, 2, 1]>(c)  s = Softmax(t)  y = Transpose<perm = [0, 2, 1]>(s)"),
        ("1, 8, 5, 6", "y = Reshape(c, shape)"),
    ],
)
def test_classes_may_lie_along_axis_1(shape, tail):
    text = f"g (float[1, 8, 30] x) => (float[{shape}] y) {{ c = Conv(x, v, w)  {tail} }}"
    feeds, same = [normal(1, 8, 30) for _ in range(12)], {"v": (8, 8, 1), "shape": np.int64([1, 8, 5, 6])}
    result = compared(text, feeds, "top1=0.7", np.zeros(8), np.eye(8)[0] * 30, **same)
    assert result.score < 0.25 and "axis=1" in result.comparison.assumptions[0]


@pytest.mark.parametrize(("shape", "weight"), [("N", (8,)), ("N, 1", (8, 1))])
def test_one_probability_a_row_is_a_yes_or_a_no(shape, weight):
    text = f"g (float[N, 8] x) => (float[{shape}] y) {{ h = MatMul(x, v)  l = Add(h, w)  y = Sigmoid(l) }}"
    assert 0.3 < compared(text, rows(), "top1=0.9", 0, 9, v=weight).score < 0.7
    logit = text.replace("Sigmoid", "Identity")
    assert 0.3 < compared(logit, rows(), "top1=0.9,threshold=0", 0, 9, v=weight).score < 0.7
    with refuses("for one logit add"):
        compared(logit, rows(), "top1=0.9", 0, 9, v=weight)


@pytest.mark.parametrize("relabel", [lambda c: c + 1, lambda c: min(c + 1, 7) if c < 7 else 0], ids=["from-1", "order"])
def test_labels_must_fit_the_float_model(relabel):
    data = [(x, relabel(x.argmax())) for x in rows(80, 1)]
    with refuses("labels do not fit the float model.* count from 0"):
        compared("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }", data, "accuracy_drop=0.2", np.eye(8))


def test_met_says_how_rare_an_input_can_have_been_missed():
    result = compared("g (float[N, 8] x) => (float[N, 8] y) { y = Mul(x, w) }", rows(), "sqnr=10", 1, 1.01)
    assert result.ok and "rarer than 1 in 10 " in result.verdict
    assert [rarest_seen(count) for count in (28, 29, 299)] == [9, 10, 100]


@pytest.mark.parametrize("name", ["top1", "detections", "text", "mask", "accuracy_drop"])
def test_no_bound_lies_outside_its_metrics_range(name):
    assert METRICS[name].score(1.3) == (name == "accuracy_drop")


def test_the_bound_on_shares_covers_samples_that_err_together():
    random = np.random.default_rng(0)
    draws = (Shares(random.binomial(500, random.beta(1, 19, 10)).astype(float), np.full(10, 500.0)) for _ in range(200))
    assert sum(each.bound < 0.05 for each in draws) <= 5
