"""Fixes for how models are read and written."""
