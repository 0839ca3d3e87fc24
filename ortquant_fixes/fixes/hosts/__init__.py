"""The machinery that fixes plug into. Each host owns its stages, and is on while an active fix uses it."""
