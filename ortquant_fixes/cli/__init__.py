"""The command line: it parses the arguments, calls the library and prints what that found."""
