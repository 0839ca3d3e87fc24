"""The float16 converter of onnxruntime.transformers."""
