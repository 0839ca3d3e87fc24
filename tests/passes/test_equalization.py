import functools
import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import files, needs_quantizer, no_warning, op_types, refuses, run, upstream, warns

from ortquant_fixes import Equalization, equalize
from ortquant_fixes.cli.main import main
from ortquant_fixes.fixes import probing
from ortquant_fixes.passes.equalization import equalize as equalization

WIDTH = 32
OUTLIERS = np.float32([200, 30] + [1] * (WIDTH - 2))
NORMALIZED = "t = LayerNormalization(x, scale, shift)  y = MatMul(t, w)"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def save(body=NORMALIZED, inputs="", outputs="", dtype="float", **weights):
    """By default two channels are huge, and their weights tiny."""
    usual = {"scale": OUTLIERS, "shift": normal(WIDTH), "w": normal(WIDTH, WIDTH) / OUTLIERS[:, None]}
    weights = {name: value for name, value in usual.items() if f" {name})" in body or f" {name}," in body} | weights
    if dtype == "float16":
        weights = {name: value.astype(np.float16) for name, value in weights.items()}
    text = f"g ({dtype}[N, {WIDTH}] x{inputs}) => ({dtype}[N, {WIDTH}] y{outputs}) {{ {body} }}"
    onnx.save(probing.model(text, **weights), "in.onnx")


def feeds(count=12, factor=1, dtype=np.float32):
    return [{"x": (normal(16, WIDTH, seed=seed) * factor).astype(dtype)} for seed in range(1, count + 1)]


def decibels(path, feed):
    wanted, got = (run(each, feed)[0].astype(np.float64) for each in ("in.onnx", path))
    return 10 * np.log10(np.sum(wanted**2) / max(np.sum((wanted - got) ** 2), 1e-30))


def dynamic(source, _, **options):
    quantization.quantize_dynamic(source, "q.onnx", per_channel=True, reduce_range=True, **options)


def per_tensor(source, _):
    quantization.quantize_dynamic(source, "q.onnx", weight_type=quantization.QuantType.QUInt8)


def static(source, samples):
    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(source, "q.onnx", probing.Reader(samples), **options)


def gain(quantize, samples):
    figures = []
    with upstream():
        for source in ("in.onnx", "out.onnx"):
            quantize(source, samples)
            figures.append(decibels("q.onnx", samples[0]))
    return figures[1] - figures[0]


@needs_quantizer
@pytest.mark.parametrize("quantize", [dynamic, per_tensor, static])
@pytest.mark.parametrize(("body", "factor"), [(NORMALIZED, 1), ("y = MatMul(x, w)", OUTLIERS)], ids=["folded", "nodes"])
def test_upstream_rounds_the_result_far_better(quantize, body, factor):
    save(body)
    unseen, *samples = feeds(factor=factor)
    with no_warning():
        report = equalize("in.onnx", "out.onnx", samples)
    assert (report.examined, report.changed, report.undone) == (1, 1, ()) and report.gain_db > 20
    assert report.added_nodes == len(op_types(onnx.load("out.onnx"))) - len(op_types(onnx.load("in.onnx")))
    assert decibels("out.onnx", unseen) > 100
    assert gain(quantize, [unseen, *samples]) > 20


@needs_quantizer
def test_a_huge_weight_on_a_huge_channel_does_not_harm_weights_that_are_rounded_per_tensor():
    weight = normal(WIDTH, WIDTH) / OUTLIERS[:, None]
    weight[0, 0] = 30
    save("z = MatMul(x, w)  y = Mul(z, others)", w=weight, others=np.float32([0] + [1] * (WIDTH - 1)))
    samples = feeds(factor=OUTLIERS)
    equalize("in.onnx", "out.onnx", samples)
    assert gain(dynamic, samples) > 15 and gain(per_tensor, samples) > 3


