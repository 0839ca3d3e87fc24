"""A sound static result keeps upstream's bytes, and a ruined one is repaired within the caller's choices."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import (
    CalibrationMethod,
    QDQQuantizer,
    QuantFormat,
    QuantType,
    create_calibrator,
    quant_utils,
)
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, run, warns

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer.repair import remedies
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.runtime.sessions import RunError, Runner

pytestmark = needs_quantizer
SIZES = np.float32([3000] + [1] * 15)
UNEQUAL_CHANNELS = "h = MatMul(x, wide)  d = Div(h, sizes)  y = MatMul(d, v)"
# The second layer's input has one huge channel, so no scale for it will do.
OUTLIER = "a = MatMul(x, w)  t = Tanh(a)  m = Mul(t, sizes)  h = MatMul(m, narrow)  r = Neg(h)  y = MatMul(r, v)"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f")


def model(body, outputs="float[8, 16] y", opset=17):
    w, v = normal(16, 16) / 4, normal(16, 16, seed=1) / 4
    stored = {"w": w, "v": v, "wide": w * SIZES, "narrow": w / SIZES[:, None], "sizes": SIZES}
    used = {name: value for name, value in stored.items() if f" {name})" in body}
    source = probing.model(f"g (float[8, 16] x) => ({outputs}) {{ {body} }}", opset, **used)
    for node in source.graph.node:
        node.name = f"to_{node.output[0]}"
    return source


def told(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = job()
    (message,) = (str(each.message) for each in caught if each.category is ortquant_fixes.OrtQuantWarning)
    return result, message


def stored(result, name):
    return next(tensor for tensor in result.graph.initializer if tensor.name == name)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("form", QuantFormat)
def test_a_ruined_result_is_repaired_in_its_format_with_one_warning(form, opset):
    source = model(UNEQUAL_CHANNELS, opset=opset)
    result, message = told(lambda: probing.static(source, quant_format=form))
    assert_close(source, result, 0.13, optimize=True)
    assert "On the calibration samples the result was ruined (" in message and "in 'y'), and is repaired" in message
    assert "of the float model's size" in message and ("opset was raised from 11 to 13" in message) == (
        opset == 11 and form is QuantFormat.QDQ
    )
    assert ("QLinearMatMul" in op_types(result)) == (form is QuantFormat.QOperator)
    assert stored(result, "v_quantized").data_type == TensorProto.INT8


@pytest.fixture
def unequalized(monkeypatch):
    """Equalization alone cures most of these small models, so the later remedies would never be reached."""
    monkeypatch.setattr(remedies.Repair, "_equalize", lambda _, current: current)


def test_outlier_channels_are_equalized_and_every_layer_stays_in_integers():
    result, message = told(lambda: probing.static(model(OUTLIER), probing.samples(model(OUTLIER), 16)))
    assert "outlier channels equalized" in message and "float" not in message.partition("It has")[0]
    assert_close(model(OUTLIER), result, 0.06, optimize=True)


@pytest.mark.usefixtures("unequalized")
def test_only_the_harmful_layer_stays_float_and_the_repair_is_repeatable():
    result, message = told(lambda: probing.static(model(OUTLIER)))
    assert "1 of 3 layers left in float ('to_h')" in message
    assert {"w_quantized", "narrow", "v_quantized"} <= {tensor.name for tensor in result.graph.initializer}
    assert_close(model(OUTLIER), result, 0.13, optimize=True)
    assert told(lambda: probing.static(model(OUTLIER)))[0] == result


def in_constant_nodes(source):
    for tensor in source.graph.initializer:
        source.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    source.graph.ClearField("initializer")


def without_node_names(source):
    for node in source.graph.node:
        node.ClearField("name")


@pytest.mark.parametrize(
    "options", [{}, {"per_channel": False, "activation_type": QuantType.QInt8}], ids=["", "pinned"]
)
@pytest.mark.parametrize("change", [in_constant_nodes, without_node_names])
@pytest.mark.usefixtures("unequalized")
def test_layers_are_found_however_the_model_holds_them(change, options):
    change(source := model(OUTLIER))
    with warns("1 of 3 layers left in float"):
        assert_close(source, probing.static(source, **options), 0.13, optimize=True)


@pytest.mark.usefixtures("unequalized")
def test_a_layer_that_stays_float_keeps_a_weight_that_it_shares():
    source = model(f"{OUTLIER}  z = MatMul(x, narrow)", "float[8, 16] y, float[8, 16] z")
    with warns("2 of 4 layers left in float"):
        assert_close(source, probing.static(source), 0.06, optimize=True)


@pytest.mark.skipif(release_is("<1.27"), reason="needs calibration_cache_path")
def test_a_rerun_from_the_cache_is_repaired_too():
    first, second = (told(lambda: probing.static(model(OUTLIER), calibration_cache_path="ranges")) for _ in range(2))
    assert first == second


@pytest.mark.usefixtures("unequalized")
def test_the_ranking_keeps_to_its_number_of_runs(monkeypatch):
    runs, real = [], Runner.run

    def counting(runner, feed, *more, **keys):
        runs.extend(name for name in feed if name == "switch")
        return real(runner, feed, *more, **keys)

    monkeypatch.setattr(Runner, "run", counting)
    monkeypatch.setattr(remedies, "_runs", lambda _: 2)
    with warns("is repaired"):
        assert_close(model(OUTLIER), probing.static(model(OUTLIER)), 0.13)
    assert 0 < len(runs) <= 4  # Once for the weights alone, and once for the whole layers.


@pytest.mark.usefixtures("unequalized")
def test_a_layer_in_a_branch_is_ranked_too():
    then = OUTLIER.replace("y =", "u =")
    branches = (
        f"then_branch = p () => (float[8, 16] u) {{ {then} }}, else_branch = q () => (float[8, 16] e) {{ e = Neg(x) }}"
    )
    source = model(f"s = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(s)  y = If(c) <{branches}>")
    with warns("1 of 3 layers left in float"):
        assert_close(source, probing.static(source), 0.13, optimize=True)


@pytest.mark.usefixtures("unequalized")
def test_a_model_that_bears_no_quantization_stays_float():
    source = model("m = Mul(x, sizes)  y = MatMul(m, narrow)")
    stored(source, "narrow").raw_data = (np.float32([[4]] + [[1]] * 15) * normal(16, 16) / SIZES[:, None]).tobytes()
    with warns("1 of 1 layers left in float"):
        assert_close(source, probing.static(source), 1e-5)


@pytest.mark.usefixtures("unequalized")
def test_what_the_caller_passed_is_kept():
    options = {"per_channel": False, "activation_type": QuantType.QInt8, "nodes_to_exclude": ["to_a"]}
    with warns("is repaired"):
        result = probing.static(model(OUTLIER), **options)
    assert stored(result, "w") and not stored(result, "v_scale").dims
    assert stored(result, "r_zero_point").data_type == TensorProto.INT8


PINNED = {"reduce_range": False, "activation_type": QuantType.QInt8, "nodes_to_quantize": ["to_h"]}


@pytest.mark.usefixtures("unequalized")
def test_where_the_arguments_rule_out_a_repair_the_result_is_as_asked_and_the_cure_is_named():
    with warns("ruined.*as your arguments rule out a repair: try per_channel=True"):
        assert_parity(lambda: probing.static(model(OUTLIER), per_channel=False, **PINNED))


def test_skipping_the_fix_gives_upstreams_bytes(monkeypatch):
    monkeypatch.setenv("ORTQUANT_FIXES_SKIP", "ruined-results")
    with no_warning():
        assert_parity(lambda: probing.static(model(OUTLIER)))


def test_a_patchers_result_is_not_made_again(monkeypatch):
    calls, real = [], quant_utils.compute_scale_zp
    monkeypatch.setattr(quant_utils, "compute_scale_zp", lambda *more, **keys: calls.append(1) or real(*more, **keys))
    with warns("ruined.*because a subclass or a patch controls"):
        assert_parity(lambda: probing.static(model(OUTLIER)))
    assert calls


def test_a_part_of_a_joined_output_is_judged_on_its_own(monkeypatch):
    monkeypatch.setenv("ORTQUANT_FIXES_SKIP", "unequal-concat")
    ortquant_fixes.install()
    body = "h = MatMul(x, w)  big = Mul(h, sizes)  small = Sigmoid(h)  y = Concat<axis = 1>(big, small)"
    source = model(body, "float[8, 32] y")
    with warns("in 'y.small.'.* is repaired"):
        result = probing.static(source)
    feed = probing.samples(source)[0]
    np.testing.assert_allclose(run(result, feed)[0][:, 16:], run(source, feed)[0][:, 16:], atol=0.03)


def test_a_model_that_gives_only_classes_is_judged_by_their_scores():
    source = model(f"{OUTLIER}  k = ArgMax<axis = 1, keepdims = 0>(y)", "int64[8] k")
    with warns("in 'y'.* is repaired"):
        probing.static(source)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("r = RandomNormalLike(h)  z = Add(h, r)", "float[8, 16] z"),
        ("r = RandomNormalLike<seed = 1.0>(h)  z = Add(h, r)", "float[8, 16] z"),
        ("one = Constant<value_floats = [0.3, 900.0]>()  z = Mul(one, one)", "float[2] z"),
        ("k = Constant<value_ints = [16]>()  top, z = TopK(h, k)", "int64[8, 16] z"),
        ("k = Constant<value_ints = [9]>()  top, i = TopK(h, k)  z = GatherElements<axis = 1>(x, i)", "float[8, 9] z"),
    ],
    ids=["random", "seeded", "constant", "order", "selected"],
)
def test_outputs_that_cannot_agree_set_off_no_repair(body, outputs):
    source = model(f"h = MatMul(x, w)  y = MatMul(h, v)  {body}", f"float[8, 16] y, {outputs}")
    with no_warning():
        probing.static(source, reduce_range=True)


def spoiling_optimized_runs(monkeypatch, spoil):
    """A fused kernel with a fault of a kind that no fix knows. It takes int8 activations."""
    real = Runner.run

    def spoilt(runner, *arguments, **keys):
        is_optimized = runner.session.settings.level > 0
        is_signed = b"x_zero_point" in (data := open(runner.session._model, "rb").read()) and signed(data)  # noqa: SIM115
        results = real(runner, *arguments, **keys)
        return spoil(runner, results) if is_optimized and is_signed else results

    def signed(data):
        return stored(probing.onnx.load_from_string(data), "x_zero_point").data_type == TensorProto.INT8

    monkeypatch.setattr(Runner, "run", spoilt)


@pytest.mark.parametrize(
    "spoil",
    [lambda _, results: {"y": results["y"] * np.nan}, lambda _, results: {"y": results["y"][1:]}, None],
    ids=["nan", "shape", "fails"],
)
def test_a_kernels_fault_is_repaired_for_the_cpu_and_not_held_against_another_runtime(spoil, monkeypatch):
    def fail(*_):
        raise RunError("A sample makes the result fail")

    spoiling_optimized_runs(monkeypatch, spoil or fail)
    source = model("y = MatMul(x, w)")
    with warns("was ruined.*activation_type=QuantType.QUInt8"):
        probing.static(source)
    with no_warning():
        assert_parity(lambda: probing.static(source, extra_options={"DedicatedQDQPair": True}))


def test_the_reader_is_read_once_and_may_reuse_its_arrays():
    buffer, reads = np.empty((8, 16), "f"), []

    def feeds():
        for seed in range(6):
            reads.append(seed)
            buffer[:] = normal(8, 16, seed=seed)
            yield {"x": buffer}
        buffer[:] = np.nan

    with warns("is repaired"):
        probing.static(model(OUTLIER), feeds())
    assert reads == list(range(6))


@pytest.mark.parametrize("method", ["MinMax", "Percentile"])
def test_the_float_model_does_not_run_again_for_a_sound_result(method, monkeypatch):
    labels, real = set(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda runner, *a, **k: labels.add(runner.label) or real(runner, *a, **k))
    probing.static(model("y = MatMul(x, w)"), calibrate_method=CalibrationMethod[method], reduce_range=True)
    assert labels == {"the result"}


def many(source, count=16):
    return probing.samples(source, count)


def noise_db(source, result, feeds):
    want, got = (np.concatenate([run(each, feed, optimize=True)[0] for feed in feeds]) for each in (source, result))
    return 10 * np.log10(np.median(want.var(0) / np.maximum(np.square(want - got).mean(0), 1e-30)))


def test_a_sensitive_layer_computes_in_float_from_int8_weights():
    """A few tokens have huge values in every channel, which no scale per channel can help."""
    body = "a = MatMul(x, w)  m = Mul(a, loud)  h = MatMul(m, v)  r = Div(h, loud)  y = MatMul(r, u)"
    loud = np.float32([3000] + [1] * 7)[:, None]
    source = probing.model(
        f"g (float[8, 16] x) => (float[8, 16] y) {{ {body} }}", loud=loud, w=(16, 16), v=(16, 16), u=(16, 16)
    )
    result, message = told(lambda: probing.static(source, many(source)))
    assert "1 of 3 layers computing in float from int8 weights ('h')" in message
    assert not [t.name for t in result.graph.initializer if t.data_type == TensorProto.FLOAT and t.dims == [16, 16]]
    assert_close(source, result, 0.06, optimize=True)


def test_a_list_of_operator_types_may_be_cut():
    with warns("is repaired"):
        result = probing.static(model(OUTLIER), op_types_to_quantize=["MatMul", "Mul"])
    assert_close(model(OUTLIER), result, 0.13, optimize=True)


def test_a_layer_that_no_integer_kernel_takes_gets_int8_weights_that_are_unpacked_once():
    text = """g (float[1, 16, 6] x) => (float[1, 16, 7] y) { m = Mul(x, sizes)  y = ConvTranspose(m, k) }"""
    source = probing.model(text, sizes=1 / SIZES[:, None], k=(16, 16, 2))
    feeds = [{"x": feed["x"] * SIZES[:, None]} for feed in many(source)]
    with warns("1 of 1 layers computing in float from int8 weights"):
        result = probing.static(source, feeds)
    assert "DequantizeLinear" not in op_types(result) and stored(result, "k_int8")
    assert_close(source, result, 0.03, feeds[0], optimize=True)


def test_a_range_that_one_sample_stretched_is_clipped():
    source = model("h = MatMul(x, w)  y = MatMul(h, v)")
    feeds = [{"x": feed["x"] * np.float32(1 if number else 255)} for number, feed in enumerate(many(source, 60))]
    with warns("is repaired"):
        result = probing.static(source, feeds)
    assert noise_db(source, result, feeds[1:]) > 25


@pytest.mark.parametrize("shift", range(4))
def test_quiet_samples_in_any_order_leave_a_sound_result_alone(shift):
    source = model("h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v)")
    feeds = [{"x": feed["x"] * np.float32(1 if n % 4 else 0.003)} for n, feed in enumerate(many(source, 32))]
    with no_warning():
        assert_parity(lambda: probing.static(source, feeds[shift:] + feeds[:shift], reduce_range=True))


@pytest.mark.parametrize("period", [2, 40])
def test_each_branch_is_judged_however_rare(period):
    text = """g (float[8, 16] x, bool c) => (float[8, 16] y) { y = If(c) <
        then_branch = p () => (float[8, 16] a) { h = MatMul(x, wide)  a = Div(h, sizes) },
        else_branch = q () => (float[8, 16] b) { b = MatMul(x, v) }> }"""
    source = probing.model(text, wide=normal(16, 16) * SIZES, sizes=SIZES, v=(16, 16))
    feeds = [{"x": normal(8, 16, seed=n), "c": np.array(n % period == 1)} for n in range(80)]
    with warns("is repaired"):
        assert_close(source, probing.static(source, feeds), 0.06, feeds[1], optimize=True)


@pytest.mark.parametrize(
    ("units", "offset"), [([1, 1, 1, 1], 5000), ([1e5, 1, 50, 0.1], 0)], ids=["a large mean", "small columns"]
)
def test_pooled_energy_hides_no_ruin(units, offset):
    text = "g (float[8, 16] x) => (float[8, 4] y) { y = Gemm(x, w, b) }"
    source = probing.model(text, w=normal(16, 4) * np.float32(units), b=np.full(4, offset, "f"))
    with warns("is repaired"):
        assert noise_db(source, probing.static(source, many(source)), many(source)) > 25


@pytest.mark.parametrize(
    "front",
    [
        "n = Constant<value_ints = [16]>()  top, i = TopK(x, n)  t = GatherElements<axis = 1>(x, i)",
        "r = RandomNormalLike<scale = 0.001>(x)  t = Add(x, r)",
        "s = ReduceMax<axes = [1], keepdims = 0>(x)  k = Cast<to = 9>(s)  t = Compress<axis = 0>(x, k)",
    ],
    ids=["TopK", "noise", "Compress"],
)
def test_what_follows_a_selection_or_noise_is_judged(front):
    source = model(f"{front}  h = MatMul(t, wide)  y = Div(h, sizes)", "float[N, 16] y")
    with warns("is repaired"):
        assert_close(source, probing.static(source, many(source)), 0.06, optimize=True)


def test_a_lone_label_is_judged_in_the_operator_format():
    source = model("m = Mul(x, sizes)  s = MatMul(m, narrow)  k = ArgMax<axis = 1, keepdims = 0>(s)", "int64[8] k")
    with warns("is repaired"):
        result = probing.static(source, many(source), quant_format=QuantFormat.QOperator)
    assert np.mean([run(source, feed)[0] == run(result, feed)[0] for feed in many(source)]) > 0.9


@pytest.mark.parametrize("extra", [{"ActivationSymmetric": True}, {"TensorQuantOverrides": {}}])
def test_options_that_the_cpu_takes_are_judged_in_its_default_session(extra, monkeypatch):
    spoiling_optimized_runs(monkeypatch, lambda _, results: {"y": results["y"] * np.nan})
    with warns("is repaired"):
        probing.static(model("y = MatMul(x, w)"), extra_options=extra)


@pytest.mark.parametrize(
    ("feed", "cause"), [(np.zeros((8, 16), "f"), "holds only zeros"), (normal(8, 16), "are copies of one")]
)
def test_useless_samples_are_named(feed, cause):
    with warns(cause):
        probing.static(model("y = MatMul(x, w)"), [{"x": feed}] * 4)


def test_a_repair_for_another_runtime_adds_no_lone_max_and_keeps_one_zero_point():
    weight, bias = normal(16, 16, 1) / 4, np.zeros(16, "f")
    weight[0], bias[0], weight[1] = np.abs(weight[0]) * 3000, -1e6, 0
    text = "g (float[1, 16, 8] x) => (float[1, 16, 8] y) { a = Conv(x, w, b)  r = Relu(a)  y = Conv(r, v) }"
    source, unsigned = probing.model(text, w=weight, b=bias, v=(16, 16, 1)), QuantType.QUInt8
    options = {"activation_type": unsigned, "weight_type": unsigned, "extra_options": {"DedicatedQDQPair": True}}
    with warns("is repaired"):
        result = probing.static(source, many(source), **options)
    points = [probing.numpy_helper.to_array(t) for t in result.graph.initializer if t.name == "w_zero_point"]
    assert "Max" not in op_types(result) and all(len(np.unique(each)) == 1 for each in points)


def test_a_repair_does_not_repeat_upstreams_log_lines(caplog):
    with warns("is repaired"):
        probing.static(model(OUTLIER, opset=11), quant_format=QuantFormat.QOperator)
    lines = [record.getMessage() for record in caplog.records]
    assert len(lines) == len(set(lines))


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), MemoryError()])
def test_a_check_that_cannot_be_made_costs_no_model(error, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(Runner, "__init__", fail)
    monkeypatch.setattr("ortquant_fixes.runtime.sessions.load_error", lambda *_: None)
    if isinstance(error, MemoryError):
        monkeypatch.setattr("ortquant_fixes.fixes.quantizer.default_session._first_error", lambda *_: None)
    assert_parity(lambda: probing.static(model(OUTLIER)))


def test_a_clients_own_calibrator_and_quantizer_get_the_repair():
    source = model(OUTLIER)
    with probing.saved(source) as (path, augmented):
        calibrator = create_calibrator(Path(path), augmented_model_path=augmented)
        calibrator.collect_data(probing.Reader(many(source)))
        ranges = calibrator.compute_data()
    types = QuantType.QInt8, QuantType.QUInt8
    quantizer = QDQQuantizer(source, True, True, *types, ranges, [], [], ["MatMul", "Mul"], {})
    with warns("is repaired"):
        result = quantizer.quantize_model()
    assert_close(model(OUTLIER), result, 0.06, optimize=True)
    assert len(pickle.dumps(ranges)) < 4000  # The samples are not in it.
