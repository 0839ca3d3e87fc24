"""Values that need more range or precision than 8 bits give them, in ways that a check on samples cannot show."""
