"""All that the layers above may use of the fixes."""

from ortquant_fixes.fixes.catalogue import INSTALLER
from ortquant_fixes.fixes.hosts.job import without_repair
from ortquant_fixes.fixes.hosts.kept_opset import keeping_opset
from ortquant_fixes.fixes.hosts.range_reuse import NUM_BINS_OPTION, RangeStore, reusing

__all__ = ["NUM_BINS_OPTION", "RangeStore", "install", "keeping_opset", "reusing", "status", "without_repair"]

install, status = INSTALLER.install, INSTALLER.status
