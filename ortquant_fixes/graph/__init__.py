"""Plain ONNX, with no onnxruntime: walking, names, constants, order and rewrites."""
