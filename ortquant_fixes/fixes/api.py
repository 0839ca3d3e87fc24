"""The names that the layers above `fixes` may import from it."""

from ortquant_fixes.accuracy.check import without_repair
from ortquant_fixes.fixes.catalogue import INSTALLER
from ortquant_fixes.fixes.hosts.search_hooks import NUM_BINS_OPTION, RangeStore, keeping_opset, reusing

__all__ = ["NUM_BINS_OPTION", "RangeStore", "install", "keeping_opset", "reusing", "status", "without_repair"]

install, status = INSTALLER.install, INSTALLER.status
