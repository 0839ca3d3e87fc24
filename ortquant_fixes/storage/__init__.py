"""Model files: reading them safely, and writing them whole or not at all. No onnxruntime."""
