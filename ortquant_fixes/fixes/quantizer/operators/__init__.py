"""Operators whose quantized form computes something else than the float one."""
