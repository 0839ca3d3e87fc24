"""Tests of the load check, which leaves operator types in float until a session loads the result."""

from types import SimpleNamespace

import pytest
from fix_support import ignores_warnings, rows_of_width, warnings_of
from onnxruntime.quantization import QuantType
from support import needs_quantizer, refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import default_session

pytestmark = [needs_quantizer, ignores_warnings]


@pytest.mark.parametrize(
    ("failing", "tries"),
    [
        ({"Pad"}, ["Pad"]),
        (
            {"Pad", "Conv"},
            ["Pad", "Pad Add", "Pad Add Tanh", "Pad Add Tanh Conv", "Add Tanh Conv", "Pad Tanh Conv", "Pad Conv"],
        ),
    ],
)
def test_the_type_that_an_error_names_stays_float_first_and_heavy_ones_last(failing, tries, monkeypatch):
    tried = []

    def again(_plan, _job, types):
        tried.append(" ".join(types))
        return set(types) if failing.issubset(types) else None

    monkeypatch.setattr(default_session, "_with_float_types", again)
    plan = SimpleNamespace(wanted=[SimpleNamespace(op_type=name) for name in ("Conv", "Tanh", "Pad", "Add")])
    assert default_session._with_fewest_float_types(plan, None, "in the PAD fusion") == failing and tried == tries


@pytest.mark.usefixtures("unchecked")
def test_a_result_without_a_cpu_kernel_is_written_with_a_warning(monkeypatch):
    source = rows_of_width("y = MatMul(x, w)", w=(4, 4))
    monkeypatch.setattr(
        default_session, "_load_error", lambda model, job, *_: None if model is job.model else "NOT_IMPLEMENTED: kernel"
    )
    message = warnings_of(lambda: probing.static(source, activation_type=QuantType.QInt16))
    assert "Only another execution provider can run the result" in message and "NOT_IMPLEMENTED: kernel" in message
    with refuses("cannot load the quantized model, so nothing was written: NOT_IMPLEMENTED: kernel"):
        probing.static(source)
