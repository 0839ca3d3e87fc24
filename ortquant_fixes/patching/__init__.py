"""The Fix record, the version gate, install and undo. Nothing here knows ONNX."""
