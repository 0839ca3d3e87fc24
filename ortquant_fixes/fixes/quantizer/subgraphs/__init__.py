"""Models with If, Loop and Scan nodes."""
