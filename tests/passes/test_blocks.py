"""`quantize_blocks` writes models that the installed onnxruntime runs, and that err less than nearest rounding's."""

import tracemalloc

import numpy as np
import onnx
import pytest
from support import assert_close, needs_quantizer, no_warning, refuses, run, warns

from ortquant_fixes import quantize_blocks
from ortquant_fixes.accuracy.check import without_repair
from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import walk
from ortquant_fixes.passes.blocks import formats, hessians, quantization, rounding

pytestmark = needs_quantizer
LAYER = "g (float[N, 64] x) => (float[N, 24] y) { y = MatMul(x, w) }"
TWO_LAYERS = "g (float[N, 64] x) => (float[N, 24] y) { h = MatMul(x, v)  y = MatMul(h, w) }"
BRANCHES = """g (float[N, 64] x, bool c) => (float[N, 24] y) {
    y = If(c) <then_branch = a () => (float[N, 24] p) { p = MatMul(x, w) },
               else_branch = b () => (float[N, 24] q) { n = Neg(x)  q = MatMul(n, %s) }> }"""
TOLERANCE = {4: 0.12, 8: 0.02}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def correlated(rows=256, seed=1):
    return normal(rows, 8, seed=seed) @ normal(8, 64, seed=9) + 0.1 * normal(rows, 64, seed=seed + 100)


def error(source, result, **feed):
    wanted, got = (run(model, feed, optimize=True)[0] for model in (source, result))
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def op_types(model):
    return [node.op_type for node in walk.nodes(model.graph)]


def stored_bytes(model):
    return sum(len(tensor.raw_data) for tensor, _ in walk.tensors(model))


@pytest.fixture
def quantize(tmp_path):
    def quantize(source, data=None, **options):
        quantize_blocks(source, tmp_path / "out.onnx", data, **options)
        return onnx.load(tmp_path / "out.onnx")

    return quantize


@pytest.fixture(params=["this release", "no 8-bit kernel"])
def kernels(request, monkeypatch):
    if request.param != "this release":
        monkeypatch.setattr(formats, "_WITH_8_BIT_KERNELS", ">=99")


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("bits", formats.BITS)
@pytest.mark.parametrize(("block_size", "accuracy_level"), [(16, 4), (32, 0), (64, 4), (128, 0), (256, 4)])
def test_every_format_runs_at_an_odd_width(quantize, kernels, kind, bits, block_size, accuracy_level):
    text = f"g ({kind}[2, N, 601] x) => ({kind}[2, N, 19] y) {{ y = MatMul(x, w) }}"
    source = probing.model(text, w=normal(601, 19).astype(np.float16 if kind == "float16" else np.float32))
    result = quantize(source, bits=bits, block_size=block_size, accuracy_level=accuracy_level)
    assert op_types(result)[-1] == "MatMulNBits"
    assert_close(source, result, TOLERANCE[bits], optimize=True)


def test_compensation_beats_nearest_rounding_on_unseen_inputs(quantize):
    source = probing.model(LAYER, w=(64, 24))
    with no_warning():
        nearest, compensated = quantize(source), quantize(source, [{"x": correlated()}])
    assert error(source, compensated, x=correlated(seed=2)) < 0.6 * error(source, nearest, x=correlated(seed=2))


def test_clipping_spares_the_rows_that_matter(quantize, monkeypatch):
    source, x = probing.model(LAYER, w=(64, 24)), normal(512, 64) * np.exp(normal(64, seed=3))
    clipped = quantize(source, [{"x": x}], accuracy_level=0)
    monkeypatch.setattr("ortquant_fixes.passes.blocks.rounding._SPANS", {4: (1.0,)})
    assert error(source, clipped, x=x) < 0.9 * error(source, quantize(source, [{"x": x}], accuracy_level=0), x=x)


def test_working_in_parts_changes_little(quantize, monkeypatch):
    source, data = probing.model(LAYER, w=(64, 24)), [{"x": correlated(64, seed)} for seed in range(4)]
    whole, x = quantize(source, data), correlated()
    monkeypatch.setattr(hessians, "_MOST_WAITING_BYTES", 1)
    monkeypatch.setattr(rounding, "_COLUMNS_AT_ONCE", 7)
    assert error(source, quantize(source, data), x=x) == pytest.approx(error(source, whole, x=x), rel=0.1)


