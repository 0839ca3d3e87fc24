"""Which recipes each profile tries, how they are named, and the calls that they become. Nothing is quantized here."""

from dataclasses import replace
from operator import attrgetter
from types import SimpleNamespace
from unittest import mock

import pytest
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
from support import dense, needs_quantizer

from ortquant_fixes.fixes import probing
from ortquant_fixes.search import profiles, script
from ortquant_fixes.search.profiles import DYNAMIC, PROFILES, WEIGHTS
from ortquant_fixes.search.recipes import COMPENSATE, CORRECT_BIAS, DENSE, EQUALIZE, STORE, Precision, Recipe
from ortquant_fixes.search.search import float_reasons

pytestmark = needs_quantizer
BOTH = (EQUALIZE, CORRECT_BIAS)
BLOCKS, BITS_16, WEIGHTS_8, FLOAT = Precision


@pytest.mark.parametrize(
    ("recipe", "title"),
    [
        (Recipe(), "static; every operator; MinMax"),
        (Recipe(op_types=("Conv", "Add"), inputs_only=True), "static; inputs of Conv, Add; MinMax"),
        (
            Recipe(activation_type="QInt16", for_qnn=True),
            "static; every operator; MinMax; 16-bit activations; per channel",
        ),
        (
            Recipe(for_qnn=True, per_channel=False, passes=BOTH),
            "static; every operator; MinMax; equalized; biases corrected",
        ),
        (Recipe(bits=4, passes=(STORE,)), "weights in 4-bit blocks of 32; other weights in int8"),
        (replace(WEIGHTS, passes=(STORE,)), "int8 weights, float arithmetic"),
        (Recipe(layers_only=True), "static; layers with weights; MinMax"),
        (
            Recipe(dynamic=True).raising([("a", BLOCKS)]).raising([("b", FLOAT), ("c", FLOAT)]),
            "dynamic; every operator; 1 node in 8-bit blocks; 2 nodes kept float",
        ),
    ],
)
def test_a_recipes_title(recipe, title):
    assert recipe.title == title


def test_the_share_of_convolutions_counts_multiplications():
    text = """g (float[1, 2, 3, N] x, float[1, 5, 4] t) => (float[1, 2, 3, N] c, float[1, 5, 4] m) {
        c = Conv(x, k)  m = MatMul(t, w)  u = MatMul(t, t)  r = Add(t, w) }"""
    share = profiles._share_of_convolutions(probing.model(text, k=(2, 2, 1, 1), w=(4, 4)))
    assert share == 4 * 3 * 32 / (4 * 3 * 32 + 16 * 5 + 1)
    assert profiles._share_of_convolutions(probing.model("g (float x) => (float y) { y = Neg(x) }")) == 0


def kinds(recipes):
    def kind(r):
        return "static" if r.is_static else "dynamic" if r.dynamic else f"blocks{r.bits}" if r.bits else "weights"

    return " ".join(dict.fromkeys(map(kind, recipes)))


@pytest.mark.parametrize(
    ("share", "objective", "expected"),
    [
        (0.51, "speed", "static dynamic weights"),
        (0.51, "size", "static dynamic weights blocks4 blocks8"),
        (0.5, "speed", "dynamic static weights blocks8 blocks4"),
        (0.5, "size", "blocks4 weights dynamic static blocks8"),
    ],
)
def test_the_order_of_recipes_on_a_cpu(share, objective, expected, monkeypatch):
    monkeypatch.setattr(profiles, "_share_of_convolutions", lambda _model: share)
    recipes = PROFILES["cpu"].recipes(dense(), objective, {})
    assert kinds(recipes) == expected and all(recipe.rest_in_int8 != recipe.is_default_call for recipe in recipes)


def test_a_model_without_a_layer_that_has_a_dynamic_form_gets_no_dynamic_recipe():
    model = probing.model("g (float[1, 2, 4] x) => (float[1, 2, 4] y) { y = Conv(x, w) }", w=(2, 2, 1))
    assert kinds(PROFILES["cpu"].recipes(model, "speed", {})) == "static weights"
    assert kinds(PROFILES["cpu"].recipes(model, "speed", {"dynamic": True})) == "dynamic"


