import logging
import sys
import warnings
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic
from support import assert_close, dense, files, needs_quantizer, op_types, posix, refuses

from ortquant_fixes import OrtQuantWarning, compare, quantize_embeddings, quantize_to_target
from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import walk
from ortquant_fixes.measure.hardware import Hardware
from ortquant_fixes.measure.timing import Speed
from ortquant_fixes.runtime.sessions import Runner
from ortquant_fixes.search.profiles import DEFAULT_DYNAMIC, DEFAULT_STATIC, DYNAMIC, PROFILES, WEIGHTS
from ortquant_fixes.search.recipes import COMPENSATE, CORRECT_BIAS, EQUALIZE, ROW_SCALES, STORE, Precision, Recipe

pytestmark = needs_quantizer
OUTLIERS = np.float32([300] + [1] * 31)


@pytest.fixture(autouse=True)
def speeds(monkeypatch):
    """No clock is read. The first is every candidate's speed, and the second that of the fresh timing."""
    found = [Speed(2, 1.9, 2.1), Speed(3, 2.9, 3.1)]
    monkeypatch.setattr("ortquant_fixes.search.candidates.time_against", lambda *_: found[0])
    monkeypatch.setattr("ortquant_fixes.search.search.time_against", lambda *_: found[1])
    monkeypatch.setattr("ortquant_fixes.measure.comparison.time_against", lambda *_: found[1])
    return found


@pytest.fixture
def only(monkeypatch):
    def use(*recipes):
        monkeypatch.setitem(PROFILES, "cpu", replace(PROFILES["cpu"], first_recipes=lambda *_: list(recipes)))

    return use


def saved(model, samples=24):
    onnx.save(model, "in.onnx")
    return probing.samples(model, samples)


