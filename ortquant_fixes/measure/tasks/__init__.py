"""Read a model's outputs as its application does: as objects, as text or as masks."""
