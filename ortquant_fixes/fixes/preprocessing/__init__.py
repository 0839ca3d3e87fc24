"""Fixes for `quant_pre_process`. `hosts/pipeline.py` gives the order of its stages."""
