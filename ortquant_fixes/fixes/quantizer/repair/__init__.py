"""Check a quantized model for ruin, and repair it. `ruined_results.py` has the order of work."""