@pytest.mark.parametrize(
    "x",
    [normal(1, 64), np.ones((500, 64), np.float32), correlated() * (np.arange(64) < 5), correlated() * 1e9],
    ids=["one row", "equal rows", "silent channels", "huge"],
)
def test_poor_statistics_do_little_harm_elsewhere(quantize, x):
    source, other = probing.model(LAYER, w=(64, 24)), normal(200, 64, seed=5)
    with no_warning(), without_repair():
        result = quantize(source, [{"x": x.astype(np.float32)}])
    assert error(source, result, x=other) < 1.5 * error(source, quantize(source), x=other)


def test_rows_that_are_not_finite_are_left_out(quantize):
    source = probing.model("g (float[N, 64] x) => (float[N, 24] y) { r = Sqrt(x)  y = MatMul(r, w) }", w=(64, 24))
    x = np.abs(correlated())
    assert quantize(source, [{"x": np.concatenate([x, -x])}]) == quantize(source, [{"x": x}])
    with warns("nearest level.*'y'"):
        assert quantize(source, [{"x": -x}]) == quantize(source)


@pytest.mark.parametrize(
    "weight",
    [5 + normal(64, 24), -np.ones((64, 24)), normal(64, 24) * (np.arange(64) < 32)[:, None], normal(64, 24) * 1e-12],
    ids=["positive", "constant", "zero blocks", "tiny"],
)
def test_odd_weights(quantize, weight):
    source = probing.model(LAYER, w=weight.astype(np.float32))
    assert error(source, quantize(source, [{"x": correlated()}]), x=correlated()) < 0.1


@pytest.mark.parametrize(
    "body",
    [
        "y = Gemm(x, w, b)",
        "y = Gemm<alpha = 3.0, beta = -20.0, transB = 1>(x, t, b)",
        "a = Transpose(x)  y = Gemm<transA = 1>(a, w)",
        "u = Transpose(t)  i = Identity(u)  y = MatMul(x, i)",
        "u = Cast<to = 1>(half)  y = MatMul(x, u)",
    ],
)
def test_forms_of_a_layer(quantize, body):
    weights = {"w": (64, 24), "t": (24, 64), "b": (24,), "half": normal(64, 24).astype(np.float16)}
    used = {name: value for name, value in weights.items() if f"{name})" in body or f" {name}," in body}
    source = probing.model(f"g (float[N, 64] x) => (float[N, 24] y) {{ {body} }}", **used)
    result = quantize(source)
    assert stored_bytes(result) < 64 * 24
    assert_close(source, result, TOLERANCE[4])


def test_weights_in_constant_nodes_functions_and_old_models(quantize):
    in_node, old = probing.model(LAYER, w=(64, 24)), probing.model(LAYER, 8, 3, w=(64, 24))
    in_node.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=in_node.graph.initializer.pop()))
    old.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [64, 24]))
    function = '<domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { c = MatMul(a, b) }'
    called = probing.model(LAYER.replace("MatMul", "local.Dense") + function, w=(64, 24))
    for source in (in_node, old, called):
        result = quantize(source)
        assert op_types(result) == ["MatMulNBits"]
        assert_close(source, result, TOLERANCE[4])


def test_branches_share_a_weight_and_its_statistics(quantize):
    source = probing.model(BRANCHES % "w", w=(64, 24))
    with no_warning():
        result = quantize(source, [{"x": correlated(), "c": np.array(True)}])
    assert stored_bytes(result) < 64 * 24
    feed = {"x": correlated(seed=2), "c": np.array(False)}
    assert error(source, result, **feed) < 0.6 * error(source, quantize(source), **feed)


@pytest.mark.parametrize("bits", formats.BITS)
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_shared_weights_with_integer_kernels(quantize, bits, kind, dtype):
    text = BRANCHES.replace("p = MatMul(x, w)", "a = MatMul(x, w)  t = Tanh(x)  b = MatMul(t, w)  p = Add(a, b)")
    source = probing.model(text.replace("float", kind) % "w", w=normal(64, 24).astype(dtype))
    result = quantize(source, bits=bits, accuracy_level=4)
    for condition in (True, False):
        feed = {"x": normal(5, 64).astype(dtype), "c": np.array(condition)}
        assert_close(source, result, TOLERANCE[bits], feed, optimize=True)


