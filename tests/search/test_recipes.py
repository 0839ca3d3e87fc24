"""Which recipes each profile tries, how they are named, and the calls that they become. Nothing is quantized here."""

from dataclasses import replace
from operator import attrgetter
from types import SimpleNamespace
from unittest import mock

import pytest
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
from support import dense, needs_quantizer, refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.search import profiles, program
from ortquant_fixes.search.float_reasons import float_reasons
from ortquant_fixes.search.profiles import DYNAMIC, PROFILES
from ortquant_fixes.search.recipes import CORRECT_BIAS, DENSE, EQUALIZE, Precision, Recipe

pytestmark = needs_quantizer
BOTH = (EQUALIZE, CORRECT_BIAS)
BLOCKS, BITS_16, FLOAT = Precision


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
        (Recipe(block_bits=4, embeddings=True), "weights in 4-bit blocks; 8-bit embeddings"),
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


@pytest.mark.parametrize("op_type", ["Gemm", "LSTM", "Attention"])
def test_the_other_weighted_layers_count_too_and_need_a_step_before_blocks(op_type):
    model = probing.model(f"g (float x) => (float y) {{ c = Conv(x, w)  y = {op_type}(x, w) }}", w=(2, 2))
    assert profiles._share_of_convolutions(model) == 0.5
    steps = program.quantizing_calls(Recipe(block_bits=8), model)
    # The first step leaves the MatMul weights float, and its warning of that would be false of the result.
    assert [(step.name, step.is_quiet) for step in steps] == [("lowered", True), ("blocks of 8", False)]


def kinds(recipes):
    return " ".join(
        dict.fromkeys(
            "dynamic" if r.dynamic else f"blocks{r.block_bits}" if r.block_bits else "static" for r in recipes
        )
    )


@pytest.mark.parametrize(
    ("share", "objective", "expected"),
    [
        (0.51, "speed", "static dynamic"),
        (0.51, "size", "static dynamic blocks8 blocks4"),
        (0.5, "speed", "dynamic static blocks8 blocks4"),
        (0.1, "size", "dynamic static blocks8 blocks4"),
    ],
)
def test_the_order_of_recipes_on_a_cpu(share, objective, expected, monkeypatch):
    monkeypatch.setattr(profiles, "_share_of_convolutions", lambda model: model.share)
    recipes = PROFILES["cpu"].recipes(SimpleNamespace(share=share), objective, {})
    assert kinds(recipes) == expected and replace(DYNAMIC, passes=(EQUALIZE,)) in recipes
    assert Recipe(passes=BOTH) in recipes and Recipe(method="Percentile", passes=BOTH) in recipes
    assert (Recipe(activation_type="QUInt16", passes=BOTH) in recipes) == (objective == "size")
    assert (Recipe(op_types=DENSE, inputs_only=True, passes=(EQUALIZE,)) in recipes) == (share <= 0.1)
    assert (Recipe(method="Percentile") in recipes) == (share > 0.1) and len(recipes) == 5 + 3 * (
        "blocks" in expected
    ) + (objective == "size")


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
    with refuses("^The profile qnn cannot use dynamic quantization"):
        PROFILES["qnn"].recipes(dense(), "speed", {"dynamic": True})


def test_which_options_of_the_user_rule_out_a_recipe():
    def recipes(**pinned):
        return PROFILES["cpu"].recipes(dense(), "speed", pinned)

    assert "blocks" in kinds(recipes(exclude=("a",), external_data=True)) and kinds(recipes(dynamic=False)) == "static"
    assert any(recipe.inputs_only for recipe in recipes(quant_format="QDQ"))
    assert not any(recipe.inputs_only for recipe in recipes(quant_format="QOperator"))


@pytest.mark.parametrize(
    ("recipe", "objective", "steps"),
    [
        (DYNAMIC, "speed", [BLOCKS]),
        (Recipe(block_bits=4), "size", [BLOCKS]),
        (Recipe(block_bits=8), "size", []),
        (Recipe(), "speed", []),
        (Recipe(), "size", [BITS_16]),
        (Recipe(quant_format="QOperator"), "size", []),
        (Recipe(activation_type="QInt16"), "size", []),
    ],
)
def test_the_steps_below_float(recipe, objective, steps):
    assert PROFILES["cpu"].ladder(recipe, objective, True) == [*steps, FLOAT]
    assert BLOCKS not in PROFILES["cpu"].ladder(recipe, objective, False)


