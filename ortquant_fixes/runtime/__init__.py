"""The public interface of onnxruntime: its release, its sessions and its optimizer."""
