"""Subclasses, patchers and registered classes see what they see without us, and keep the fixes that only wrap."""

import functools
import inspect
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType, calibrate, quant_utils, registry
from support import MODES, assert_close, dense, needs_quantizer, no_warning, op_types, upstream, warns

import ortquant_fixes
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.catalogue import CATALOGUE
from ortquant_fixes.fixes.diagnosis import shows_fault
from ortquant_fixes.patching import foreign
from ortquant_fixes.patching.fix import Kind
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer
SHAPES = seams.upstream("tools.symbolic_shape_infer").SymbolicShapeInference
ENTRY = seams.upstream("quantization.quantize")
NETWORK = """g (float[2, 24] x) => (float[2, 24] y) {
    x_1 = Gemm(x, w, b)  r = Relu(x_1)  h = Gemm(r, v, b)  t = Sigmoid(h)  y = MatMul(t, u) }"""


def network():
    model = probing.model(NETWORK, w=(24, 24), v=(24, 24), u=(24, 24), b=(24,))
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    return model


def seen(value):
    """What a function can tell of an argument, in a form that can be compared."""
    if isinstance(value, onnx.TensorProto):
        return value.name, numpy_helper.to_array(value).tobytes()
    if isinstance(value, onnx.NodeProto):
        return value.name, value.op_type, *value.input, *value.output
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return value if isinstance(value, (str, int)) and "out.onnx" not in str(value) else type(value).__name__


def spy(function, log):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        log.append([seen(value) for value in (*arguments, *keywords.values())])
        return function(*arguments, **keywords)

    return wrapper


def calls_of(place, job, patched_first=False):
    module, _, path = place.partition(":")
    owner, log = seams.upstream(f"quantization.{module}"), []
    *classes, name = path.split(".")
    owner = getattr(owner, classes[0]) if classes else owner
    if not hasattr(owner, name):
        pytest.skip("this release lacks it")
    with mock.patch.object(owner, name, spy(getattr(owner, name), log)):
        if patched_first:
            ortquant_fixes.install()
        result = job()
    return log, result.SerializeToString()


def percentile(model, **options):
    return probing.static(model, calibrate_method=CalibrationMethod.Percentile, **options)


def two_batches(model, **_options):
    with probing.saved(model) as (path, augmented):
        calibrator = quantization.create_calibrator(path, augmented_model_path=augmented)
        for _ in range(2):
            calibrator.collect_data(probing.Reader(probing.samples(model)))
    return model


WATCHED = [
    ("qdq_quantizer:QDQQuantizer.should_quantize_node", "qdq"),
    ("qdq_quantizer:QDQQuantizer.quantize_bias_tensor", "qdq"),
    ("qdq_quantizer:QDQQuantizer._dup_initializer", "qdq"),
    ("qdq_quantizer:tensor_proto_to_array", "qdq"),
    ("onnx_model:ONNXModel.add_initializer", "qdq"),
    ("onnx_model:ONNXModel.replace_input_of_all_nodes", "qdq"),
    ("onnx_model:ONNXModel.topological_sort", "qdq"),
    ("onnx_model:ONNXModel._check_init", "dynamic"),
    ("base_quantizer:BaseQuantizer.should_quantize_node", "dynamic"),
    ("base_quantizer:quantize_data", "dynamic"),
    ("onnx_quantizer:ONNXQuantizer.quantize_weight", "dynamic"),
    ("calibrate:MinMaxCalibrater.compute_data", "qdq"),
    ("calibrate:MinMaxCalibrater.merge_range", "batches"),
    ("calibrate:CalibraterBase.select_tensors_to_calibrate", "qdq"),
    ("calibrate:HistogramCollector.collect", "percentile"),
]


