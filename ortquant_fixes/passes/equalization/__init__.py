"""Move activation outliers into the weights, as SmoothQuant does. Start reading at `equalize.py`."""
