"""Fixes that save time or memory and change no byte of the output.

Each is off in a call where other code, such as a subclass or another patcher, could notice the difference.
"""