def test_a_branch_that_no_sample_takes_is_rounded_to_nearest(quantize):
    source = probing.model(BRANCHES % "v", w=(64, 24), v=(64, 24))
    walk.attribute(source.graph.node[0], "else_branch").initializer.append(source.graph.initializer.pop())
    with warns("nearest level.*'q'"):
        result = quantize(source, [{"x": correlated(), "c": np.array(True)}])
    assert op_types(result).count("MatMulNBits") == 2
    assert error(result, quantize(source), x=correlated(), c=np.array(False)) == 0


def tied(head, width=64, dtype=np.float32):
    kind, table = "float16" if dtype == np.float16 else "float", normal(500, width).astype(dtype)
    text = f"""g (int64[B, N] ids) => ({kind}[B, N, 500] y, {kind}[B, N, {width}] rows) {{
        rows = Gather(table, ids)  h = Tanh(rows)  {head} }}"""
    return probing.model(text, table=table, **({"copy": table.T.copy()} if "copy" in head else {}))


@pytest.mark.parametrize("head", ["t = Transpose(table)  y = MatMul(h, t)", "y = MatMul(h, copy)"])
@pytest.mark.parametrize(("width", "dtype"), [(64, np.float32), (90, np.float16)])
def test_a_tied_head_is_stored_once_in_8_bits(quantize, kernels, head, width, dtype):
    source, feed = tied(head, width, dtype), {"ids": np.arange(-100, 500, dtype="i8").reshape(2, -1)}
    result = quantize(source, [feed])
    assert "MatMulNBits" in op_types(result)
    assert stored_bytes(result) < 1.25 * 500 * width
    assert_close(source, result, TOLERANCE[8], feed, optimize=True)


def test_an_excluded_or_untied_lookup_stays_exact(quantize):
    untied, feed = tied("y = MatMul(h, copy)"), {"ids": np.arange(500, dtype="i8")[None]}
    excluded = quantize(untied, exclude=["rows"])
    untied.graph.initializer[1].raw_data = untied.graph.initializer[1].raw_data[:-4] + bytes(4)
    for result in (excluded, quantize(untied)):
        assert "MatMulNBits" in op_types(result)
        assert np.array_equal(run(result, feed)[1], run(untied, feed)[1])


def test_exclusions_and_8_bits_by_node_or_output(quantize):
    source, x = probing.model(TWO_LAYERS, v=(64, 64), w=(64, 24)), correlated()
    source.graph.node[0].name = "first"
    with no_warning():
        result = quantize(source, exclude=["first"], in_8_bits=["y"])
    assert result.graph.node[0] == source.graph.node[0] and op_types(result)[-1] == "MatMulNBits"
    assert error(source, result, x=x) < TOLERANCE[8] < error(source, quantize(source, exclude=["h"]), x=x)
    with warns("no node named 'frist'"):
        quantize(source, exclude=["frist"])


def test_a_weight_stays_for_its_other_readers(quantize):
    source = probing.model(TWO_LAYERS.replace("24", "64").replace("v)", "w)"), w=(64, 64))
    assert_close(source, quantize(source, exclude=["h"]), TOLERANCE[4])


def test_what_stays_float(quantize):
    with warns("Nothing was quantized"):
        narrow = probing.model(LAYER.replace("64", "4"), w=(4, 24))
        assert quantize(narrow) == narrow
    with warns("'w' stays float"):
        result = quantize(probing.model(TWO_LAYERS, v=(64, 64), w=np.full((64, 24), np.inf, np.float32)))
    assert op_types(result) == ["MatMulNBits", "MatMul"]


def test_weights_on_disk(quantize, tmp_path):
    source, data = probing.model(TWO_LAYERS, v=(64, 64), w=(64, 24)), [{"x": correlated()}]
    inline = quantize(source, data)
    onnx.save(source, tmp_path / "in.onnx", save_as_external_data=True, location="in.data")
    assert quantize_blocks(tmp_path / "in.onnx", tmp_path / "far.onnx", data, external_data=True) == 2
    assert stored_bytes(onnx.load(tmp_path / "far.onnx", load_external_data=False)) <= stored_bytes(inline) - 2048
    assert error(inline, tmp_path / "far.onnx", x=correlated()) == 0
    with refuses("would overwrite"):
        quantize_blocks(tmp_path / "in.onnx", tmp_path / "in.data")