def spiky(height=900):
    """A model with one tensor that an outlier ruins."""
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        a = MatMul(x, w)  b = Tanh(a)  spiky = Add(b, spike)  c = Sub(spiky, spike)  d = Tanh(c)  y = MatMul(d, v) }"""
    return probing.model(text, w=np.eye(8, dtype="f"), v=(8, 8), spike=np.float32([height] + [0] * 7))


def language_model():
    """Unnamed nodes, a table, an outlier channel, a Gemm, and a weight that is used twice."""
    text = """g (int64[N] ids) => (float[N, 32] y) { e = Gather(table, ids)  n = LayerNormalization(e, scale)
        h = Gemm(n, w, b)  t = Tanh(h)  u = MatMul(t, v)  y = MatMul(u, v) }"""
    random = np.random.default_rng(0)
    w = random.standard_normal((32, 32), np.float32) / OUTLIERS[:, None] / 6
    onnx.save(probing.model(text, table=(200, 32), scale=OUTLIERS, w=w, b=(32,), v=(32, 32)), "in.onnx")
    return [{"ids": random.integers(0, 200, 16)} for _ in range(24)]


def quantize(feeds, target="cosine=0.99", **options):
    return quantize_to_target("in.onnx", "out.onnx", feeds, target=target, **options)


def assert_the_program_writes_the_same(result, feeds):
    written = {name: data for name, data in files().items() if name.startswith("out.onnx")}
    for name in written:
        Path(name).unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(result.script, {"reader": probing.Reader([feeds[index] for index in result.calibration_samples])})
    assert written == {name: Path(name).read_bytes() for name in written}


KINDS = {
    "dynamic": DYNAMIC,
    "equalized": replace(DYNAMIC, passes=(EQUALIZE,)),
    "a scale per row": replace(DYNAMIC, passes=(EQUALIZE, ROW_SCALES)).raising([("Gemm#h", Precision.WEIGHTS_8)]),
    "the default dynamic call": DEFAULT_DYNAMIC,
    "the default static call": DEFAULT_STATIC,
    "both passes": Recipe(method="Percentile", passes=(EQUALIZE, CORRECT_BIAS)),
    "entropy": Recipe(method="Entropy", op_types=("MatMul",), inputs_only=True),
    "operators": Recipe(quant_format="QOperator").raising([("Gemm#h", Precision.FLOAT)]),
    "external": replace(DYNAMIC, external_data=True),
    "16 bits": Recipe().raising([("n", Precision.BITS_16)]),
    "layers": Recipe(layers_only=True).raising([("Gemm#h", Precision.WEIGHTS_8), ("Gather#e", Precision.FLOAT)]),
    "weights": WEIGHTS,
    "8-bit blocks": Recipe(bits=8),
    "4-bit blocks": Recipe(bits=4, passes=(EQUALIZE, COMPENSATE)).raising([("Gemm#h", Precision.BLOCKS_8)]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_printed_program_writes_the_same_bytes(kind, only):
    feeds, recipe = language_model(), KINDS[kind]
    only(recipe)
    result = quantize(feeds, "sqnr=-50")
    assert result.recipe.replace(f"; {STORE}", "") == recipe.title
    onnx.checker.check_model("out.onnx")
    assert op_types(onnx.load("out.onnx")).count("MatMulNBits") == (3 if recipe.bits else 0)
    assert_the_program_writes_the_same(result, feeds)


@posix
@pytest.mark.parametrize("exclude", [(), ("MatMul#a",)], ids=["as it is", "with nodes to name"])
def test_blocks_take_a_model_whose_files_are_links_as_in_the_hugging_face_cache(exclude, only):
    Path("snapshot").mkdir(), Path("blobs").mkdir()
    model = probing.model("g (float[N, 32] x) => (float[N, 32] y) { a = MatMul(x, w)  y = MatMul(a, w) }", w=(32, 32))
    feeds = probing.samples(model, 24)
    onnx.save(model, "blobs/model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for name, blob in (("model.onnx", "first"), ("data", "second")):
        Path("blobs", name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    only(Recipe(bits=8, exclude=exclude))
    result = quantize_to_target("snapshot/model.onnx", "out.onnx", feeds, target="cosine=0.9", preprocess=False)
    assert result.ok and op_types(onnx.load("out.onnx")).count("MatMulNBits") == 2 - len(exclude)
    assert_the_program_writes_the_same(result, feeds)


def test_equalization_and_the_table_are_used_where_they_help():
    result = quantize(language_model(), dynamic=True)
    assert result.ok and result.recipe == "dynamic; MatMul, LSTM, Attention; equalized; other weights in int8"
    assert result.candidates[0].score < 0.99 < result.candidates[1].score and len(result.calibration_samples) == 6
    assert Path("out.onnx").stat().st_size == result.comparison.quantized_bytes == result.candidates[1].bytes


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (DYNAMIC, "1 node computed in float"),
        (Recipe(layers_only=True), "1 node computed in float"),
        (Recipe(bits=4), "1 node in 8-bit blocks"),
    ],
)
def test_the_harmful_layer_goes_up_the_ladder(only, recipe, words):
    text = "g (float[N, 64] x) => (float[N, 64] y) { big = Mul(x, scale)  h = MatMul(big, w)  y = MatMul(h, v) }"
    scale, w = np.tile(OUTLIERS, 2) ** 0.6, np.random.default_rng(0).standard_normal((64, 64), "f")
    only(recipe)
    feeds = saved(
        probing.model(text, scale=scale, w=w / scale[:, None] if not recipe.bits else w, v=np.eye(64, dtype="f")), 40
    )
    result = quantize(feeds, "cosine=0.998" if recipe.bits else "cosine=0.995")
    assert result.ok and words in result.recipe and result.float_reasons == {}
    assert result.comparison.quantized_bytes < 0.45 * result.comparison.float_bytes
    assert_the_program_writes_the_same(result, feeds)


@pytest.mark.parametrize(
    ("height", "options"), [(900, {"quant_format": "QOperator"}), (1e6, {"activation_type": "QUInt16"})]
)
def test_the_harmful_tensor_stays_float(only, height, options):
    only(Recipe())
    feeds = saved(spiky(height), 60)
    result = quantize(feeds, preprocess=False, **options)
    assert result.ok and result.comparison.quantized_nodes > 0 and "nodes computed in float" in result.recipe
    assert_the_program_writes_the_same(result, feeds)


@pytest.mark.parametrize("target", ["sqnr=-50", None])
def test_the_program_does_not_repair_what_the_search_did_not(only, target):
    only(Recipe(method="Percentile", op_types=("Conv",)), Recipe(method="Percentile"))
    result = quantize(feeds := saved(spiky()), target, preprocess=False)
    assert result.recipe.startswith("static; every operator") and ("float" in result.recipe) == (target is None)
    assert_the_program_writes_the_same(result, feeds)


def test_without_a_target_a_ruined_model_is_not_handed_over(only):
    only(Recipe(), Recipe(layers_only=True), WEIGHTS)
    result = quantize(saved(spiky()), None, preprocess=False)
    assert result.ok and result.recipe == "static; layers with weights; MinMax"
    assert result.comparison.agreement["y"]["sqnr"] > 20 and "ruined the model" in result.comparison.notes[0]


def test_without_a_target_a_model_that_no_recipe_suits_is_not_ok():
    text = "g (float[N, 32] x) => (float[N, 32] y) { big = Mul(x, scale)  y = MatMul(big, w) }"
    scale = OUTLIERS**2
    result = quantize(
        saved(probing.model(text, scale=scale, w=np.eye(32, dtype="f") / scale[:, None])),
        None,
        dynamic=True,
        time_limit=1e-3,
    )
    assert not result.ok and result.verdict.startswith("Do not use the result")


def test_users_can_ask_for_4_bits_and_a_tied_head_is_stored_once():
    text = """g (int64[N] ids) => (float[N, 400] y) {
        e = Gather(table, ids)  h = MatMul(e, w)  head = Transpose(table)  y = MatMul(h, head) }"""
    onnx.save(probing.model(text, table=(400, 64), w=(64, 64)), "in.onnx")
    feeds = [{"ids": ids} for ids in np.random.default_rng(0).integers(0, 400, (8, 32))]
    result = quantize(feeds, None, bits=4, block_size=64)
    assert result.ok and result.recipe == "weights in 4-bit blocks of 64; compensated"
    assert result.comparison.quantized_bytes < 0.28 * result.comparison.float_bytes


def test_branches_are_quantized_and_refined(only):
    text = """g (float[N, 32] x, bool c) => (float[N, 32] y) { big = Mul(x, scale)  h = If(c) <
        then_branch = a () => (float[N, 32] p) { p = MatMul(big, w) },
        else_branch = b () => (float[N, 32] q) { r = MatMul(big, w)  q = MatMul(r, u) }>  y = MatMul(h, v) }"""
    w = np.eye(32, dtype="f") / OUTLIERS[:, None]
    only(DYNAMIC)
    feeds = saved(probing.model(text, scale=OUTLIERS, w=w, u=(32, 32), v=(32, 32)))
    result = quantize([feed | {"c": np.array(index % 3 == 0)} for index, feed in enumerate(feeds)], dynamic=True)
    assert result.ok and result.float_reasons == {"kept float to meet the target": 2}
    assert result.comparison.quantized_nodes == 2


def test_a_detectors_head_stays_float():
    text = """g (float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y) <float size = {640}> { b = Conv(x, wb)  c = Conv(x, wc)
        boxes = Mul(b, size)  scores = Sigmoid(c)  y = Concat<axis = 1>(boxes, scores) }"""
    result = quantize(saved(probing.model(text, wb=(2, 4, 1, 1), wc=(2, 4, 1, 1))), None)
    assert result.comparison.quantized_nodes == 2 and result.comparison.agreement["y[scores]"]["sqnr"] > 15


def test_the_verdict_rests_on_samples_that_neither_calibrated_nor_chose(only):
    def metric(expected, actual, labels):
        calls.append(set(labels))
        return 1.0

    only(Recipe(), Recipe(method="Percentile"))
    calls, feeds = [], saved(dense(), 40)
    result = quantize(list(zip(feeds, count())), 0.5, metric=metric)
    calibration, selection = set(result.calibration_samples), set(result.selection_samples)
    held_out = set(range(40)) - calibration - selection
    assert (len(calibration), len(selection), len(held_out), result.comparison.samples) == (10, 10, 20, 20)
    first = calls.index(held_out)
    assert all(seen <= selection for seen in calls[:first]) and all(seen <= held_out for seen in calls[first:])
    assert (result.ok, result.target, result.score, result.bound) == (
        True,
        "metric",
        1,
        pytest.approx(0.05 ** (1 / 20)),
    )


def test_a_choice_that_the_held_out_samples_refute_gives_way_to_a_safer_one(only):
    def metric(expected, actual, labels):
        """Both models pass on the selection samples, and only the one with 8 bits on the others."""
        is_close = all(np.std(a["y"] - e["y"]) < np.std(e["y"]) / 20 for e, a in zip(expected, actual, strict=True))
        return float(is_close or max(labels) < 40)

    only(WEIGHTS, Recipe(bits=4))
    model = probing.model("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    feeds = list(zip(saved(model, 80), count()))
    result = quantize(feeds[:40], 0.5, eval_data=feeds[40:], metric=metric, objective="size")
    assert result.ok and result.recipe == WEIGHTS.title
    assert any("4-bit" in note and "did not confirm" in note for note in result.comparison.notes)


def test_a_metric_that_holds_the_labels_of_the_evaluation_data_still_scores(only):
    def accuracy(expected, actual):
        return np.mean([a["y"].shape == shape for a, shape in zip(actual, shapes, strict=True)])

    only(Recipe())
    feeds = saved(dense())
    shapes = [feeds[0]["x"].shape] * 5
    result = quantize(feeds[5:], 0.5, eval_data=feeds[:5], metric=accuracy)
    assert (result.outcome, result.score, result.bound) == ("not shown", 1, None) and "`labels`" in result.verdict
    assert any("too few" in note for note in result.comparison.notes)


@pytest.mark.parametrize(
    ("speed", "objective", "outcome", "words"),
    [
        (Speed(3, 2.9, 3.1), "speed", "met", "3.00x the speed of float (2.90 to 3.10)."),
        (Speed(0.5, 0.4, 0.6), "speed", "missed", "slower than float"),
        (Speed(0.5, 0.4, 0.6), "size", "met", "slower than float"),
    ],
)
def test_the_fresh_timing_counts(only, speeds, speed, objective, outcome, words):
    only(DYNAMIC)
    speeds[1] = speed
    result = quantize(saved(dense()), objective=objective)
    assert (result.outcome, result.ok) == (outcome, outcome == "met") and words in result.verdict
    assert (result.candidates[0].speedup, result.comparison.speedup_interval) == (2, [speed.low, speed.high])


@pytest.mark.parametrize("target", [None, "cosine=0.9", "no samples"])
def test_quantizing_nothing_is_not_ok(target):
    feeds = saved(probing.model("g (float[N, 4] x) => (float[N, 4] y) { y = Tanh(x) }"))
    result = quantize(None, None) if target == "no samples" else quantize(feeds, target, dynamic=True)
    assert not result.ok and "No Conv, MatMul or Gemm could be quantized" in result.verdict


def test_the_time_limit_ends_the_search(monkeypatch):
    """Each reading of the clock takes a second."""
    monkeypatch.setattr("time.monotonic", count().__next__)
    start, feeds = sys.modules["time"].monotonic(), saved(spiky())
    result = quantize(feeds, "sqnr=140", time_limit=200)
    assert 120 < sys.modules["time"].monotonic() - start <= 240 and len(result.candidates) > 1
    assert any("time limit ended" in note for note in result.comparison.notes)


def test_nothing_global_is_touched_or_printed(only, capsys):
    def metric(expected, actual):
        seen.append((sys.stdout, list(warnings.filters), list(logging.getLogger().handlers)))
        return 1.0

    only(Recipe(method="Percentile"), Recipe(bits=8))
    seen, feeds = [], saved(dense())
    metric([], [])
    quantize(feeds, 0.5, metric=metric)
    assert all(each == seen[0] for each in seen) and capsys.readouterr().out == ""


def test_a_failing_recipe_is_noted(only):
    only(Recipe(weight_type="Unheard"), DYNAMIC)
    feeds = saved(dense())
    notes = " ".join(quantize(feeds).comparison.notes)
    assert "'static; every operator; MinMax' failed" in notes
    only(Recipe(weight_type="Unheard"))
    with pytest.raises(KeyError):
        quantize(feeds)


def test_a_sample_that_fails_a_candidate_fails_only_that_one(only, monkeypatch):
    def opened(_, path, label, threads):
        runner = Runner(path, label)
        if "MatMulInteger" in op_types(onnx.load(path, load_external_data=False)):
            runner.session = None
        return runner

    monkeypatch.setattr(Hardware, "open", opened)
    only(DYNAMIC, Recipe())
    result = quantize(saved(dense()), "cosine=0.5")
    assert result.recipe.startswith("static") and "makes the quantized model fail" in result.comparison.notes[0]


def test_see_the_notes_has_its_note():
    text = """g (float[N, 4] x) => (float[N, 4] y, float[N, 4] z) {
        y = MatMul(x, w)  m = Add(x, mask)  p = MatMul(m, v)  z = Tanh(p) }"""
    feeds = saved(probing.model(text, w=(4, 4), v=np.eye(4, dtype="f"), mask=np.float32([-3e38, 0, 0, 0])))
    result = quantize(feeds, None, method="MinMax")
    assert result.float_reasons == {"left float by the quantizer; see any notes": 1}
    assert any("Left in float" in note for note in result.comparison.notes)


def test_working_in_place_is_said():
    saved(dense())
    assert "replaced the float model 'in.onnx'" in quantize_to_target("in.onnx", "in.onnx").comparison.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "beauty"}, "no objective 'beauty'"),
        ({"profile": "gpu"}, "no profile 'gpu'. Choose among cpu, arm"),
        ({"profile": "qnn", "dynamic": True}, "cannot use dynamic"),
        ({"outputs": ["z"]}, "no output 'z'"),
        ({"eval_data": [np.full((1, 4), np.nan)]}, "Sample 0 makes the float model's output 'y' NaN"),
    ],
)
def test_refusals(options, message):
    with refuses(message):
        quantize(saved(dense()), **options)
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize("options", [{"target": "top1=0.9"}, {"method": "MinMax"}, {"profile": "tensorrt"}], ids=str)
def test_what_needs_samples(options):
    with refuses("need samples"):
        quantize_to_target("in.onnx", "out.onnx", **options)


def convolutional():
    text = """g (float[1, 4, 4, 4] x) => (float[1, 8] y) {
        c = Conv(x, w, b)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)  y = Gemm(f, v, b) }"""
    return probing.model(text, w=(8, 4, 3, 3), b=(8,), v=(8, 8))


@pytest.mark.parametrize("profile", ["tensorrt", "qnn", "arm"])
def test_a_profile_keeps_its_own_rules(profile):
    feeds = saved(convolutional())
    result = quantize(feeds, "cosine=0.9", profile=profile)
    assert result.ok and result.comparison.quantized_nodes == 2 and result.comparison.broken_rules == []
    assert (result.comparison.speedup is None) == (not PROFILES[profile].hardware.is_timed)
    assert "reduce_range=True" not in result.script
    assert_the_program_writes_the_same(result, feeds)


def test_for_qnn_16_bits_are_the_next_step():
    feeds = saved(spiky(), 60)
    result = quantize(feeds, profile="qnn", preprocess=False, method="MinMax")
    scores = {each.recipe.rpartition(" ")[2]: each.score for each in result.candidates}
    assert result.ok and scores["MinMax"] < 0.99 < scores["bits"]
    assert any("fixed shapes" in note for note in result.comparison.notes)
    assert_the_program_writes_the_same(result, feeds)


def test_for_qnn_a_pads_constant_is_kept_within_its_inputs_range():
    text = """g (float[1, 8, 8, 8] x) => (float[1, 8, 10, 10] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1},
        float value = {-30}> { c = Conv(x, w)  p = Pad(c, pads, value)  y = Conv(p, v) }"""
    feeds = saved(probing.model(text, w=(8, 8, 1, 1), v=(8, 8, 1, 1)), 40)
    result = quantize(feeds, "sqnr=20", profile="qnn")
    assert result.ok and "Pad constants" in result.recipe and result.comparison.broken_rules == []
    assert_the_program_writes_the_same(result, feeds)


def test_a_scale_per_row_is_found_where_one_token_has_huge_values():
    model = probing.model("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    onnx.save(model, "in.onnx")
    rows = np.random.default_rng(0).standard_normal((40, 16, 64), "f") * np.float32([300] + [1] * 15)[:, None]
    result = quantize([{"x": x} for x in rows], "top1=0.75", dynamic=True)
    assert result.ok and ROW_SCALES in result.recipe and "float" not in result.recipe


def test_without_samples_the_result_is_that_of_the_repaired_default_call():
    language_model()
    result = quantize_to_target("in.onnx", "out.onnx", preprocess=False)
    with pytest.warns(OrtQuantWarning, match="made-up"):
        quantize_dynamic("in.onnx", "default.onnx")
    assert Path("out.onnx").read_bytes() == Path("default.onnx").read_bytes()
    assert result.ok and "made up" in result.verdict and any("repaired" in note for note in result.comparison.notes)
    assert_the_program_writes_the_same(result, [])


def test_the_largest_tensors_are_left_out_of_a_trace(monkeypatch):
    text = "g (float[2, 8] x) => (float[2, 8] y) { a = MatMul(x, w)  wide = MatMul(a, u)  y = MatMul(wide, v) }"
    model = probing.model(text, w=(8, 8), u=(8, 256), v=(256, 8))
    onnx.save(probing.static(model), "out.onnx")
    monkeypatch.setattr("ortquant_fixes.measure.comparison._MOST_TRACED_VALUES", 100)
    assert [each.name for each in compare("in.onnx", "out.onnx", saved(model)).comparison.tensors] == ["x", "a", "y"]


def test_a_program_that_version_0_3_wrote_still_runs():
    model, reading = convolutional(), "steps.read_feeds('in.onnx', 'data.npz', [0, 2])"
    np.savez("data.npz", x=np.concatenate([feed["x"] for feed in saved(model, 4)]))
    program = f"""from onnxruntime.quantization import *
