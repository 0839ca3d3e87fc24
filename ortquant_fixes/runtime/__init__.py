"""onnxruntime through its public interface: its release, sessions, and the error of a model that runs in one."""
