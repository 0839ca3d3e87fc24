import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("ORTQUANT_FIXES_SKIP", None)

import numpy as np
import onnxruntime
import pytest
from hypothesis import HealthCheck, settings

import ortquant_fixes

onnxruntime.set_default_logger_severity(4)
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=int(os.environ.get("EXAMPLES", 3000)), **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def _installed_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ortquant_fixes.install()
    yield
    ortquant_fixes.uninstall()


@pytest.fixture
def unchecked(_installed_in_an_empty_folder, monkeypatch):
    """For tests that need a result as the other fixes leave it, even a ruined one."""
    monkeypatch.setenv("ORTQUANT_FIXES_SKIP", "ruined-results")
    ortquant_fixes.install()


@pytest.fixture(autouse=True)
def same_numbers_in_any_order_of_tests(request):
    """Seed a test module's shared generator anew, so that no test's values depend on which tests ran before it."""
    if generator := getattr(request.module, "RANDOM", None):
        generator.bit_generator.state = np.random.default_rng(0).bit_generator.state
