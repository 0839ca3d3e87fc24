"""Plain ONNX, with no onnxruntime: walking, names, constants, order, rewrites and files."""
