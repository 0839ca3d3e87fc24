"""Checks of the request and of the result."""