@pytest.mark.parametrize("patched_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(("place", "way"), WATCHED)
def test_a_patcher_gets_upstreams_calls_in_upstreams_order(place, way, patched_first):
    if way == "batches" and not hasattr(quantization.calibrate.TensorsData, "items"):
        pytest.skip("this release crashes on a second batch")
    model = network()
    if release_is("<1.20.1"):  # Upstream is wrong about a shared bias.
        model.graph.node[2].input.pop()
    quantize = {**MODES, "percentile": percentile, "batches": two_batches}[way]
    job = functools.partial(quantize, model, per_channel=True, reduce_range=True)  # So that no processor saturates.
    with upstream():
        theirs = calls_of(place, job)
    if patched_first:
        ortquant_fixes.uninstall()
    assert theirs[0] and calls_of(place, job, patched_first) == theirs


def test_upstream_alone_has_no_foreign_code():
    assert [each for code in seams.EVERYTHING for module in code.modules for each in foreign.in_module(module)] == []
    assert not any(each.differs for each in ortquant_fixes.status())


@pytest.mark.parametrize(
    "disguise",
    [functools.partial, lambda f: mock.Mock(wraps=f), functools.lru_cache(0), lambda f: spy(f, [])],
    ids=["partial", "mock", "cache", "wraps"],
)
def test_status_names_what_differs(disguise, monkeypatch):
    monkeypatch.setattr(calibrate, "smooth_distribution", disguise(calibrate.smooth_distribution))
    statuses = {each.name: each for each in ortquant_fixes.status()}
    assert not statuses["direct-minmax"].active and statuses["direct-minmax"].differs == ("smooth_distribution",)
    assert statuses["minmax-fold"].active and "only wraps" in statuses["minmax-fold"].reason
    assert statuses["graph-indexes"].active and not statuses["graph-indexes"].differs


def test_a_swapped_body_is_foreign(monkeypatch):
    monkeypatch.setattr(calibrate.rel_entr, "__code__", (lambda pk, qk: 0).__code__)
    assert [each.path for each in foreign.in_module(calibrate.__name__)] == ["rel_entr"]


def passing_on(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords)


def wrap_something_everywhere(monkeypatch):
    places = [
        (SHAPES, "_get_shape"),
        (calibrate.MinMaxCalibrater, "merge_range"),
        (quantization.onnx_model.ONNXModel, "_check_init"),
        (quant_utils, "generate_identified_filename"),
        (quant_utils, "load_model_with_shape_infer"),
        (quantization.shape_inference, "add_pre_process_metadata"),
    ]
    for owner, name in places:
        monkeypatch.setattr(owner, name, passing_on(getattr(owner, name)))


def test_the_fixes_that_can_wrap_still_cure_their_faults(monkeypatch):
    wrap_something_everywhere(monkeypatch)
    lost = [
        fix.name for fix in CATALOGUE if fix.kind is not Kind.SPEED and release_is(fix.releases) and shows_fault(fix)
    ]
    assert lost == ["preprocess-stages", "ruined-results"]  # The second only warns of someone else's result.


def statuses():
    return {each.name: each for each in ortquant_fixes.status()}


@pytest.mark.parametrize(("owner", "name"), [(quant_utils, "apply_plot"), (ENTRY, "quantize_static")])
def test_a_wrapper_that_no_job_meets_changes_nothing(owner, name, monkeypatch):
    before = statuses()
    monkeypatch.setattr(owner, name, passing_on(getattr(owner, name)))
    assert statuses() == before


def test_a_cure_that_cannot_act_says_so(monkeypatch):
    source = probing.model("g (float16[2, 4] x) => (float16[2, 8] y) { y = Concat<axis = 1>(x, x) }", 19, 9)
    monkeypatch.setattr(ENTRY.QDQQuantizer, "quantize_model", passing_on(ENTRY.QDQQuantizer.quantize_model))
    with warns("does not load in a default session") as caught:
        probing.static(source, activation_type=QuantType.QUInt8)
    assert [each.category for each in caught].count(ortquant_fixes.OrtQuantWarning) == 1
    found = statuses()
    assert found["default-session"].reason == "only wraps, as QDQQuantizer.quantize_model changed"
    assert not found["nothing-quantized"].active


IN_A_BRANCH = """g (float[2, 4] x, bool c) => (float[2, 4] y) { y = If(c) <
    then_branch = a () => (float[2, 4] u) { u = MatMul(x, w) },
    else_branch = b () => (float[2, 4] v) { v = Neg(x) }> }"""


@pytest.mark.parametrize("source", [dense(), probing.model(IN_A_BRANCH, w=(4, 4))], ids=["plain", "branch"])
def test_an_error_in_a_rule_of_the_callers_own_reaches_the_caller(source, monkeypatch):
    monkeypatch.setattr(SHAPES, "_infer_MatMul", lambda self, node: self.known_vi_["misspelt"])
    with pytest.raises(KeyError, match=r"^'misspelt'$"):
        probing.preprocessed(source)


def test_a_wrapper_of_upstreams_rule_keeps_the_cure_for_that_rule(monkeypatch):
    text = "g (float[6] x, int64[N] s) => (float[A, B] y) { t = Expand(x, s)  y = Transpose(t) }"
    expected = probing.inferred(probing.model(text))
    monkeypatch.setattr(SHAPES, "_infer_Transpose", passing_on(SHAPES._infer_Transpose))
    assert probing.inferred(probing.model(text)) == expected


def test_wrapping_gives_the_same_bytes(monkeypatch):
    def results():
        return [
            probing.preprocessed(dense(24)),
            *(quantize(dense(24), per_channel=True) for quantize in MODES.values()),
        ]

    expected = results()
    wrap_something_everywhere(monkeypatch)
    for before, after in zip(expected, results(), strict=True):
        for model in (before, after):  # Release 1.18 orders them by memory address.
            model.graph.value_info.sort(key=lambda value: value.name)
        assert after == before


def test_a_patcher_that_came_first_costs_no_fix_and_may_have_options(monkeypatch):
    ortquant_fixes.uninstall()
    construct = calibrate.CalibraterBase.__init__
    monkeypatch.setattr(calibrate.CalibraterBase, "__init__", lambda me, path, **more: construct(me, path, **more))
    with no_warning():
        ortquant_fixes.install()
        probing.static(dense(), extra_options={"TheirOption": 1})
    off = [each for each in ortquant_fixes.status() if not each.active and release_is(each.releases)]
    assert off and all(each.kind == "speed" for each in off)


def test_a_wrapper_of_an_entry_point_gets_the_callers_arguments_and_the_fixes():
    ortquant_fixes.uninstall()
    log, module = [], quantization.shape_inference
    with mock.patch.object(module, "quant_pre_process", spy(module.quant_pre_process, log)):
        ortquant_fixes.install()
        onnx.save(probing.model("g (float[2] x) => (float[2] y) { y = Neg(h)  h = Tanh(x) }"), "in.onnx")
        module.quant_pre_process("in.onnx", "result.onnx", True)
    assert log == [["in.onnx", "result.onnx", True]] and op_types(onnx.load("result.onnx")) == ["Tanh", "Neg"]


def test_a_wrapper_may_edit_the_augmented_file(monkeypatch):
    expected, augment = probing.static(dense(24)), calibrate.MinMaxCalibrater.augment_graph

    def without_the_output(calibrator):
        augment(calibrator)
        model = onnx.load(calibrator.augmented_model_path, load_external_data=False)
        assert Path(calibrator.augmented_model_path).name == "augmented_model.onnx"
        assert all(tensor.raw_data for tensor in model.graph.initializer)
        del model.graph.output[0]
        calibrator.model_original_outputs, calibrator.num_model_outputs = set(), 0
        onnx.save(model, calibrator.augmented_model_path)

    monkeypatch.setattr(calibrate.MinMaxCalibrater, "augment_graph", without_the_output)
    assert probing.static(dense(24)) == expected


def dynamic_quantizer(kind, model):
    mode, unsigned = quant_utils.QuantizationMode.IntegerOps, QuantType.QUInt8
    return kind(model, False, False, mode, False, unsigned, unsigned, None, [], [], ["MatMul"], {})


def test_a_subclass_or_an_instance_may_skip_a_node_by_name():
    base = quantization.onnx_quantizer.ONNXQuantizer

    class Mine(base):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.skipped = "second"

        def should_quantize_node(self, node):
            return node.name != self.skipped and super().should_quantize_node(node)

    plain = dynamic_quantizer(base, dense())
    plain.should_quantize_node = lambda node: node.name == "second"
    for quantizer in (dynamic_quantizer(Mine, dense()), plain):
        assert op_types(quantizer.quantize_model()).count("MatMulInteger") == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_clashing_name_is_cured_under_a_subclass(mode, monkeypatch):
    name = "QDQQuantizer" if mode == "qdq" else "ONNXQuantizer"
    nodes = []

    class Mine(getattr(ENTRY, name)):
        def should_quantize_node(self, node):
            nodes.append(node.name)
            return super().should_quantize_node(node)

    monkeypatch.setattr(ENTRY, name, Mine)
    source = probing.model(
        "g (float[2, 4] x) => (float[2, 4] y) { x_scale = MatMul(x, w)  y = Tanh(x_scale) }", w=(4, 4)
    )
    source.graph.node[0].name = "dense"
    assert_close(source, MODES[mode](source))
    assert "dense" in nodes


def test_a_registered_class_gets_its_node_with_real_weights(monkeypatch):
    weights = []

    class Mine(registry.QLinearOpsRegistry["Conv"].__base__):
        def quantize(self):
            weights.append(numpy_helper.to_array(self.quantizer.model.get_initializer(self.node.input[1])))
            super().quantize()

    monkeypatch.setitem(registry.QLinearOpsRegistry, "Conv", Mine)
    # Upstream's own class cannot take this bias.
    source = probing.model(
        "g (float[1, 8, 6, 6] x, float[8] b) => (float[1, 8, 4, 4] y) { y = Conv(x, w, b) }", w=(8, 8, 3, 3)
    )
    with no_warning():
        probing.operators(source)
    assert [each.shape for each in weights] == [(8, 8, 3, 3)]


def test_a_rule_of_the_callers_own_runs_on_each_node_and_stands():
    text = "g (float[N, 4] x) => (float[N, 4] y) { a = Tanh(x)  b = Tanh(a)  y = Tanh(b) }"
    inference, met = SHAPES(2**31 - 1, False, False, 0), []

    def rule(node):
        met.append(node.output[0])
        inference.known_vi_[node.output[0]].CopyFrom(onnx.helper.make_tensor_value_info(node.output[0], 1, ["N", 4]))

    inference.dispatcher_["Tanh"] = rule
    inference._preprocess(probing.model(text))
    assert inference._infer_impl() and met == ["a", "b", "y"]


def test_scales_may_be_supplied_after_the_constructor():
    types = QuantType.QInt8, QuantType.QInt8
    with probing.saved(dense()) as (path, augmented):
        calibrator = quantization.create_calibrator(path, augmented_model_path=augmented)
        calibrator.collect_data(probing.Reader(probing.samples(dense())))
    calibrated, late = (
        quantization.QDQQuantizer(dense(), False, False, *types, ranges, [], [], ["MatMul"], {})
        for ranges in (calibrator.compute_data(), None)
    )
    late.quantization_params = calibrated.quantization_params
    assert late.quantize_model() == calibrated.quantize_model()


@pytest.mark.parametrize("change", [ortquant_fixes.uninstall, lambda: ortquant_fixes.install(only=["verification"])])
def test_a_job_keeps_the_selection_that_it_started_with(change):
    def feeds():
        yield from probing.samples(dense(24))
        thread = threading.Thread(target=change)
        thread.start()
        thread.join()

    expected = probing.static(dense(24))
    assert probing.static(dense(24), feeds()) == expected
    assert not hasattr(quantization.quantize_static, "__wrapped__")


def test_a_reader_may_use_the_tools_itself():
    inner = []

    def feeds():
        inner.append(dynamic_quantizer(quantization.onnx_quantizer.ONNXQuantizer, dense(24)).quantize_model())
        yield from probing.samples(dense(24))

    probing.static(dense(24), feeds())
    assert not any(tensor.external_data for tensor in inner[0].graph.initializer)


def test_inspect_finds_upstreams_source():
    assert "def quantize_model" in inspect.getsource(quantization.QDQQuantizer.quantize_model)