@pytest.mark.parametrize(("objective", "is_timed"), [("size", False), ("speed", False), ("speed", True)])
def test_arm_has_full_range_weights_and_blocks_only_where_they_can_win(objective, is_timed, monkeypatch):
    monkeypatch.setattr(profiles.hardware, "ARM", SimpleNamespace(is_timed=is_timed))
    recipes = PROFILES["arm"].recipes(dense(), objective, {})
    assert {recipe.reduce_range for recipe in recipes} == {False}
    assert ("blocks" in kinds(recipes)) == (objective == "size" or is_timed)


def test_the_recipes_for_accelerators():
    first, *others = PROFILES["tensorrt"].recipes(dense(), "speed", {})
    assert dict(first.extra_options) == {
        **dict.fromkeys(("ActivationSymmetric", "WeightSymmetric", "AddQDQPairToWeight", "DedicatedQDQPair"), True),
        "QuantizeBias": False,
    }
    plain = Recipe(op_types=(*DENSE, "ConvTranspose"), inputs_only=True, activation_type="QInt8", reduce_range=False)
    assert replace(first, extra_options=()) == plain
    assert others == [replace(first, method=method, passes=BOTH) for method in ("Percentile", "MinMax")]
    recipes = PROFILES["qnn"].recipes(dense(), "speed", {})
    assert {(r.for_qnn, r.reduce_range) for r in recipes} == {(True, False)}
    assert [(r.method, r.activation_type, r.weight_type, r.per_channel, r.passes) for r in recipes] == [
        ("MinMax", "QUInt8", "QUInt8", False, ()),
        ("Percentile", "QUInt8", "QUInt8", False, BOTH),
        ("MinMax", "QUInt16", "QUInt8", False, BOTH),
        ("MinMax", "QUInt16", "QInt8", True, BOTH),
    ]


@pytest.mark.parametrize(
    ("pinned", "expected"),
    [
        ({"exclude": ("a",), "external_data": True}, "dynamic static weights blocks8 blocks4"),
        ({"per_channel": False}, "dynamic static"),
        ({"dynamic": True}, "dynamic"),
        ({"dynamic": False}, "static"),
        ({"method": "Entropy"}, "static"),
        ({"weight_type": "QInt16"}, "static"),
        ({"bits": 4}, "blocks4"),
        ({"block_size": 64}, "blocks4 blocks8"),
    ],
)
def test_an_option_of_the_users_holds_for_every_recipe(pinned, expected):
    recipes = PROFILES["cpu"].recipes(dense(), "speed", pinned)
    assert kinds(recipes) == expected
    assert all(getattr(recipe, key) == value for recipe in recipes for key, value in pinned.items())


@pytest.mark.parametrize(
    ("recipe", "steps"),
    [
        (replace(DYNAMIC, rest_in_int8=True), [WEIGHTS_8, FLOAT]),
        (Recipe(bits=4), [BLOCKS]),
        (Recipe(bits=8, rest_in_int8=True), [FLOAT]),
        (Recipe(), [FLOAT]),
        (Recipe(for_qnn=True), [BITS_16, FLOAT]),
        (Recipe(for_qnn=True, activation_type="QInt16"), [FLOAT]),
    ],
)
def test_the_ladder(recipe, steps):
    assert PROFILES["cpu"].ladder(recipe) == steps


def calls(recipe, model=None):
    """Make each call on a mock, and run its printed form on another. Return the first by the function's name."""
    made, printed = mock.MagicMock(), mock.MagicMock()
    names = {
        name: getattr(printed, name) for name in ("quantize_static", "quantize_dynamic", "steps", "ortquant_fixes")
    }
    printed.steps.FeedReader = tuple
    types = {kind.__name__: kind for kind in (CalibrationMethod, QuantFormat, QuantType)}
    with mock.patch.object(script.steps, "FeedReader", tuple):
        for call in script.quantizing_calls(recipe, model or dense()):
            assert call.spelling.rpartition(".")[2] == call.function.__name__
            replace(call, function=attrgetter(call.spelling)(made)).run("in", "out", [1])
            exec(call.code("'in'", "'out'"), names | types | {"feeds": [1]})
    assert made.mock_calls == printed.mock_calls
    return made


