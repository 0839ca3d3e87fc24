"""Take the installed onnxruntime for the newest tested release: `python tests/record_fingerprints.py`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.catalogue import FINGERPRINTS
from ortquant_fixes.fixes.tools import tool_seams as tools
from ortquant_fixes.runtime import release

FINGERPRINTS.record(
    release.version(), [*(module for code in seams.EVERYTHING for module in code.modules), *tools.MODULES]
)
