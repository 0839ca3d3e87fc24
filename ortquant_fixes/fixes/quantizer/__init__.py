"""Fixes for QDQQuantizer and ONNXQuantizer. `preparation` and `planning` hold the order in which they work."""
