"""The only code that touches onnxruntime's internals: a module per fault, grouped by stage."""
