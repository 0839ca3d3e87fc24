"""The installed onnxruntime release."""

from __future__ import annotations

import onnxruntime

from ortquant_fixes.patching.fix import DEFAULT_RELEASES
from ortquant_fixes.patching.gate import covers

# onnxruntime's quantizer was built differently before this.
QUANTIZER_RELEASES = DEFAULT_RELEASES


def version() -> str:
    """Return the installed release. Package metadata would miss onnxruntime-gpu and other distributions of it."""
    return str(onnxruntime.__version__)


def release_is(releases: str) -> bool:
    return covers(releases, version())
