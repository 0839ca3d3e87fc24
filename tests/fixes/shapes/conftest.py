import sys
import traceback
from pathlib import Path

import pytest

import ortquant_fixes
from ortquant_fixes.fixes.hosts import shape_loop

PACKAGE = Path(ortquant_fixes.__file__).parent


@pytest.fixture(autouse=True)
def _our_own_rules_do_not_crash(monkeypatch):
    """The fallback covers for any rule that raises, and would hide a mistake in one of ours behind a vaguer shape."""
    crashes, steps = [], shape_loop.steps

    def steps_that_note_a_crash(stage):
        """The loop asks for the fallback's steps while it handles the error."""
        if (error := sys.exc_info()[1]) and not isinstance(error, shape_loop.IncompleteInferenceError):
            origin = traceback.extract_tb(error.__traceback__)[-1]
            if PACKAGE in Path(origin.filename).parents:
                crashes.append(f"{origin.filename}:{origin.lineno}: {error!r}")
        return steps(stage)

    monkeypatch.setattr(shape_loop, "steps", steps_that_note_a_crash)
    yield
    assert crashes == []