COMMON = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8, "use_external_data_format": False}


def test_a_static_recipe_as_calls():
    recipe = Recipe(op_types=("Gemm",), inputs_only=True, method="Entropy", exclude=("a",), passes=BOTH)
    found = calls(replace(recipe, extra_options=(("A", True),)).raising([("b", FLOAT), ("t", BITS_16)]))
    rounding = {"per_channel": True, "reduce_range": True, "weight_type": "QInt8"}
    found.ortquant_fixes.correct_bias.assert_called_once_with(
        "in", "out", [1], **rounding, op_types=["Gemm"], exclude=["a", "b"]
    )
    found.quantize_static.assert_called_once_with(
        *("in", "out", (1,)),
        **COMMON,
        op_types_to_quantize=["Gemm"],
        nodes_to_exclude=["a", "b"],
        activation_type=QuantType.QUInt8,
        calibrate_method=CalibrationMethod.Entropy,
        quant_format=QuantFormat.QDQ,
        extra_options={
            "A": True,
            "CalibNumBins": 2048,
            "OpTypesToExcludeOutputQuantization": ["Gemm"],
            "TensorQuantOverrides": {"t": [{"quant_type": QuantType.QUInt16}]},
        },
    )
    assert not calls(Recipe(passes=BOTH, weight_type="QInt16")).ortquant_fixes.correct_bias.called


def test_a_recipe_for_qnn_as_calls():
    recipe = Recipe(for_qnn=True, reduce_range=False, method="Entropy", exclude=("a",)).raising([("t", BITS_16)])
    found = calls(recipe)
    found.steps.quantize_for_qnn.assert_called_once_with(
        *("in", "out", (1,)),
        changes={"nodes_to_exclude": ["a"], "extra_options": {"CalibNumBins": 2048}},
        calibrate_method=CalibrationMethod.Entropy,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        per_channel=True,
        init_overrides={"t": [{"quant_type": QuantType.QUInt16}]},
    )


def test_blocks_as_calls():
    recipe = Recipe(bits=4, block_size=64, passes=(COMPENSATE,), exclude=("second",), rest_in_int8=True)
    found = calls(recipe.raising([("first", BLOCKS)]))
    shared = {"exclude": ["second"], "external_data": False}
    found.ortquant_fixes.quantize_blocks.assert_called_once_with(
        "in", "out", [1], bits=4, block_size=64, in_8_bits=["first"], **shared
    )
    found.steps.store_in_int8.assert_called_once_with("in", "out", **shared)


def test_the_program_chains_its_steps_through_files_that_it_removes():
    recipe = replace(DYNAMIC, passes=(EQUALIZE,))
    assert script.script([*script.float_calls(recipe, True), script.Call("", print, "last")], "a", "b").endswith(
        """
feeds = list(iter(reader.get_next, None))
with tempfile.TemporaryDirectory() as folder, steps.without_repair():
    shape_inference.quant_pre_process('a', folder + '/preprocessed.onnx')
    ortquant_fixes.equalize(folder + '/preprocessed.onnx', folder + '/equalized.onnx', feeds)
    last(folder + '/equalized.onnx', 'b')"""
    )


def test_each_float_layer_has_one_reason():
    model = probing.model(
        """g (float[4, 4] x, bool c) => (float[4, 4] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  d = Gemm(b, w)  e = MatMul(x, x)  f = MatMul(d, w)  h = MatMul(x, w)
        y = If(c) <then_branch = t () => (float[4, 4] u) { u = MatMul(x, w) },
        else_branch = s () => (float[4, 4] v) { v = MatMul(x, w) }> }""",
        w=(4, 4),
    )
    model.graph.node[0].name, model.graph.node[1].name = "raised_MatMul", "listed"
    recipe = replace(DYNAMIC, exclude=("listed",)).raising([("raised", FLOAT)])
    expected = {
        "kept float to meet the target": 1,
        "excluded by name": 1,
        "the recipe leaves out Gemm": 1,
        "no constant weight": 1,
        "left float by the quantizer; see any notes": 2,
        "inside a subgraph": 2,
    }
    assert float_reasons(model.graph, recipe) == expected
    assert float_reasons(model.graph, Recipe())["left float by the quantizer; see any notes"] == 6
