"""The Fix record, the version gate, stepping aside, install and undo. Nothing here knows ONNX."""
