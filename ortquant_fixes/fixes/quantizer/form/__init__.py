"""The form of a model: its opsets, IR version, types and names."""
