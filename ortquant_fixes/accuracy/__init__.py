"""How far a changed model is from its float model: the error, whether it is ruined, and which layers cause it."""
