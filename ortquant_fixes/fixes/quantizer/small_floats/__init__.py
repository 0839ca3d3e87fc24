"""float16 models, and float8 results."""
