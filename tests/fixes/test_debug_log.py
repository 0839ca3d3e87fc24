"""A call tells which fixes changed the model, and an unexpected error in which fix it arose."""

import logging

import pytest
from support import dense, every_mode, needs_quantizer

from ortquant_fixes.accuracy.check import without_repair
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.catalogue import CATALOGUE
from ortquant_fixes.fixes.diagnosis import shows_fault
from ortquant_fixes.fixes.quantizer import biases, int32_biases
from ortquant_fixes.fixes.shapes import declarations
from ortquant_fixes.patching.fix import Kind
from ortquant_fixes.runtime.release import release_is

SHARED_BIAS = "g (float[2, 4] x) => (float[2, 4] y) { h = Gemm(x, w, b)  y = Gemm(h, v, b) }"
CONSTANT = "g (float[6] x) => (float[A, B] y) { s = Constant<value_ints = [2, 3]>()  y = Reshape(x, s) }"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "ortquant_fixes")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "ortquant_fixes"]


@needs_quantizer
def test_a_step_is_listed_with_its_nodes(log):
    with without_repair():  # The result saturates on some processors.
        probing.static(probing.model(SHARED_BIAS, w=(4, 4), v=(4, 4), b=(4,)), reduce_range=True)
    assert log() == ["bias-copies changed: Gemm node that gives 'y', initializer 'b0'"]


def test_a_patch_is_listed_with_its_node(log):
    probing.preprocessed(probing.model(CONSTANT))
    assert log() == ["constant-attributes changed: Constant node that gives 's'"]


@needs_quantizer
@every_mode
def test_a_sound_model_lists_nothing(quantize, log):
    quantize(probing.preprocessed(dense()), reduce_range=True)
    assert log() == []


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_each_cure_of_the_quantizer_is_listed_on_its_own_probe(log):
    # These only keep upstream from crashing or misreading a list, and leave the model as it is.
    silent = {"listed-gemms", "skipped-softmax", "converted-outputs", "borrowed-scales"}
    cures = [fix for fix in CATALOGUE if ".quantizer." in fix.probe.__module__ and fix.kind is Kind.CORRECTNESS]
    for fix in cures:
        if release_is(fix.releases) and fix.name not in silent and shows_fault(fix) is not None:
            fix.probe()
            assert any(line.startswith(f"{fix.name} changed") for line in log()), fix.name


@needs_quantizer
def test_an_error_in_a_step_names_its_fix_and_keeps_its_class(monkeypatch):
    monkeypatch.setattr(biases, "shared_initializers", {}.__getitem__)
    with pytest.raises(KeyError, match="in the fix bias-copies"):
        probing.static(dense())


def test_an_error_in_a_patch_names_its_fix(monkeypatch):
    monkeypatch.setattr(declarations, "constant_tensor", int)
    inference = seams.upstream("tools.symbolic_shape_infer").SymbolicShapeInference(9, False, False, 0)
    with pytest.raises(TypeError, match="in the fix constant-attributes"):
        inference._infer_Constant(probing.model(CONSTANT).graph.node[0])


@needs_quantizer
@pytest.mark.parametrize(
    ("function", "fix"), [("_widen_weight_scale", "bias-saturation"), ("_scale_of_zeros", "vanishing-bias")]
)
def test_fixes_that_share_the_code_of_a_patch_are_told_apart(function, fix, monkeypatch):
    monkeypatch.setattr(int32_biases, function, abs)
    with pytest.raises(TypeError, match=f"in the fix {fix} "):
        probing.static(probing.model(SHARED_BIAS, w=(4, 4), v=(4, 4), b=(4,)))


@needs_quantizer
def test_an_error_of_the_users_reader_stays_as_it_is():
    def feeds():
        yield from probing.samples(dense())
        raise KeyError("mine")

    with pytest.raises(KeyError, match=r"^'mine'$"):
        probing.static(dense(), feeds())
