"""The command line. Each command parses its flags, calls one function and prints the result."""
