"""get_qdq_config, tensor overrides and the static_quantize_runner command."""
