"""Weights that upstream misses, or quantizes in a form that does not fit their readers."""
