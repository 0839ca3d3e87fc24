"""The rules for QNN that its emulator has shown. test_qnn_emulator.py holds the same forms against the emulator."""

import pytest
from htp_forms import FORMS, quantized

from ortquant_fixes.measure import hardware, rules


def broken(model, binding=True):
    return [rule.text for rule in rules.QNN if rule.is_binding == binding and any(rule.offenders(model))]


@pytest.mark.parametrize("name", FORMS)
def test_a_form_that_the_htp_gets_wrong_breaks_one_rule_and_its_near_miss_none(name):
    words, wrong, right = FORMS[name]
    assert [words in text for text in broken(quantized(wrong))] == [True]
    assert broken(quantized(right)) == broken(quantized(right), binding=False) == []


@pytest.mark.parametrize(
    "constant",
    [
        "v = Constant<value = float {-9}>()",
        "c = Constant<value = float {9}>()  i = QuantizeLinear(c, coarse, zero)  v = DequantizeLinear(i, coarse, zero)",
    ],
)
def test_a_pads_constant_may_be_stored_in_float(constant):
    assert ["Pad's constant" in text for text in broken(quantized(f"{constant}  b = Pad(a, pads, v)"))] == [True]


@pytest.mark.parametrize(
    "body",
    [
        "b = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(a)",
        "b, i = MaxPool<kernel_shape = [2, 2]>(a)",
        'b = Pad<mode = "wrap">(a, pads)',
        'b = Resize<coordinate_transformation_mode = "asymmetric">(a, , double)',
    ],
)
def test_a_form_that_runs_on_the_cpu_is_a_note(body):
    assert broken(quantized(body)) == [] and len(broken(quantized(body), binding=False)) == 1


def test_without_the_emulator_the_user_learns_how_to_get_it(monkeypatch):
    monkeypatch.setattr(hardware, "plugin", lambda: None)
    assert "install ortquant-fixes[qnn]" in hardware.QNN.how_judged(quantized("b = Elu(a)"))
