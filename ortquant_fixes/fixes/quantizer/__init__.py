"""Fixes for QDQQuantizer and ONNXQuantizer, by subject. `catalogue.py` gives the order in which they run."""
