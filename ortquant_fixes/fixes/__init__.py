"""The fixes, grouped by the tool that they apply to. This is the only code that touches onnxruntime's internals."""