def test_a_cache_saves_the_work_and_changes_nothing(quantize, tmp_path, monkeypatch):
    source, data = probing.model(TWO_LAYERS, v=(64, 64), w=(64, 24)), [{"x": correlated()}]
    other = probing.model(TWO_LAYERS, v=normal(64, 64, seed=4), w=(64, 24))
    calls = [(source, data), (source, [{"x": normal(99, 64)}]), (source, None), (other, data)]
    for call in calls:
        assert quantize(*call, cache=tmp_path / "cache") == quantize(*call)
    wanted = quantize(source, data, exclude=["h"])
    monkeypatch.delattr(hessians, "ActivationSession")
    assert quantize(source, data, in_8_bits=["h"], cache=tmp_path / "cache") != wanted
    monkeypatch.delattr(quantization, "rounded")
    assert quantize(source, data, exclude=["h"], cache=tmp_path / "cache") == wanted


@pytest.mark.parametrize(
    "options", [{"bits": 3}, {"block_size": 48}, {"block_size": 512}, {"accuracy_level": 5}, {"exclude": "y"}]
)
def test_bad_options_are_named(quantize, tmp_path, options):
    with refuses(next(iter(options))):
        quantize(probing.model(LAYER, w=(64, 24)), **options)
    assert not list(tmp_path.iterdir())


def wide_layer(channels):
    text = LAYER.replace("64", str(channels))
    return probing.model(text, w=(channels, 24)), normal(64, 8) @ normal(8, channels, seed=1)


def test_memory_does_not_grow_with_the_square_of_the_input_channels(quantize, monkeypatch):
    monkeypatch.setattr(hessians, "_LEAST_BUDGET", 2**23)
    source, x = wide_layer(4000)
    tracemalloc.start()
    try:
        quantize(source, [{"x": x}])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * 4000**2  # Half of what the whole of XᵀX takes.


@pytest.mark.parametrize("block_size", [16, 256])
def test_a_wide_layer_is_rounded_in_sections(quantize, monkeypatch, block_size):
    source, x = wide_layer(1100)
    x[:, 512:1024] = 0  # A whole section without statistics.
    nearest = quantize(source, block_size=block_size, accuracy_level=0)
    monkeypatch.setattr(hessians, "_LEAST_BUDGET", 2**23)
    assert quantize(source, block_size=block_size, accuracy_level=0) == nearest
    fitted = quantize(source, [{"x": x}], block_size=block_size, accuracy_level=0)
    assert error(source, fitted, x=x) < 0.6 * error(source, nearest, x=x)


DAMAGES = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "empty": lambda path: path.write_bytes(b""),
    "overwritten inside": lambda path: path.write_bytes((old := path.read_bytes())[:140] + b"?" * 8 + old[148:]),
    "another file": lambda path: path.write_bytes(max(set(path.parent.iterdir()) - {path}).read_bytes()),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("files", ["*", "[iw]*", "[cw]*"])
def test_a_damaged_cache_is_built_again(quantize, tmp_path, damage, files):
    source, data = probing.model(TWO_LAYERS, v=(64, 64), w=(64, 24)), [{"x": correlated()}]
    wanted = quantize(source, data, cache=tmp_path / "cache")
    for path in sorted(tmp_path.glob(f"cache/*/{files}")):
        damage(path)
    with no_warning():
        assert quantize(source, data, cache=tmp_path / "cache") == wanted


# Without one, 8 bits gain less, and the repair may have to go further.
HAS_8_BIT_KERNEL = not formats.Format.of(8, 32, is_table=False).in_halves


