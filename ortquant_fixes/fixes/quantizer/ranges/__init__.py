"""Tensors whose calibrated range gives a scale that cannot hold their values."""
