"""Even out the channels that layers read, as SmoothQuant does. `equalize.py` has the order of work."""
