import pytest
from fix_support import NOTHING
from support import dense

from ortquant_fixes.fixes.hosts import pipeline
from ortquant_fixes.graph import weights


@pytest.fixture
def pipeline_run():
    """What a step of the preprocessing pipeline gets, for tests that call a step directly."""
    with weights.scratch() as store:
        yield pipeline.Run(None, dict(NOTHING), store, None, "'in.onnx'", dense())
