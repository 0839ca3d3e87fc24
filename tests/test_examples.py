import pytest
from support import ROOT, needs_quantizer, python

pytestmark = needs_quantizer


def test_quickstart():
    done = python(ROOT / "examples/quickstart.py")
    assert done.returncode == 0, done.stderr
    assert "upstream fails" in done.stdout and float(done.stdout.split()[-1]) > 0.99


@pytest.mark.real_model
def test_minilm_is_quantized_per_channel_and_runs():
    done = python(ROOT / "examples/minilm.py")
    assert done.returncode == 0, done.stderr
    assert "opset 13" in done.stdout and float(done.stdout.split()[-1]) > 0.6
