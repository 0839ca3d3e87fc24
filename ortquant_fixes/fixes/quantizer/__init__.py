"""Fixes for QDQQuantizer and ONNXQuantizer. `catalogue.py` holds the order in which they work."""
