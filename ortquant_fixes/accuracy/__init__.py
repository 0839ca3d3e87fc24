"""Opt-in tools that measure a quantized model and search for a good one, on onnxruntime's public API."""
