"""A sound static result keeps upstream's bytes, and a ruined one is repaired within the caller's choices."""

import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType, quant_utils
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, run, warns

import ortquant_fixes
from ortquant_fixes.accuracy import sensitivity
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import kept_samples
from ortquant_fixes.graph import weights
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.runtime.running import Runner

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
    assert "was ruined (" in message and "dB in 'y'" in message and "is repaired to" in message
    assert ("QLinearMatMul" in op_types(result)) == (form is QuantFormat.QOperator)
    assert stored(result, "v_quantized").data_type == TensorProto.INT8


def test_only_the_harmful_layer_stays_float_and_the_repair_is_repeatable():
    result, message = told(lambda: probing.static(model(OUTLIER)))
    assert "1 of those 3 left in float ('to_h')" in message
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
def test_layers_are_found_however_the_model_holds_them(change, options):
    change(source := model(OUTLIER))
    with warns("1 of those 3 left in float"):
        assert_close(source, probing.static(source, **options), 0.13, optimize=True)


def test_a_layer_that_stays_float_keeps_a_weight_that_it_shares():
    source = model(f"{OUTLIER}  z = MatMul(x, narrow)", "float[8, 16] y, float[8, 16] z")
    with warns("2 of those 4 left in float"):
        assert_close(source, probing.static(source), 0.06, optimize=True)


@pytest.mark.skipif(release_is("<1.27"), reason="needs calibration_cache_path")
def test_a_rerun_from_the_cache_is_repaired_too():
    first, second = (told(lambda: probing.static(model(OUTLIER), calibration_cache_path="ranges")) for _ in range(2))
    assert first == second


def test_the_ranking_keeps_to_its_number_of_runs(monkeypatch):
    runs, real = [], Runner.run

    def counting(runner, feed, *more):
        runs.extend(name for name in feed if name == "switch")
        return real(runner, feed, *more)

    monkeypatch.setattr(Runner, "run", counting)
    monkeypatch.setattr(sensitivity, "_MOST_RUNS", 2)
    with warns("is repaired"):
        assert_close(model(OUTLIER), probing.static(model(OUTLIER)), 0.13)
    assert len(runs) == 2


def test_a_layer_in_a_branch_is_ranked_too():
    then = OUTLIER.replace("y =", "u =")
    branches = (
        f"then_branch = p () => (float[8, 16] u) {{ {then} }}, else_branch = q () => (float[8, 16] e) {{ e = Neg(x) }}"
    )
    source = model(f"s = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(s)  y = If(c) <{branches}>")
    with warns("1 of those 3 left in float"):
        assert_close(source, probing.static(source), 0.13, optimize=True)


def test_a_model_that_bears_no_quantization_stays_float():
    source = model("m = Mul(x, sizes)  y = MatMul(m, narrow)")
    with warns("every layer left in float"):
        assert_close(source, probing.static(source), 1e-5)


def test_what_the_caller_passed_is_kept():
    options = {"per_channel": False, "activation_type": QuantType.QInt8, "nodes_to_exclude": ["to_a"]}
    with warns("is repaired"):
        result = probing.static(model(OUTLIER), **options)
    assert stored(result, "w") and not stored(result, "v_scale").dims
    assert stored(result, "r_zero_point").data_type == TensorProto.INT8


def test_where_the_arguments_rule_out_a_repair_the_result_is_as_asked_and_the_cure_is_named():
    with warns("ruined.*as your arguments rule out a repair: try per_channel=True"):
        assert_parity(lambda: probing.static(model(OUTLIER), per_channel=False, op_types_to_quantize=["MatMul"]))


def test_skipping_the_fix_gives_upstreams_bytes(monkeypatch):
    monkeypatch.setenv("ORTQUANT_FIXES_SKIP", "ruined-results")
    with no_warning():
        assert_parity(lambda: probing.static(model(OUTLIER)))


def test_a_patchers_result_is_not_made_again(monkeypatch):
    calls, real = [], quant_utils.compute_scale_zp
    monkeypatch.setattr(quant_utils, "compute_scale_zp", lambda *more, **keys: calls.append(1) or real(*more, **keys))
    with warns("ruined.*as other code has a part in it"):
        assert_parity(lambda: probing.static(model(OUTLIER)))
    assert calls


def test_a_part_of_a_joined_output_is_judged_on_its_own(monkeypatch):
    monkeypatch.setenv("ORTQUANT_FIXES_SKIP", "unequal-concat")
    ortquant_fixes.install()
    body = "h = MatMul(x, w)  big = Mul(h, sizes)  small = Sigmoid(h)  y = Concat<axis = 1>(big, small)"
    source = model(body, "float[8, 32] y")
    with warns("in the part 'small' of 'y'.* is repaired"):
        result = probing.static(source)
    feed = probing.samples(source)[0]
    np.testing.assert_allclose(run(result, feed)[0][:, 16:], run(source, feed)[0][:, 16:], atol=0.03)


def test_a_model_that_gives_only_classes_is_judged_by_their_scores():
    source = model(f"{OUTLIER}  k = ArgMax<axis = 1, keepdims = 0>(y)", "int64[8] k")
    with warns("dB in 'y'.* is repaired"):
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

    def spoilt(runner, *arguments):
        is_optimized = runner.session.settings.level > 0
        is_signed = b"x_zero_point" in (data := open(runner.session._model, "rb").read()) and signed(data)  # noqa: SIM115
        results = real(runner, *arguments)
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
        raise ortquant_fixes.OrtQuantError("A sample makes the result fail")

    spoiling_optimized_runs(monkeypatch, spoil or fail)
    source = model("y = MatMul(x, w)")
    with warns("was ruined.*activation_type=QuantType.QUInt8"):
        probing.static(source)
    with no_warning():
        assert_parity(lambda: probing.static(source, extra_options={"ActivationSymmetric": True}))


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
    monkeypatch.setattr(Runner, "run", lambda runner, *more: labels.add(runner.label) or real(runner, *more))
    probing.static(model("y = MatMul(x, w)"), calibrate_method=CalibrationMethod[method], reduce_range=True)
    assert labels == {"the result"}


def test_the_kept_samples_are_few_and_spread_over_all(monkeypatch):
    def kept_numbers(count, size):
        with weights.scratch() as store:
            kept = kept_samples.KeptSamples([], store)
            for number in range(count):
                kept.offer({"x": np.full(size, number, "i4")})
            return [int(sample.feed["x"][0]) for sample in kept.spread()]

    numbers = kept_numbers(1000, 1)
    assert len(numbers) == 32 and numbers[:4] == [0, 512, 256, 768]
    monkeypatch.setattr(kept_samples, "_MOST_BYTES", 2**16)
    assert sorted(kept_numbers(40, 2**14)) == [0, 8, 16, 24, 32]
