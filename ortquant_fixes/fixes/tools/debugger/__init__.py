"""qdq_loss_debug."""
