"""Weights in blocks of 4 or 8 bits, as MatMulNBits reads them. `quantization.py` has the order of work."""
