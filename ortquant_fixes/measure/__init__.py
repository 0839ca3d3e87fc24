"""Measure how a quantized model, or an application that uses it, compares with the float one."""
