"""Fixes for onnxruntime's SymbolicShapeInference. `hosts/shape_loop.py` gives the order in which they see a node."""
