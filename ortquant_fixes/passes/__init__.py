"""Rewrites of a whole model: equalization, bias correction, per-token scales and weight-only quantization."""
