"""Fixes for onnxruntime's calibrators."""
