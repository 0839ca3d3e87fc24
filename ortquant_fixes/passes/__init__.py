"""Float model in, float model out: rewrites that make a model quantize more accurately."""
