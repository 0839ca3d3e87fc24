"""Biases that get the wrong scale, overflow or vanish."""
