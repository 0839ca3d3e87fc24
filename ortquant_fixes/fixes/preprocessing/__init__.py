"""Fixes for `quant_pre_process`. `pipeline` holds the order of its work."""
