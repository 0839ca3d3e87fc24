"""Results that are valid as files, and that the optimizer of a default session refuses or spoils."""
