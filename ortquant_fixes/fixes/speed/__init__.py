"""The fixes that change no byte: each saves time or memory, and is off when someone could tell."""
