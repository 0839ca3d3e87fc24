"""Samples: read from files or Python objects, recorded from a program, or made up from the graph."""
