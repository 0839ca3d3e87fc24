"""The opt-in search for a quantized model that meets a target."""
