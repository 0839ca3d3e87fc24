"""Weight-only quantization in blocks of 4 or 8 bits, for MatMulNBits. Start reading at `quantization.py`."""
