"""Facts for a bug report: what is installed, and what the probes show."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import platform
import re
import tempfile
import warnings
from collections.abc import Iterator
from importlib import metadata

from ortquant_fixes.patching.fix import Fix
from ortquant_fixes.runtime import release

_SIBLINGS = re.compile(r"onnxruntime(?:[-_](?:gpu|openvino|directml|training|silicon|rocm|migraphx|cann))?", re.I)


def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect the fixes."""
    found = {name: importlib.import_module(name).__version__ for name in ("onnxruntime", "onnx", "numpy", "sympy")}
    return found | {"python": platform.python_version()}


def onnxruntime_distributions() -> list[str]:
    """Return the installed distributions of onnxruntime. They share one folder, so several mean mixed files."""
    providers = metadata.packages_distributions().get("onnxruntime", [])
    found = ((each.metadata["Name"] or "", each.version) for each in metadata.distributions())
    return sorted({f"{name} {version}" for name, version in found if name in providers or _SIBLINGS.fullmatch(name)})


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Hide the logs, output and stray files of unfixed onnxruntime, and undo its changes to the logging setup."""
    home, level = os.getcwd(), logging.root.manager.disable
    handlers, root_level = logging.root.handlers[:], logging.root.level
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(home)
            logging.disable(level)
            logging.root.handlers = handlers
            logging.root.setLevel(root_level)


def shows_fault(fix: Fix) -> bool | None:
    """Return whether a fix's probe shows its fault under the installed fixes, or None if it cannot run here."""
    if not (release.release_is(release.QUANTIZER_RELEASES) or release.release_is(fix.releases)):
        return None
    with _contained():
        try:
            return bool(fix.probe())
        except ImportError:  # A tool's dependency is missing. Or, before 1.24, float8 needs what onnx has removed.
            return None
        except Exception:  # For most probes a crash is the fault.
            return True
