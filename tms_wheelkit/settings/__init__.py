"""The table of settings, and the code that reads their values from flags, variables and files."""