@needs_quantizer
def test_convs_are_equalized_across_a_relu():
    sizes = OUTLIERS[:8, None, None, None]
    text = "g (float[1, 8, 9, 9] x) => (float[1, 8, 7, 7] y) { h = Conv(x, a)  t = Relu(h)  y = Conv<group=8>(t, b) }"
    model = probing.model(text, a=normal(8, 8, 1, 1) * sizes, b=normal(8, 1, 3, 3) / sizes)
    onnx.save(model, "in.onnx")
    report = equalize(model, "out.onnx", samples := probing.samples(model, 12))
    assert (report.examined, report.changed, report.added_nodes) == (1, 1, 0)
    assert gain(static, samples) > 15


def test_a_model_that_gains_nothing_is_written_as_it_is():
    save("y = MatMul(x, w)", w=normal(WIDTH, WIDTH))
    report = equalize("in.onnx", "out.onnx", feeds(32))
    assert (
        report == Equalization(1) and report.summary == "Equalized 0 of 1 tensors: none showed a gain on the samples."
    )
    assert Path("out.onnx").read_bytes() == Path("in.onnx").read_bytes()


def test_a_model_without_layers_says_so():
    save("y = Relu(x)")
    assert equalize("in.onnx", "out.onnx", feeds(2)).summary.startswith("Equalized nothing: no MatMul, Gemm or Conv")


def test_the_same_samples_give_the_same_bytes():
    save()
    equalize("in.onnx", "out.onnx", feeds())
    equalize(onnx.load("in.onnx"), "again.onnx", probing.Reader(feeds()))
    assert Path("out.onnx").read_bytes() == Path("again.onnx").read_bytes() != Path("in.onnx").read_bytes()


def test_float16_is_equalized_within_its_own_rounding():
    save("t = Mul(x, scale)  y = MatMul(t, w)", dtype="float16")
    with no_warning():
        assert equalize("in.onnx", "out.onnx", samples := feeds(dtype=np.float16)).changed == 1
    assert decibels("out.onnx", samples[0]) > 50


def test_layers_inside_nested_branches_are_measured_when_they_run():
    def branches(then, otherwise):
        first, second = (f"g () => (float[N, {WIDTH}] {name}) {{ {body} }}" for name, body in (then, otherwise))
        return f"<then_branch = {first}, else_branch = {second}>"

    inner = branches(("p", "t = Mul(x, scale)  p = MatMul(t, w)"), ("q", "q = MatMul(x, never)"))
    outer = branches(("r", f"r = If{inner}(on)"), ("s", "s = Relu(x)"))
    save(f"y = If{outer}(on)", ", bool on", never=normal(WIDTH, WIDTH))
    samples = [feed | {"on": np.array(index % 4 == 0)} for index, feed in enumerate(feeds())]
    with no_warning():
        report = equalize("in.onnx", "out.onnx", samples)
    assert (report.examined, report.changed) == (2, 1) and decibels("out.onnx", samples[0]) > 100


@needs_quantizer
def test_upstream_gains_on_a_weight_that_a_branch_owns():
    kind = f"float[N, {WIDTH}]"
    then, otherwise = f"a () => ({kind} p) {{ p = MatMul(x, w) }}", f"b () => ({kind} q) {{ q = Relu(x) }}"
    save(f"y = If<then_branch = {then}, else_branch = {otherwise}>(on)", ", bool on")
    model = onnx.load("in.onnx")
    model.graph.node[0].attribute[0].g.initializer.append(model.graph.initializer.pop())
    model.graph.node[0].name = "choice"
    onnx.save(model, "in.onnx")
    samples = [feed | {"on": np.array(True)} for feed in feeds(factor=OUTLIERS)]
    equalize("in.onnx", "out.onnx", samples)
    assert gain(functools.partial(dynamic, extra_options={"EnableSubgraph": True}), samples) > 20
    assert "MatMulInteger" in op_types(onnx.load("q.onnx"))