def calls(recipe, model=None):
    """Make each call on a mock, and run its printed form on another. Return the first by the function's name."""
    made, printed = mock.MagicMock(), mock.MagicMock()
    names = {
        name: getattr(printed, name) for name in ("quantize_static", "quantize_dynamic", "steps", "ortquant_fixes")
    }
    types = {kind.__name__: kind for kind in (CalibrationMethod, QuantFormat, QuantType)}
    with mock.patch.object(program, "_Reader", tuple):
        for call in program.quantizing_calls(recipe, model or dense()):
            assert call.spelling.rpartition(".")[2] == call.function.__name__
            replace(call, function=attrgetter(call.spelling)(made)).run("in", "out", [1])
            exec(call.code("in", "out"), names | types | {"Reader": tuple, "feeds": [1]})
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
    found = calls(Recipe(block_bits=4, exclude=("second",), external_data=True).raising([("first", BLOCKS)]))
    options = COMMON | {"use_external_data_format": True, "nodes_to_exclude": ["second"]}
    found.quantize_dynamic.assert_called_once_with("in", "out", **options, op_types_to_quantize=["LSTM", "Attention"])
    blocks = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
    blocks["use_external_data_format"] = True
    assert found.steps.quantize_in_blocks.call_args_list == [
        mock.call("in", "out", bits=4, **blocks, nodes_to_exclude=["second", "first_MatMul"]),
        mock.call("in", "out", bits=8, **blocks, nodes_to_exclude=["second"]),
    ]


def test_only_excluded_lookups_are_named_to_the_embedding_step():
    model = dense()
    model.graph.node[1].op_type = "Gather"
    found = calls(replace(DYNAMIC, embeddings=True, exclude=("first", "squash")), model)
    found.ortquant_fixes.quantize_embeddings.assert_called_once_with(
        "in", "out", exclude=["squash"], external_data=False
    )


def test_the_program_chains_its_steps_through_files():
    recipe = replace(DYNAMIC, passes=(EQUALIZE,))
    first, last = program.Call("the first", print, "first"), program.Call("last", print, "steps.last")
    assert program.script([first, *program.float_calls(recipe, True), last], "a", "b").split("\n") == [
        "import ortquant_fixes.apply",
        "from onnxruntime.quantization import *",
        "from ortquant_fixes.search import steps",
        "",
        "feeds = list(iter(reader.get_next, None))",
        "first('a', 'b.the-first.onnx')",
        "shape_inference.quant_pre_process('b.the-first.onnx', 'b.preprocessed.onnx')",
        "ortquant_fixes.equalize('b.preprocessed.onnx', 'b.equalized.onnx', feeds)",
        "steps.last('b.equalized.onnx', 'b')",
    ]
    alone = program.script(program.quantizing_calls(Recipe(), dense()), "a", "b")
    assert "    'a', 'b', reader,\n" in alone and "feeds" not in alone


@pytest.mark.parametrize(
    ("missing", "reason"),
    [
        ("onnx_ir", "they need the package onnx_ir."),
        ("ml_dtypes", "they need the package ml"),
        ("x", "they need a later"),
    ],
)
def test_why_blocks_cannot_be_used(missing, reason, monkeypatch):
    failing = mock.Mock(side_effect=ImportError(name=missing))
    monkeypatch.setattr(program, "importlib", SimpleNamespace(import_module=failing))
    assert program.blocks_missing().startswith(reason)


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
        "cannot be quantized soundly; see the notes": 1,
        "onnxruntime's quantizer skips it": 1,
        "inside a subgraph": 2,
    }
    for each in (recipe, replace(recipe, dynamic=False, block_bits=8, op_types=())):
        assert float_reasons(model.graph, each, ["Left in float: 'f' ''."]) == expected
    assert float_reasons(model.graph, Recipe(), [])["onnxruntime's quantizer skips it"] == 6
