"""Samples, sessions and metrics: how a quantized model compares with its float model."""
