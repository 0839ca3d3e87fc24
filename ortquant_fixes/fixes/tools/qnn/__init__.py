"""qnn_preprocess_model and its fusions."""