@needs_quantizer
@pytest.mark.filterwarnings("ignore:Not equalized, as one sample")
@pytest.mark.parametrize("taken", [0, 1, 3, 12])
@pytest.mark.parametrize("other", ["x", "Neg(x)"])
def test_a_branch_that_shares_a_weight_loses_nothing(taken, other):
    kind, second = f"float[N, {WIDTH}]", "q = MatMul(x, w)" if other == "x" else f"t = {other}  q = MatMul(t, w)"
    branches = (
        f"then_branch = a () => ({kind} p) {{ p = MatMul(x, w) }}, else_branch = b () => ({kind} q) {{ {second} }}"
    )
    save(f"y = If<{branches}>(on)", ", bool on", w=normal(WIDTH, WIDTH))
    unseen, *others = [feed | {"on": np.array(False)} for feed in feeds(taken + 1)]
    equalize("in.onnx", "out.onnx", [{"x": feed["x"] + OUTLIERS, "on": np.array(True)} for feed in feeds()] + others)
    assert gain(functools.partial(dynamic, extra_options={"EnableSubgraph": True}), [unseen]) > -2


@needs_quantizer
def test_readers_of_one_weight_that_agree_are_equalized_together():
    save("t = Neg(x)  p = MatMul(x, w)  q = MatMul(t, w)  y = Sub(p, q)")
    assert equalize("in.onnx", "out.onnx", samples := feeds(factor=OUTLIERS)).changed == 1
    assert gain(dynamic, samples) > 20


