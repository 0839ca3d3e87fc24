"""The tools beside `quantize_static` and `quantize_dynamic`. Each is patched when the program imports it."""