def bits_by_layer(model):
    """On releases without an 8-bit kernel, a layer of 8 bits has twice the input channels."""
    layers = [node for node in model.graph.node if node.op_type in ("MatMul", "MatMulNBits")]
    return [walk.attribute(node, "bits", 32) * walk.attribute(node, "K", 64) // 64 for node in layers]


def in_own_units():
    """The inputs differ by five orders of magnitude, and the first layer's weight makes up for that."""
    units = np.float32(10 ** np.linspace(-1, 4, 64)[np.random.default_rng(0).permutation(64)])
    source = probing.model(TWO_LAYERS, v=normal(64, 64) / 8 / units[:, None], w=normal(64, 24, seed=1) / 8)
    return source, [{"x": normal(64, 64, seed=seed) * units} for seed in range(2, 11)]


@pytest.mark.parametrize("bits", formats.BITS)
def test_a_ruined_result_is_repaired_by_equalization(quantize, bits):
    source, feeds = in_own_units()
    with no_warning(), without_repair():
        assert error(source, quantize(source, feeds[1:], bits=bits), **feeds[0]) > 0.4
    with warns("was ruined .* is repaired .* outlier channels equalized") as told:
        result = quantize(source, feeds[1:], bits=bits)
    assert error(source, result, **feeds[0]) < 0.25 and len(told) == 1
    assert bits_by_layer(result)[1] == bits or not HAS_8_BIT_KERNEL


def test_a_repair_keeps_the_callers_choices(quantize):
    source, feeds = in_own_units()
    with warns("equalized"):
        assert bits_by_layer(quantize(source, feeds, exclude=["y"], in_8_bits=["h"])) == [8, 32]


@pytest.mark.parametrize("weight", ["u", "t"], ids=["plain", "transposed"])
@pytest.mark.parametrize(("offset", "bits", "words"), [(10, 8, "in 8 bits"), (300, 32, "left in float")])
def test_only_the_sensitive_layer_gets_more_bits(quantize, weight, offset, bits, words):
    """The two halves of the middle layer's result share a large part, which cancels."""
    text = f"""g (float[N, 64] x) => (float[N, 24] y) {{ t = Transpose(turned)  a = MatMul(x, v)
        b = MatMul(a, {weight})  p, q = Split<axis = 1>(b, halves)  c = Sub(p, q)  y = MatMul(c, w) }}"""
    u = (normal(64, 128, seed=1) + offset * np.tile(normal(64, 64, seed=2), 2)) / 8
    stored = {"v": normal(64, 64) / 8, "u": u, "turned": u.T.copy(), "w": normal(64, 24, seed=3) / 64}
    source = probing.model(text, halves=np.array([64, 64], np.int64), **stored)
    feeds = [{"x": normal(64, 64, seed=seed)} for seed in range(4, 13)]
    with warns(f"1 of 3 weights {words} \\('b'\\)"):
        result = quantize(source, feeds[1:])
    assert bits_by_layer(result) == [4, bits, 4] and error(source, result, **feeds[0]) < 0.25


@pytest.mark.parametrize(("rows", "is_repaired"), [(1024, False), (1000, True)], ids=["tokens", "classes"])
def test_a_language_model_may_lose_more_at_4_bits(quantize, rows, is_repaired):
    """The total variation is about 0.14. The outputs are scores for the tokens only if the table has 1,024 rows."""
    text = "g (int64[N] ids) => (float[N, 1024] logits) { h = Gather(table, ids)  logits = MatMul(h, w) }"
    source = probing.model(text, table=normal(rows, 64), w=normal(64, 1024, seed=1) * 0.8)
    with warns("repaired") if is_repaired else no_warning():
        result = quantize(source, [{"ids": np.arange(start, 1000, 8, dtype=np.int64)} for start in range(8)])
    assert (bits_by_layer(result) != [4]) == is_repaired


def test_a_sound_result_is_not_changed_by_the_check(quantize):
    source, feeds = probing.model(TWO_LAYERS, v=normal(64, 64) / 8, w=normal(64, 24) / 8), [{"x": normal(99, 64)}]
    with without_repair():
        unchecked = quantize(source, feeds)
    assert quantize(source, feeds) == unchecked


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_ruined_layer_is_repaired_in_a_branch_that_one_sample_takes(quantize, kind):
    """Both branches have a tensor `h`."""
    text = f"""g ({kind}[N, 64] x, bool c) => ({kind}[N, 64] y) {{ y = If(c) <
        then_branch = a () => ({kind}[N, 64] p) {{
            h = Gemm<transB = 1>(x, u)  l, r = Split<axis = 1>(h)  p = Sub(l, r) }},
        else_branch = b () => ({kind}[N, 64] q) {{ h = MatMul(x, w)  q = Neg(h) }}> }}"""
    dtype, u = np.float32 if kind == "float" else np.float16, normal(128, 64, seed=1)
    u += 10 * np.tile(normal(64, 64, seed=2), (2, 1))
    source = probing.model(text, u=(u / 8).astype(dtype), w=(normal(64, 64) / 8).astype(dtype))
    feeds = [{"x": normal(64, 64, seed=seed).astype(dtype), "c": np.array(seed == 9)} for seed in range(3, 20)]
    with warns("1 of 2 weights in 8 bits" if HAS_8_BIT_KERNEL else "is repaired"):
        result = quantize(source, feeds)
    assert error(source, result, x=feeds[0]["x"], c=np.array(True)) < 0.25