NORMS = {
    "l2": "n = ReduceL2<axes=[1]>(h)  c = Max(n, eps)  y = Div(h, c)",
    "rms": "s = Mul(h, h)  m = ReduceMean<axes=[1]>(s)  e = Add(m, eps)  r = Sqrt(e)  i = Reciprocal(r)  y = Mul(h, i)",
    "further on": "r = Relu(h)  a = Add(r, zeros)  y = LayerNormalization<epsilon=1e-12>(a, ones)",
    "sign": "y = Sign(h)",
    "through a residual": "b = Add(h, ones_and_more)  n = LpNormalization(t)  y = Add(n, b)",
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_rows_of_zeros_keep_their_results(norm):
    constants = {
        "eps": np.array(1e-12, np.float32),
        "zeros": OUTLIERS * 0,
        "ones": OUTLIERS**0,
        "ones_and_more": OUTLIERS,
    }
    save(f"t = MatMul(x, v)  h = MatMul(t, w)  {norm}", v=np.diag(OUTLIERS), **constants)
    unseen, *samples = [{"x": feed["x"] + 9} for feed in feeds()]
    assert equalize("in.onnx", "out.onnx", samples).changed
    unseen["x"][8:] = 0
    assert decibels("out.onnx", unseen) > 90


@pytest.mark.parametrize("after", ["y = Relu(h)", "b = Add(h, shift)  y = LpNormalization(b)"])
def test_a_shift_is_taken_where_rows_of_zeros_come_to_no_harm(after):
    save(f"h = MatMul(x, w)  {after}", w=normal(WIDTH, WIDTH))
    equalize("in.onnx", "out.onnx", [{"x": feed["x"] + 9} for feed in feeds()])
    assert "Sub" in op_types(onnx.load("out.onnx"))


@needs_quantizer
@pytest.mark.parametrize(("value", "noise"), [(0, 0), (0, 1e-3), (5, 1e-2), (30, 0.1), (300, 0)])
@pytest.mark.parametrize("count", [2, 24, 29])
def test_channels_that_were_still_may_move_later(value, noise, count):
    save("y = MatMul(x, w)", w=normal(WIDTH, WIDTH))
    unseen, *samples = feeds()
    for feed in samples:
        feed["x"][:, :count] = value + noise * feed["x"][:, :count]
    equalize("in.onnx", "out.onnx", samples)
    assert gain(dynamic, [unseen]) > -2


def test_a_layer_may_read_a_graph_output():
    save(outputs=f", float[N, {WIDTH}] t")
    with no_warning():
        assert equalize("in.onnx", "out.onnx", feeds()).changed == 1


def test_a_model_that_draws_random_numbers_can_be_checked():
    save("t = LayerNormalization(x, scale, shift)  z = MatMul(t, w)  r = RandomNormalLike(z)  y = Add(z, r)")
    with no_warning():
        assert equalize("in.onnx", "out.onnx", feeds()).changed == 1
    assert not onnx.load("out.onnx").graph.node[-2].attribute


def test_a_rewrite_that_changes_the_results_is_undone():
    """`t` is restored with rounding errors, which the difference from its exact twin then magnifies."""
    body = """t = Mul(x, scale)  p = MatMul(t, w)  twin = Mul(scale, x)  zero = Sub(t, twin)  error = Mul(zero, huge)
              s = Mul(x, scale2)  q = MatMul(s, w2)  y = Sum(p, q, error)"""
    save(body, huge=np.array(1e6, np.float32), scale2=OUTLIERS * 2, w2=normal(WIDTH, WIDTH) / OUTLIERS[:, None])
    with warns("Equalizing 't' changed the float results beyond rounding, and was undone"):
        report = equalize("in.onnx", "out.onnx", feeds())
    assert (report.examined, report.changed, report.undone) == (2, 1, ("t",))
    assert decibels("out.onnx", feeds()[0]) > 100


def test_a_rewrite_that_does_not_load_is_undone(monkeypatch):
    def broken(model, transforms, weights, original=equalization.rewritten):
        result, count = original(model, transforms, weights)
        if transforms:
            result.graph.node[0].op_type = "Unknown"
        return result, count

    monkeypatch.setattr(equalization, "rewritten", broken)
    save()
    with warns("was undone"):
        assert equalize("in.onnx", "out.onnx", feeds()) == Equalization(1, undone=("t",))


def test_a_model_whose_results_vary_is_left_alone(monkeypatch):
    def drifting(self, sample, original=equalization.ActivationSession.run, calls=itertools.count(1)):  # noqa: B008
        outputs, activations = original(self, sample)
        return [outputs[0] * next(calls)], activations

    monkeypatch.setattr(equalization.ActivationSession, "run", drifting)
    save()
    with warns("differ from run to run"):
        assert equalize("in.onnx", "out.onnx", feeds()) == Equalization(1)


def test_two_samples_are_needed():
    save()
    with warns("one sample is too few to choose a scale"):
        assert equalize("in.onnx", "out.onnx", feeds(1)) == Equalization(1)
    with warns("Give samples that differ"):
        assert equalize("in.onnx", "out.onnx", feeds(1) * 8) == Equalization(1)
    assert equalize("in.onnx", "out.onnx", feeds(2)).changed == 1


def test_a_tensor_with_nan_is_named_and_left_alone():
    save("t = Sqrt(x)  y = MatMul(t, w)")
    with warns("NaN or infinite values: 't'"):
        assert equalize("in.onnx", "out.onnx", feeds()) == Equalization(1)


def test_a_sample_that_fails_is_named_and_nothing_is_written():
    save("t = Gather(x, rows)  y = MatMul(t, w)", rows=np.array([15]))
    with refuses("Sample 2 makes the model fail"):
        equalize("in.onnx", "out.onnx", [*feeds(2), {"x": normal(3, WIDTH)}])
    assert not Path("out.onnx").exists()


def test_an_unknown_operator_gets_advice():
    save("t = local.Mystery(x)  y = MatMul(t, w)")
    with refuses("cannot load the model: .*'Mystery'.*--custom-ops-library"):
        equalize("in.onnx", "out.onnx", feeds())


def test_external_data_is_read_and_written_but_never_overwritten():
    save()
    onnx.save(onnx.load("in.onnx"), "in.onnx", save_as_external_data=True, location="in.data")
    before = files()
    with refuses("would overwrite the external data"):
        equalize("in.onnx", "in.data", feeds())
    with warns("cast from float64"):
        equalize("in.onnx", "out.onnx", feeds(dtype=np.float64), external_data=True)
    assert before.items() < files().items() and Path("out.onnx.data").exists()
    assert decibels("out.onnx", feeds()[0]) > 100


def store(samples):
    Path("data").mkdir()
    for index, feed in enumerate(samples):
        np.savez(f"data/{index}.npz", **feed)


def test_the_command_preprocesses_equalizes_and_says_what_it_gained(capsys):
    save("t = Mul(x, scale)  same = Identity(t)  y = MatMul(same, w)")
    store(feeds(dtype=np.float64))
    assert main(["preprocess", "in.onnx", "out.onnx", "--data", "data"]) == 0
    printed = capsys.readouterr()
    gained, wrote = printed.out.splitlines()
    assert gained.startswith("Equalized 1 of 1 tensors, adding 0 nodes: ") and float(gained.split()[-2]) > 20
    assert wrote.startswith("Wrote out.onnx") and "cast from float64" in printed.err
    assert op_types(onnx.load("out.onnx")) == ["Mul", "MatMul"] and decibels("out.onnx", feeds()[0]) > 100
    assert sorted(path.name for path in Path().iterdir()) == ["data", "in.onnx", "out.onnx"]


@pytest.mark.parametrize("body", [NORMALIZED, "t = Mul(x, scale)  h = MatMul(t, w)  y = Add(h, shift)"])
def test_the_command_equalizes_float16_and_keeps_its_weights_small(body, capsys):
    save(body, dtype="float16")
    store(samples := feeds(dtype=np.float16))
    assert main(["preprocess", "in.onnx", "out.onnx", "--data", "data"]) == 0
    assert capsys.readouterr().out.startswith("Equalized 1 of 1 tensors")
    result = onnx.load("out.onnx")
    assert body == NORMALIZED or "Div" not in op_types(result)  # Old releases spell the normalization out.
    onnx.checker.check_model(result, full_check=True)
    assert {tensor.data_type for tensor in result.graph.initializer if tensor.dims[1:]} == {onnx.TensorProto.FLOAT16}
    assert decibels("out.onnx", samples[0]) > 50


def test_the_command_keeps_a_data_file_that_the_input_shares_with_the_earlier_output():
    save()
    store(feeds())
    assert main(["preprocess", "in.onnx", "out.onnx", "--save-as-external-data", "--all-tensors-to-one-file"]) == 0
    Path("copy.model").write_bytes(Path("out.onnx").read_bytes())
    before = Path("out.onnx.data").read_bytes()
    assert main(["preprocess", "copy.model", "out.onnx", "--data", "data"]) == 0
    assert Path("out.onnx.data").read_bytes() == before


def test_the_command_honours_the_flags_for_external_data():
    save()
    store(feeds())
    flags = "--save-as-external-data --all-tensors-to-one-file --external-data-location weights.bin"
    assert main(f"preprocess in.onnx out.onnx --data data {flags}".split()) == 0
    assert Path("weights.bin").stat().st_size == 4 * WIDTH**2 and decibels("out.onnx", feeds()[0]) > 100


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("out.onnx --data missing", "'missing' does not exist"),
        ("data/0.npz --data data", "would overwrite the samples"),
        ("in.data", "would overwrite the external data"),
        (
            "out.onnx --data data --save-as-external-data --all-tensors-to-one-file --external-data-location ../w",
            "inside the output folder",
        ),
    ],
)
def test_the_command_refuses_before_it_writes(words, message, capsys):
    save()
    onnx.save(onnx.load("in.onnx"), "in.onnx", save_as_external_data=True, location="in.data")
    store(feeds(2))
    before = files()
    assert main(["preprocess", "in.onnx", *words.split()]) == 2
    assert message in capsys.readouterr().err and files() == before
