"""All that the layers above may use of the fixes."""

from ortquant_fixes.fixes.catalogue import INSTALLER
from ortquant_fixes.fixes.hosts.range_reuse import NUM_BINS_OPTION, RangeStore, reusing

__all__ = ["NUM_BINS_OPTION", "RangeStore", "install", "reusing", "status"]

install, status = INSTALLER.install, INSTALLER.status