from ortquant_fixes.search import steps
class Reader:
    feeds = iter({reading})
    def get_next(self):
        return next(self.feeds, None)
steps.name_nodes('in.onnx', 'named.onnx')
quantize_static('named.onnx', 'quantized.onnx', Reader(), nodes_to_exclude=['Gemm#y'], reduce_range=True)
steps.spare_float_nodes('quantized.onnx', 'spared.onnx', layers_only=False, external_data=False)
steps.store_in_int8('spared.onnx', 'out.onnx', external_data=False)"""
    exec(program, {})
    assert_close(model, "out.onnx", 0.2)


def test_a_long_search_shows_its_progress_in_a_pipe(monkeypatch, capsys):
    monkeypatch.setattr("ortquant_fixes.runtime.progress._SECONDS_BETWEEN_LINES", 0)
    quantize(saved(dense()))
    assert "Searching, at step: 2" in capsys.readouterr().err


def test_for_qnn_16_bits_leave_the_opset_as_it_is():
    feeds = saved(model := spiky(1))
    result = quantize(feeds, None, profile="qnn", activation_type="QUInt16")
    assert result.ok and walk.default_opset(onnx.load("out.onnx")) == walk.default_opset(model) < 21
    assert_the_program_writes_the_same(result, feeds)


def test_an_option_that_breaks_the_profiles_rules_misses_the_target():
    result = quantize(
        saved(convolutional()), "cosine=0.5", profile="tensorrt", activation_type="QUInt8", method="MinMax"
    )
    assert result.outcome == "missed" and "rules for tensorrt" in result.verdict


@pytest.mark.parametrize(
    ("make", "profile", "words"),
    [
        (probing.static, "tensorrt", ["every zero point 0", "float biases"]),
        (probing.dynamic, "tensorrt", ["only the QDQ format"]),
        (probing.operators, "tensorrt", ["zero point 0", "(uint8)", "only the QDQ format", "contrib"]),
        (probing.operators, "qnn", ["needs the QDQ format"]),
        (probing.static, "qnn", []),
    ],
)
def test_compare_lists_what_breaks_a_profiles_rules(make, profile, words):
    feeds = saved(convolutional())
    onnx.save(make(convolutional()), "out.onnx")
    broken = compare("in.onnx", "out.onnx", profile=profile).comparison.broken_rules
    assert len(broken) == len(words) and all(word in rule for word, rule in zip(words, broken, strict=True))
    assert compare("in.onnx", "out.onnx", feeds, profile=profile, target="cosine=0.5").ok == (not words)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("make", [probing.static, probing.operators])
def test_compare_finds_the_worst_tensor_and_an_absurd_scale(make):
    feeds = saved(spiky(-1e9))
    onnx.save(make(spiky(-1e9)), "out.onnx")
    found = compare("in.onnx", "out.onnx", feeds).comparison
    assert found.worst_tensors[0].name in ("spiky", "c") and "spiky_scale" in found.absurd_scales


@pytest.mark.parametrize("seconds", [20, 0])
def test_tensors_are_ranked_by_harm_and_not_by_their_own_error(monkeypatch, seconds):
    """`a` is the first to be rounded, and coarsely, but hardly reaches the output."""
    text = """g (float[N, 32] x) => (float[N, 32] y) <float tiny = {1e-5}> { big = Mul(x, scale)  a = MatMul(big, w)
        faint = Mul(a, tiny)  s = Add(x, faint)  b = MatMul(s, v)  y = Neg(b) }"""
    model = probing.model(text, scale=OUTLIERS, w=np.eye(32, dtype="f") / OUTLIERS[:, None], v=(32, 32))
    onnx.save(probing.dynamic(model), "out.onnx")
    monkeypatch.setattr("ortquant_fixes.measure.comparison.TRACING_SECONDS", seconds)
    found = compare("in.onnx", "out.onnx", saved(model)).comparison
    tensors = {each.name: each for each in found.tensors}
    assert tensors["a"].sqnr < 15 < 30 < tensors["b"].sqnr
    assert [each.name for each in found.worst_tensors] == (["b", "a"] if seconds else [])
    assert not seconds or tensors["b"].output_sqnr == pytest.approx(found.agreement["y"]["sqnr"], abs=2)


def test_compare_finds_nodes_that_are_not_fused():
    source = probing.model("g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) { y = Conv(x, w) }", w=(2, 2, 1, 1))
    onnx.save(source, "in.onnx")
    for extra, unfused in (({}, []), ({"OpTypesToExcludeOutputQuantization": ["Conv"]}, ["y"])):
        onnx.save(probing.static(source, extra_options=extra), "out.onnx")
        assert compare("in.onnx", "out.onnx", probing.samples(source)).comparison.unfused_nodes == unfused
    onnx.save(dense(), "out.onnx")
    with refuses("Sample 0 makes 'out.onnx' fail"):
        compare("in.onnx", "out.onnx", probing.samples(source))


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_each_row_of_a_table_has_its_own_scale(kind, dtype):
    table = (np.random.default_rng(0).standard_normal((128, 32)) * np.logspace(-2, 2, 128)[:, None]).astype(dtype)
    table[1] = 0
    text = f"""g (int64[N] ids, bool c) => ({kind}[N, 32] y) {{ y = If(c) <then_branch = a () => ({kind}[N, 32] p) {{
        p = Gather(table, ids) }}, else_branch = b () => ({kind}[N, 32] q) {{ q = Gather(table, ids) }}> }}"""
    saved(model := probing.model(text, table=table), 0)
    assert quantize_embeddings("in.onnx", "out.onnx") == 1
    assert Path("out.onnx").stat().st_size < table.size * 1.4
    for ids in ([0, 1], [-1]):
        assert_close(model, "out.onnx", 0.01, {"ids": np.array(ids, np.int64), "c": np.array(len(ids) == 1)})


@pytest.mark.parametrize(
    ("body", "table", "exclude"),
    [
        ("y = Gather(table, ids)", (128, 31), ()),
        ("y = Gather(table, ids)", (1000, 15), ()),
        ("y = Gather(table, ids)", (128, 32), ("",)),
        ("y = Gather(table, ids)", np.full((128, 32), np.inf, "f"), ()),
        ("y = Gather<axis = 1>(table, ids)", (128, 32), ()),
        ("y = Gather(table, ids)  z = Neg(table)", (128, 32), ()),
    ],
)
def test_a_table_that_is_small_excluded_or_read_otherwise_stays(body, table, exclude):
    saved(probing.model(f"g (int64[N] ids) => (float[A, B] y) {{ {body} }}", table=table), 0)
    assert quantize_embeddings("in.onnx", "out.onnx", exclude=exclude) == 0
    assert onnx.load("out.onnx") == onnx.load("in.onnx")


def test_the_first_recipe_suits_the_model():
    assert PROFILES["cpu"].recipes(dense(), "speed", {})[0].dynamic
    assert PROFILES["cpu"].recipes(convolutional(), "speed", {})[0].rounds_every_tensor
