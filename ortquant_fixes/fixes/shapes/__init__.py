"""Fixes for onnxruntime's SymbolicShapeInference. `loop` holds the order in which they meet a node."""
